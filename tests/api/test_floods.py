"""The most that fits in a body, in every field of every route, against an api that has little memory."""

import json
import re
import subprocess

import pytest

from space.model import limits
from tests.harness import host
from tests.harness.http import refusal

JSON = {"Content-Type": "application/json"}
ROOM_MIB = 128


@pytest.fixture
def capped(server):
    pid = server.pid("api")
    owner = {"user": int(host.status(pid)["Uid"][0]), "group": int(host.status(pid)["Gid"][0])}

    def cap(size):
        subprocess.run(["prlimit", f"--pid={pid}", f"--data={size}:"], check=True, **owner)

    cap(round(host.resident_mib(pid, "VmData") + ROOM_MIB) * limits.MIB)
    yield server
    assert server.pid("api") == pid
    cap("unlimited")


def floods(schema, document):
    """Values for it, as text, that each overfill one list, map or string somewhere inside."""
    if "$ref" in schema:
        schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
    for choice in schema.get("anyOf", ()):
        yield from floods(choice, document)
    for name, inner in schema.get("properties", {}).items():
        yield from (f'{{"{name}":{flood}}}' for flood in floods(inner, document))
    if schema.get("type") == "array":
        yield from (f"[{'0,' * count}0]" for count in (limits.MAX_BODY_VALUES - 20, 1_000_000))
        yield from (f"[{flood}]" for flood in floods(schema.get("items", {}), document))
    elif schema.get("type") == "object" and "properties" not in schema:
        yield json.dumps(dict.fromkeys(range(limits.MAX_BODY_VALUES - 20)))


def test_every_list_and_map_refuses_a_flood(capped, sandbox):
    document, tried = capped.http.get("/openapi.json").json(), 0
    for route, methods in document["paths"].items():
        path = re.sub(r"\{\w+\}", "1", route.replace("{sandbox_id}", sandbox.id))
        for method, operation in methods.items():
            content = operation.get("requestBody", {}).get("content", {})
            for body in floods(content.get("application/json", {}).get("schema", {}), document):
                response = capped.http.request(method, path, content=body, headers=JSON)
                assert refusal(response)[0] in (400, 413, 422), f"{method} {route}: {body[:80]}"
                assert len(response.content) < 2000
                tried += 1
    assert tried > 50


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_the_largest_body_cannot_be_all_values(capped, sandbox, encoding):
    # In the wide encodings, the first character holds the byte of a quotation mark.
    body = f'["\u2200", {"[]," * 2_000_000}""]'.encode(encoding)[: 20 * limits.MIB]
    response = capped.http.post(f"/v1/sandboxes/{sandbox.id}/files:write", content=body, headers=JSON)
    assert refusal(response)[0] == 413
    assert f"{limits.MAX_BODY_VALUES} values" in response.text


def test_punctuation_in_a_string_is_not_counted(capped, sandbox):
    text = '[{",\\' * limits.MAX_BODY_VALUES
    body = {"command": ["sh", "-c", 'printf %s "$0"', text], "stream": False}
    assert capped.http.post(f"/v1/sandboxes/{sandbox.id}/commands", json=body).json()["stdout"] == text
