"""The most that fits in a body, in every field of every route, against an api that has little memory."""

import json
import re
import select
import socket
import subprocess
from contextlib import contextmanager, suppress
from uuid import UUID

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from space.api.e2b.app import MANAGEMENT, E2b
from space.model import limits
from space.model.ids import IdKind
from space.model.template import INTERPRETER_PORT
from tests.harness import host
from tests.harness.e2b_box import Box
from tests.harness.http import new_command, refusal
from tests.harness.waiting import WAIT_TIMEOUT_S

JSON = {"Content-Type": "application/json"}
ROOM_MIB = 128
SANDBOX_ID = IdKind.SANDBOX.new()
"""There is no such sandbox, so a flood that gets as far as looking for it is a 404."""


@contextmanager
def memory_cap(pid):
    """Leaves the process ROOM_MIB more than it has now."""
    # Only its own user may set a process's limits, unless root has CAP_SYS_RESOURCE.
    owner = {"user": int(host.status(pid)["Uid"][0]), "group": int(host.status(pid)["Gid"][0])}

    def cap(size):
        subprocess.run(["prlimit", f"--pid={pid}", f"--data={size}:"], check=True, **owner)

    cap(round(host.resident_mib(pid, "VmData") + ROOM_MIB) * limits.MIB)
    yield
    cap("unlimited")


@pytest.fixture
def capped_api(api):
    with memory_cap(api.pid):
        yield api


@pytest.fixture
def capped(server):
    with memory_cap(pid := server.pid("api")):
        yield server
        assert server.pid("api") == pid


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
    elif schema.get("type") == "string":
        yield f'"{"x" * 1_900_000}"'
    elif schema.get("type") == "integer":
        yield from ("9" * 18, "9" * 100_000)


def answer_to_endless(server, start, part):
    """Its status. It must come long before the api could have run out of memory."""
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), WAIT_TIMEOUT_S) as connection:
        connection.sendall(start.encode())
        sent = 0
        with suppress(ConnectionError):
            while not select.select([connection], [], [], 0)[0]:
                assert sent < ROOM_MIB * limits.MIB // 2, f"no answer to {start}"
                connection.sendall(part)
                sent += len(part)
        return int(connection.recv(12)[9:])


def test_every_field_refuses_a_flood(capped_api):
    document, tried = capped_api.http.get("/openapi.json").json(), 0
    for route, methods in document["paths"].items():
        path = re.sub(r"\{\w+\}", "1", route.replace("{sandbox_id}", SANDBOX_ID))
        for method, operation in methods.items():
            content = operation.get("requestBody", {}).get("content", {})
            for body in floods(content.get("application/json", {}).get("schema", {}), document):
                response = capped_api.http.request(method, path, content=body, headers=JSON)
                assert refusal(response)[0] in (400, 413, 422), f"{method} {route}: {body[:80]}"
                assert len(response.content) < 2000
                tried += 1
    assert tried > 200


def test_every_route_that_reads_a_whole_body_cuts_off_an_endless_one(capped_api):
    native = [
        (method.upper(), route.replace("{sandbox_id}", SANDBOX_ID))
        for route, methods in capped_api.http.get("/openapi.json").json()["paths"].items()
        for method, operation in methods.items()
        if "application/json" in operation.get("requestBody", {}).get("content", {})
    ]
    e2b = [
        (min(route.methods), route.path.replace("{sandbox_id}", UUID(SANDBOX_ID[4:]).hex))
        for router in MANAGEMENT
        for route in router.routes
        if route.body_field and E2b.max_body_bytes(route.path)
    ]
    assert len(native) > 30
    assert len(e2b) > 10
    headers = {"Host": "localhost", "Transfer-Encoding": "chunked", "X-API-Key": capped_api.api_key}
    headers |= JSON | {"Authorization": f"Bearer {capped_api.api_key}"}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    for method, route in native + e2b:
        start = f"{method} {re.sub('{[^}]+}', '1', route)} HTTP/1.1\r\n{lines}\r\n"
        assert answer_to_endless(capped_api, start, b"10000\r\n%b\r\n" % (b" " * 0x10000)) == 413, route


@pytest.mark.parametrize(
    ("start", "part"),
    [("GET /", "x"), ("GET / HTTP/1.1\r\nA: ", "x"), ("GET / HTTP/1.1\r\n", "A: b\r\n")],
    ids=["its line", "a header", "its headers"],
)
def test_an_endless_head_is_cut_off(capped_api, start, part):
    assert answer_to_endless(capped_api, start, part.encode() * 10_000) == 400


def test_an_endless_message_closes_its_socket(capped, sandbox):
    url = capped.url.replace("http", "ws") + new_command(capped, sandbox, "true")["attach"]["url"]
    with connect(url, proxy=None) as talk, pytest.raises(ConnectionClosed):
        talk.send("x" * 65_536 for _ in range(16 * ROOM_MIB))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "utf-32"])
def test_the_largest_body_cannot_be_all_values(capped_api, encoding):
    # In the wide encodings, the first character holds the byte of a quotation mark.
    body = f'["\u2200", {"[]," * 2_000_000}""]'.encode(encoding)[: 20 * limits.MIB]
    response = capped_api.http.post(f"/v1/sandboxes/{SANDBOX_ID}/files:write", content=body, headers=JSON)
    assert refusal(response)[0] == 413
    assert f"{limits.MAX_BODY_VALUES} values" in response.text


def test_a_cell_on_its_way_to_the_interpreter_cannot_be_all_values(capped):
    box = Box(capped)
    body = f'{{"code": "", "other": [{"[]," * 1_000_000}0]}}'
    response = box.http.post("/execute", content=body, headers=box.headers | box.host(INTERPRETER_PORT))
    box.native.delete()
    assert response.status_code == 400
    assert f"{limits.MAX_BODY_VALUES} values" in response.text


def test_punctuation_in_a_string_is_not_counted(capped, sandbox):
    text = '[{",\\' * limits.MAX_BODY_VALUES
    body = {"command": ["sh", "-c", 'printf %s "$0"', text], "stream": False}
    assert capped.http.post(f"/v1/sandboxes/{sandbox.id}/commands", json=body).json()["stdout"] == text
