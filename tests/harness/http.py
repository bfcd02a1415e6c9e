"""The API as a client with no SDK sees it."""

import base64
import json


def events(response):
    """Each event's data, with its `id` if it has one."""
    fields = {}
    for line in response.iter_lines():
        name, _, value = line.partition(": ")
        if name:
            fields[name] = value
        elif "data" in fields:
            event = json.loads(fields.pop("data"))
            assert fields.pop("event") == event["type"]
            yield event | fields
            fields = {}


def output_of(found, stream="stdout"):
    return b"".join(base64.b64decode(event["data_base64"]) for event in found if event["type"] == stream)


def attach(server, command, **headers):
    """Opens the event stream of a command that the API returned."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers.setdefault("Authorization", f"Bearer {command['attach']['token']}")
    return server.http.stream("GET", command["attach"]["events_url"], headers=headers)


def new_command(server, sandbox, script, **fields):
    body = {"command": ["sh", "-c", script], **fields}
    response = server.http.post(f"/v1/sandboxes/{sandbox.id}/commands", json=body)
    assert response.status_code == 201, response.text
    return response.json()


def refusal(response):
    """Its status, code and field, once the management envelope is found whole."""
    body = response.json()
    assert body.keys() == {"code", "message", "request_id", "retryable", "details"}
    assert body["request_id"] == response.headers["x-request-id"]
    details = {detail["key"]: detail["value"] for detail in body["details"]}
    return response.status_code, body["code"], details.get("field")
