"""An organization of a test's own, made through the API."""

import secrets
from contextlib import contextmanager

from space import Client, Sandbox


class Tenant:
    def __init__(self, server):
        self.server, self.name = server, f"org-{secrets.token_hex(4)}"
        assert server.http.post("/v1/organizations", json={"name": self.name}).status_code == 201
        self.admin = self.key("admin")
        self.http, self.client = server.http_with(self.admin["key"]), Client(server.url, self.admin["key"])

    def key(self, role, **fields):
        body = {"name": secrets.token_hex(4), "organization": self.name, "role": role} | fields
        made = self.server.http.post("/v1/api-keys", json=body)
        assert made.status_code == 201, made.text
        return made.json()

    def limit(self, requests_per_second=None, **quotas):
        body = {"quotas": quotas, "requests_per_second": requests_per_second}
        assert self.server.http.patch(f"/v1/organizations/{self.name}", json=body).status_code == 200

    def usage(self):
        return self.http.get("/v1/usage").json()["in_use"]


@contextmanager
def tenant_of(server):
    """Afterwards it is emptied and deleted."""
    tenant = Tenant(server)
    with tenant.client as client, tenant.http:
        yield tenant
        tenant.limit()
        for info in client.list():
            Sandbox(info.id, client).delete(missing_ok=True)  # A volume's helper ends by itself.
        for snapshot in client.snapshots():
            client.delete_snapshot(snapshot)
        for volume in client.volumes.list():
            client.volumes.delete(volume.id)
        for template in {each["name"] for each in tenant.http.get("/v1/templates").json()["data"]} - {"base"}:
            tenant.http.delete(f"/v1/templates/{template}")
    gone = server.http.delete(f"/v1/organizations/{tenant.name}")
    assert gone.status_code == 200, gone.text
