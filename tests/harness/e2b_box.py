"""A sandbox made through the E2B edge, for tests that speak plain HTTP to it."""

import base64
import hashlib
from functools import cached_property
from uuid import UUID


class Box:
    def __init__(self, server, maker=None, **options):
        self.server, self.http = server, server.http_with(None)
        made = (maker or server.http).post("/v2/sandboxes", json={"templateID": "base", **options})
        assert made.status_code == 201, made.text
        self.made = made.json()
        self.id, self.token = self.made["sandboxID"], self.made["envdAccessToken"]
        self.headers = {"X-Access-Token": self.token, "E2b-Sandbox-Id": self.id}
        self.native_id = f"sbx_{UUID(self.id)}"

    @cached_property
    def native(self):
        return self.server.client.connect(self.native_id)

    def host(self, port):
        return {"Host": f"{port}-{self.id}.{self.made['domain']}"}

    def signed(self, path, operation, user="", expiry=None):
        text = ":".join([path, operation, user, self.token, *([str(expiry)] if expiry else [])])
        signature = "v1_" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
        query = {"path": path, "signature": signature, "username": user, "signature_expiration": expiry}
        return {name: value for name, value in query.items() if value}
