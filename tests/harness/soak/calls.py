"""Both APIs, as a client that keeps trying through any outage and accepts only the documented refusals."""

import base64
import json
import secrets
import threading
import time
from collections import Counter
from uuid import UUID

import httpx

from space import policy
from space.api.e2b.errors import FULL_MESSAGE
from tests.harness.waiting import WAIT_TIMEOUT_S

SHAPE = {"template": "base", "resources": {"memory_mib": 128, "disk_mib": 1024}}
# An operation may fail for these, and must then have changed nothing.
_ALLOWED_FAILURES = {"capacity_unavailable", "store_unreachable", "store_full"}


class Calls:
    def __init__(self, server):
        self.server = server
        self.http = server.http_with(server.api_key)
        self.counts, self._lock = Counter(), threading.Lock()
        self.acknowledged = {}
        """The final state that the api reported for each operation."""

    def count(self, what):
        with self._lock:
            self.counts[what] += 1

    def request(self, method, path, *, retry_if=lambda response: False, **options):
        deadline = time.monotonic() + WAIT_TIMEOUT_S
        while True:
            try:
                response = self.http.request(method, path, **options)
                assert response.status_code != 500, f"{method} {path}: {response.text}"
                is_full = response.status_code == 429 and FULL_MESSAGE in response.text
                if response.status_code not in (502, 503) and not is_full and not retry_if(response):
                    return response
                last = response.text
            except (httpx.NetworkError, httpx.RemoteProtocolError) as error:
                last = repr(error)
            self.count("requests repeated")
            assert time.monotonic() < deadline, f"{method} {path}: {last}"
            time.sleep(0.5)

    def ok(self, method, path, **options):
        response = self.request(method, path, **options)
        assert response.is_success, f"{method} {path}: {response.text}"
        return response

    def state_of(self, sandbox_id):
        return self.request("GET", f"/v1/sandboxes/{sandbox_id}").json().get("state", "deleted")

    def create(self, allowed):
        reply = self.operate("create", None, SHAPE | {"network_policy": policy(allowed)})
        return reply and reply["sandbox_id"]

    def operate(self, action, sandbox_id, body=None):
        """The reply, or None if the operation failed for an allowed reason."""
        method, path = "POST", f"/v1/sandboxes/{sandbox_id}:{action}"
        if action == "create":
            path = "/v1/sandboxes"
        elif action == "delete":
            method, path = "DELETE", f"/v1/sandboxes/{sandbox_id}"
        headers = _idempotent() | {"Prefer": "wait=30"}
        reply = self.ok(method, path, json=body, headers=headers).json()
        operation = self.ok(
            "GET",
            f"/v1/operations/{reply['operation_id']}",
            retry_if=lambda response: response.is_success and not response.json()["completed_at"],
        ).json()
        self.acknowledged[operation["id"]] = operation["state"]
        if error := operation["terminal_error"]:
            assert {
                error["code"],
                *(each["value"] for each in error.get("details", ())),
            } & _ALLOWED_FAILURES, operation
        self.count("operations refused" if error else action)
        return None if error else reply

    def run(self, sandbox_id, script):
        """The script may run more than once."""
        body = {"command": ["sh", "-c", script], "stream": False}
        self.count("commands")
        return self.ok("POST", f"/v1/sandboxes/{sandbox_id}/commands", json=body).json()["stdout"]

    def write(self, sandbox_id, path, data):
        self.count("files")
        self.ok("PUT", f"/v1/sandboxes/{sandbox_id}/files", params={"path": path}, content=data)

    def read(self, sandbox_id, path):
        self.count("files")
        return self.ok("GET", f"/v1/sandboxes/{sandbox_id}/files", params={"path": path}).content


class E2bCalls:
    """The same through E2B's routes. Of those, only a create takes an idempotency key."""

    def __init__(self, calls):
        self._calls = calls

    def create(self, allowed):
        body = {
            "templateID": SHAPE["template"],
            "memoryMB": SHAPE["resources"]["memory_mib"],
            "timeout": 3600,
            "network": {"allowOut": allowed, "denyOut": ["0.0.0.0/0"]},
        }
        made = self._calls.ok("POST", "/sandboxes", json=body, headers=_idempotent()).json()
        self._calls.count("create, E2B")
        return f"sbx_{UUID(made['sandboxID'])}"

    def operate(self, action, sandbox_id):
        method, path, done = {
            "suspend": ("POST", "/pause", (204, 409)),
            "wake": ("POST", "/connect", (200, 201)),
            "delete": ("DELETE", "", (204, 404)),
        }[action]
        body = {"timeout": 3600} if action == "wake" else None
        response = self._calls.request(method, f"/sandboxes/{_e2b_id(sandbox_id)}{path}", json=body)
        assert response.status_code in done, f"E2B's {action}: {response.text}"
        self._calls.count(f"{action}, E2B")
        return response

    def run(self, sandbox_id, script):
        start = json.dumps({"process": {"cmd": "sh", "args": ["-c", script]}}).encode()
        response = self._call_envd(
            sandbox_id,
            "POST",
            "/process.Process/Start",
            {"Content-Type": "application/connect+json"},
            content=len(start).to_bytes(5, "big") + start,
            retry_if=lambda response: b'"code":"unavailable"' in response.content,
        )
        rest, output = response.content, b""
        while rest:
            size = 5 + int.from_bytes(rest[1:5], "big")
            message, rest = json.loads(rest[5:size]), rest[size:]
            assert "error" not in message, message
            output += base64.b64decode(message.get("event", {}).get("data", {}).get("stdout", ""))
        return output.decode()

    def write(self, sandbox_id, path, data):
        self._call_envd(sandbox_id, "POST", "/files", {}, params={"path": path}, files={"file": data})

    def read(self, sandbox_id, path):
        return self._call_envd(sandbox_id, "GET", "/files", {}, params={"path": path}).content

    def _call_envd(self, sandbox_id, method, path, headers, **options):
        opened = self._calls.ok("POST", f"/sandboxes/{_e2b_id(sandbox_id)}/connect", json={"timeout": 3600})
        as_root = {"Authorization": "Basic cm9vdDo=", "X-Access-Token": opened.json()["envdAccessToken"]}
        self._calls.count("commands and files, E2B")
        return self._calls.ok(method, path, headers=headers | as_root, **options)


def _idempotent():
    return {"Idempotency-Key": secrets.token_hex(8)}


def _e2b_id(sandbox_id):
    return UUID(sandbox_id.removeprefix("sbx_")).hex
