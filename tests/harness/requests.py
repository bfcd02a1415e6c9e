"""A client that keeps trying through any outage, with one idempotency key for each request."""

import secrets
from contextlib import suppress

import httpx

from space import ServiceUnavailable
from tests.harness.waiting import eventually


def _send_with_retries(server, method, path, body=None, key=None):
    headers = {"Idempotency-Key": key or secrets.token_hex(8), "Prefer": "wait=5"}

    def attempt():
        with suppress(httpx.TransportError):
            response = server.http.request(method, path, json=body, headers=headers)
            assert response.status_code != 500, response.text
            return response.status_code != 503 and [response]
        return None

    return eventually(attempt, f"an answer to {method} {path}")[0]


def request(server, sandbox_id, action, body=None, key=None):
    """The reply, with its operation once that has ended; or the error's body."""
    method, path = "POST", f"/v1/sandboxes/{sandbox_id}:{action}"
    if action == "create":
        path, body = "/v1/sandboxes", {"template": "base", "memory_mb": 256}
    elif action in ("delete", "update"):
        method, path = "DELETE" if action == "delete" else "PATCH", f"/v1/sandboxes/{sandbox_id}"
    reply = _send_with_retries(server, method, path, body, key).json()

    def ended():
        reply["operation"] = _send_with_retries(
            server, "GET", f"/v1/operations/{reply['operation_id']}"
        ).json()
        return reply["operation"]["completed_at"]

    if "operation_id" in reply:
        eventually(ended, f"the end of {action}")
    return reply


def state_of(server, sandbox_id):
    return _send_with_retries(server, "GET", f"/v1/sandboxes/{sandbox_id}").json().get("state")


def run(server, sandbox_id, script):
    body = {"command": ["sh", "-c", script], "stream": False}
    response = _send_with_retries(server, "POST", f"/v1/sandboxes/{sandbox_id}/commands", body)
    assert response.status_code == 200, response.text
    return response.json()["stdout"]


def _has_all_services(server):
    with suppress(ServiceUnavailable):
        return server.runtimes() and server.pid("gateway")
    return False


def delete_all(server):
    """Deletes every sandbox and snapshot, and checks that nothing of them is left."""
    for listed in _send_with_retries(server, "GET", "/v1/sandboxes").json()["data"]:
        request(server, listed["id"], "delete")
    for listed in _send_with_retries(server, "GET", "/v1/snapshots").json()["data"]:
        _send_with_retries(server, "DELETE", f"/v1/snapshots/{listed['id']}")
    server.assert_no_snapshots()
    eventually(lambda: not list(server.installation.store_dir.glob("machines/*")), "the machines to go")
    eventually(lambda: _has_all_services(server), "the services")
    server.assert_no_leaks()
    assert server.sql("SELECT FROM operations WHERE completed_at IS NULL") == []
