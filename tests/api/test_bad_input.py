import json
import socket
from urllib.parse import urlsplit

import pytest

from space.model import limits
from space.model.ids import IdKind
from tests.harness.api import queue_create
from tests.harness.http import refusal

JSON = {"Content-Type": "application/json"}


def post(server, path, body):
    return server.http.post(path, content=json.dumps(body), headers=JSON)


@pytest.mark.parametrize(
    ("fields", "status", "field"),
    [
        ({"template": None}, 422, "template"),
        ({"template": "absent"}, 400, "template"),
        ({"template": "../base"}, 400, "template"),
        ({"runtime": "docker"}, 400, "runtime"),
        ({"runtime": "ch"}, 412, "runtime"),
        ({"name": "a\0b"}, 400, "name"),
        ({"name": "\ud800"}, 400, "name"),
        ({"name": "é" * 129}, 400, "name"),
        ({"resources": {"vcpu": 0}}, 400, "resources.vcpu"),
        ({"resources": {"vcpu": "1"}}, 422, "resources.vcpu"),
        ({"resources": {"vcpu": True}}, 422, "resources.vcpu"),
        ({"resources": {"memory_mib": 127}}, 400, "resources.memory_mib"),
        ({"resources": {"memory_mb": 512}}, 400, "resources.memory_mb"),
        ({"resources": {"disk_mib": 1}}, 400, "resources.disk_mib"),
        ({"resources": {"vcpu": 1}, "vcpu": 2}, 400, "vcpu"),
        ({"resources": []}, 422, "resources"),
        ({"env": {"A=B": "hunter2"}}, 400, "env"),
        ({"env": {"\ud800": "hunter2"}}, 400, "env"),
        ({"env": {"A": "hunter2" * 20_000}}, 400, "env"),
        ({"env": {"A": 1}}, 422, "env.A"),
        ({"metadata": {"a": 1.5}}, 400, "metadata"),
        ({"metadata": {"a": 2**63}}, 400, "metadata"),
        ({"metadata": {"a": float("nan")}}, 400, "metadata"),
        ({"metadata": {str(n): n for n in range(65)}}, 400, "metadata"),
        ({"Metadata": {}}, 400, "Metadata"),
        ({"networkPolicy": {}}, 400, "networkPolicy"),
        ({"network_policy": {"egress": {"alow": []}}}, 400, "network_policy.egress.alow"),
        (
            {"network_policy": {"egress": {"allow": ["https://a.test"]}}},
            400,
            "network_policy.egress.allow.domain",
        ),
        ({"network_policy": {"egress": {"allow": ["10.0.0.1"]}}}, 403, "network_policy.egress.allow"),
        ({"volume_mounts": [{"volume": "absent", "mount": "/data"}]}, 400, "volume_mounts"),
        ({"volume_mounts": [{"volume": "a", "mount": "/data", "type": "ebs"}]}, 400, "volume_mounts.type"),
    ],
)
def test_a_bad_create_names_its_field(api, fields, status, field):
    response = post(api, "/v1/sandboxes", {"template": "base", **fields})
    assert refusal(response)[::2] == (status, field)
    assert "hunter2" not in response.text


def test_a_field_that_resembles_nothing_is_ignored_as_the_contract_says(organization):
    assert queue_create(organization.http, **{"x_trace": [1], "\ud800": 1}).status_code == 202


@pytest.mark.parametrize(
    ("fields", "status", "field"),
    [
        ({"command": {"ls": "-l"}}, 422, "command"),
        ({"command": "a\0"}, 400, "command"),
        ({"command": "x" * 131_072}, 400, "command"),
        ({"shell": "main"}, 400, "command"),
        ({"command": "ls", "shell": "../main"}, 400, "shell"),
        ({"command": "ls", "shell": ""}, 400, "shell"),
        ({"command": "ls", "shell": "main", "cwd": "/"}, 400, "cwd"),
        ({"command": "ls", "shell": "main", "user": "root"}, 400, "user"),
        ({"command": []}, 400, "command"),
        ({"command": [""]}, 400, "command"),
        ({"command": ["a\0"]}, 400, "command"),
        ({"command": ["x" * 100_000] * 14}, 400, "command"),
        ({"command": ["x" * 131_072]}, 400, "command"),
        ({"stdin": True, "stream": False}, 400, "stdin"),
        ({"timeout": "30"}, 400, "timeout"),
        ({"timeout": 30}, 422, "timeout"),
        ({"workdir": "/"}, 400, "workdir"),
    ],
)
def test_a_bad_command_names_its_field(api, fields, status, field):
    response = post(api, f"/v1/sandboxes/{IdKind.SANDBOX.new()}/commands", {"command": ["true"], **fields})
    assert refusal(response)[::2] == (status, field)


@pytest.mark.parametrize("stream", [False, True])
def test_a_command_in_a_missing_directory_names_its_field(server, sandbox, stream):
    body = {"command": ["true"], "cwd": "/absent", "stream": stream}
    assert refusal(post(server, f"/v1/sandboxes/{sandbox.id}/commands", body))[::2] == (400, "cwd")


@pytest.mark.parametrize(
    ("content", "headers", "status"),
    [
        (b"{", JSON, 400),
        (b"\xff\xff\xff", JSON, 400),
        (b"[" * 19_000, JSON, 400),
        (b"[" * 200_000, JSON, 413),
        (b'{"vcpu": ' + b"9" * 5000 + b"}", JSON, 400),
        (b"", JSON, 422),
        (b"[]", JSON, 422),
        (b'{"template": "base"}', {"Content-Type": "text/plain"}, 415),
        (b" " * (limits.MAX_BODY_BYTES + 1), JSON, 413),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_body_that_cannot_be_read(api, content, headers, status):
    response = api.http.post("/v1/sandboxes", content=content, headers=headers)
    assert refusal(response) == (status, "invalid_request", "body")


def test_an_endless_body_is_cut_off(api):
    pieces = (b" " * 65_536 for _ in range(limits.MAX_BODY_BYTES // 65_536 + 1))
    assert refusal(api.http.post("/v1/sandboxes", content=pieces, headers=JSON))[0] == 413


def test_a_byte_order_mark_and_capitals_in_the_media_type_are_fine(organization):
    response = organization.http.post(
        "/api/v1/volumes",
        content='{\r\n"name": "data"}'.encode("utf-8-sig"),
        headers={"Content-Type": "Application/JSON; charset=utf-8"},
    )
    assert response.status_code == 201


@pytest.mark.parametrize(
    ("method", "path", "status", "field"),
    [
        ("GET", "/v1/sandboxes/sbx_1", 400, "sandbox_id"),
        ("GET", "/v1/sandboxes/%00", 400, "sandbox_id"),
        ("GET", "/v1/operations/{}", 400, "operation_id"),
        ("GET", "/v1/sandboxes?limit=-1", 400, "limit"),
        ("GET", "/v1/sandboxes?cursor=pc1_a.b", 400, "cursor"),
        ("GET", "/v1/sandboxes?state=asleep", 400, "state"),
        ("GET", "/v1/sandboxes?status=failed", 400, "status"),
        ("GET", "/v1/sandboxes?metadata=a", 400, "metadata"),
        ("GET", "/v1/sandboxes?metadata=a=%00", 400, "metadata"),
        ("GET", "/v1/sandboxes?name=%00", 400, "name"),
        ("POST", "/v1/sandboxes/{}:explode", 400, "action"),
        ("PUT", "/v1/sandboxes", 405, None),
        ("GET", "/v2", 404, None),
    ],
)
def test_a_bad_url(api, method, path, status, field):
    assert refusal(api.http.request(method, path.format(IdKind.SANDBOX.new())))[::2] == (status, field)


def test_the_callers_request_id_comes_back(api):
    assert api.http.get("/v2", headers={"X-Request-Id": "mine"}).json()["request_id"] == "mine"


@pytest.mark.parametrize(("size", "status"), [(60_000, b"200"), (limits.MAX_HEAD_BYTES, b"400")])
def test_a_requests_head_has_a_limit(api, size, status):
    url = urlsplit(api.url)
    with socket.create_connection((url.hostname, url.port)) as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\nX: " + b"x" * size + b"\r\n\r\n")
        assert connection.recv(12).split()[1] == status
