import json
import socket
from contextlib import suppress

import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from space import Client, Unauthorized
from tests.harness import sites
from tests.harness.e2b_box import Box
from tests.harness.http import events, refusal
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually

CUT = (httpx.ReadError, httpx.RemoteProtocolError)


def sign_in(server, http):
    code = http.post("/v1/sign-in-links").json()["url"].partition("#code=")[2]
    return code, server.http_with(None).post("/v1/sign-in", json={"code": code})


def test_revoking_a_key_cuts_all_that_it_has_open(server, tenant):
    key, sandbox = tenant.key("member"), tenant.client.create()
    sites.serve(sandbox)
    http, at = server.http_with(key["key"]), f"/v1/sandboxes/{sandbox.id}"
    with Client(server.url, key["key"]) as client:
        port = client.connect(sandbox.id).ports.open(sites.HTTP_PORT)
    others = sandbox.ports.open(sites.HTTP_PORT)
    console = server.http_with(sign_in(server, http)[1].json()["token"])
    terminal = http.post(f"{at}/terminal-sessions", json={}).json()["attach"]
    token = {"Authorization": f"Bearer {terminal['token']}"}
    assert sites.visit(server, port, headers=port.headers).status_code == console.get(at).status_code == 200

    with (
        connect(
            server.url.replace("http", "ws") + terminal["url"], proxy=None, additional_headers=token
        ) as shell,
        http.stream("POST", f"{at}/commands", json={"command": ["sleep", "600"], "stream": True}) as stream,
    ):
        assert "attached" in shell.recv(WAIT_TIMEOUT_S)
        heard = events(stream)
        assert [next(heard)["type"] for _ in range(3)][-1] == "process_started"
        assert tenant.http.delete(f"/v1/api-keys/{key['id']}").status_code == 200
        with pytest.raises(CUT):
            list(heard)
        with pytest.raises(ConnectionClosed):
            [shell.recv(WAIT_TIMEOUT_S) for _ in range(20)]

    assert http.get(at).status_code == console.get(at).status_code == 401
    assert http.get(terminal["events_url"], headers=token).status_code == 401
    assert sites.visit(server, port, headers=port.headers).status_code == 401
    assert sites.visit(server, others, headers=others.headers).status_code == 200
    assert sandbox.run("echo on").stdout == "on\n"


def test_revoking_a_key_ends_the_tokens_that_e2bs_routes_gave_it(server, tenant):
    key = tenant.key("member")
    http = server.http_with(key["key"])
    box = Box(server, http, network={"allowPublicTraffic": False})
    volume = http.post("/volumes", json={"name": "theirs"}).json()
    sites.serve(tenant.client.connect(box.native_id))
    traffic = box.host(sites.HTTP_PORT) | {"E2B-Traffic-Access-Token": box.made["trafficAccessToken"]}
    holder = {"Authorization": f"Bearer {volume['token']}"}
    upload = http.get("/templates/any/files/key").json()["url"]

    def statuses():
        return {
            box.http.get("/files", params={"path": "/etc/passwd"}, headers=box.headers).status_code,
            box.http.get("/files", params=box.signed("/etc/passwd", "read")).status_code,
            box.http.get("/", headers=traffic).status_code,
            box.http.get(f"/volumecontent/{volume['volumeID']}/dir?path=/", headers=holder).status_code,
            box.http.put(upload, content=b"x").status_code,
        }

    assert statuses() == {200}
    start = json.dumps({"process": {"cmd": "sleep", "args": ["600"]}}).encode()
    frame, kind = len(start).to_bytes(5, "big") + start, {"Content-Type": "application/connect+json"}
    with box.http.stream(
        "POST", "/process.Process/Start", content=frame, headers=box.headers | kind
    ) as stream:
        heard = stream.iter_raw()
        assert b"pid" in next(heard)
        assert tenant.http.delete(f"/v1/api-keys/{key['id']}").status_code == 200
        with pytest.raises(CUT):
            list(heard)
    assert statuses() == {401}
    box.token = tenant.http.post(f"/sandboxes/{box.id}/connect", json={"timeout": 60}).json()[
        "envdAccessToken"
    ]
    assert box.http.get("/files", params=box.signed("/etc/passwd", "read")).status_code == 200
    assert tenant.http.delete(f"/volumes/{volume['volumeID']}").status_code == 204


def test_revoking_a_key_ends_the_addresses_that_get_host_gave_it_and_no_other(server, tenant):
    key = tenant.key("member")
    box = Box(server, server.http_with(key["key"]))
    sites.serve(tenant.client.connect(box.native_id))
    domain = tenant.http.post(f"/sandboxes/{box.id}/connect", json={"timeout": 60}).json()["domain"]
    hosts = [box.host(sites.HTTP_PORT), {"Host": f"{sites.HTTP_PORT}-{box.id}.{domain}"}]
    assert [box.http.get("/", headers=host).status_code for host in hosts] == [200, 200]
    with (
        socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as raw,
        connect(f"ws://{hosts[0]['Host']}/socket", sock=raw) as chat,
    ):
        assert chat.recv(WAIT_TIMEOUT_S) == "hi"
        assert tenant.http.delete(f"/v1/api-keys/{key['id']}").status_code == 200
        with pytest.raises(ConnectionClosed):
            chat.recv(WAIT_TIMEOUT_S)
    assert [box.http.get("/", headers=host).status_code for host in hosts] == [403, 200]


def test_a_request_that_began_before_its_keys_revocation_makes_no_key(api, organization):
    key, body = organization.key("admin"), b'{"name": "heir"}'
    head = f"Authorization: Bearer {key['key']}\r\nContent-Type: application/json\r\nExpect: 100-continue"
    with socket.create_connection(("127.0.0.1", httpx.URL(api.url).port), WAIT_TIMEOUT_S) as raw:
        raw.sendall(f"POST /v1/api-keys HTTP/1.1\r\n{head}\r\nContent-Length: {len(body)}\r\n\r\n".encode())
        assert b" 100 " in raw.recv(100)  # So it has been admitted.
        assert organization.http.delete(f"/v1/api-keys/{key['id']}").status_code == 200
        with suppress(ConnectionError):
            raw.sendall(body)
            assert b" 201 " not in raw.recv(100)
    assert "heir" not in organization.http.get("/v1/api-keys").text


def test_a_leaked_key_cannot_crowd_out_its_revocation_or_land_in_the_trail(api, organization):
    leaked = organization.key("read-only")
    organization.limit(requests_per_second=2)
    with api.http_with(leaked["key"]) as http:
        eventually(lambda: 429 in [http.get("/v1/whoami").status_code for _ in range(20)], "the limit")
    assert organization.http.delete(f"/v1/api-keys/{leaked['key']}").status_code == 400
    assert organization.http.delete(f"/v1/api-keys/{leaked['id']}").status_code == 200
    trail = organization.http.get("/v1/audit-events").text
    assert ("spk_[redacted]" in trail, leaked["key"] in trail) == (True, False)


def test_a_keys_expiry_cuts_its_stream(server, tenant):
    key, sandbox = tenant.key("member", expires_in="1h"), tenant.client.create()
    body = {"command": ["sleep", "600"], "stream": True}
    with server.http_with(key["key"]).stream(
        "POST", f"/v1/sandboxes/{sandbox.id}/commands", json=body
    ) as stream:
        next(heard := events(stream))
        server.sql("UPDATE api_keys SET expires_at = now() WHERE id = $1", key["id"])
        with pytest.raises(CUT):
            list(heard)


def test_an_operators_sign_in_gets_nothing_that_outlasts_it(api):
    console = api.http_with(sign_in(api, api.http)[1].json()["token"])
    assert console.get("/v1/nodes").status_code == 200
    for path, body in (("api-keys", {"name": "heir"}), ("nodes:invite", {"role": "data-plane"})):
        assert "not the console's token" in console.post(f"/v1/{path}", json=body).text
    assert "not the console's token" in console.post("/sandboxes", json={"templateID": "base"}).text


def test_a_key_expires(api, organization):
    key = organization.key("Read_Only", expires_in="1h")
    with Client(api.url, key["key"]) as client:
        assert client.list() == []
        api.sql("UPDATE api_keys SET expires_at = expires_at - interval '1 hour' WHERE id = $1", key["id"])
        with pytest.raises(Unauthorized, match="has expired"):
            client.list()
    stored = api.sql("SELECT t::text FROM api_keys t UNION ALL SELECT t::text FROM audit_events t")
    assert key["key"][4:] not in f"{stored} {organization.http.get('/v1/api-keys').text} {api.logs()}"


def test_an_admin_cannot_rise_to_operator_or_unseat_one(api, organization):
    asked = {"name": "up", "role": "admin", "is_operator": True}
    assert refusal(organization.http.post("/v1/api-keys", json=asked)) == (403, "forbidden", "is_operator")
    organization.http.post("/v1/projects", json={"name": "Ops"}).raise_for_status()
    operator = organization.key("admin", is_operator=True, project="ops")
    assert organization.http.delete(f"/v1/api-keys/{operator['id']}").status_code == 403
    assert organization.http.delete("/v1/projects/ops").status_code == 403
    [local] = [key for key in api.http.get("/v1/api-keys").json()["data"] if key["name"] == "local"]
    assert api.http.delete(f"/v1/api-keys/{local['id']}").status_code == 409
    assert api.http_with(operator["key"]).delete(f"/v1/api-keys/{operator['id']}").status_code == 200


def test_what_holds_data_is_not_deleted(server, tenant):
    tenant.http.post("/v1/projects", json={"name": "web"}).raise_for_status()
    with Client(server.url, tenant.key("member", project="web")["key"]) as client:
        sandbox = client.create()
        assert "still has sandboxes" in tenant.http.delete("/v1/projects/web").text
        assert "still has sandboxes" in server.http.delete(f"/v1/organizations/{tenant.name}").text
        sandbox.delete()
        assert tenant.http.delete("/v1/projects/WEB").status_code == 200
        with pytest.raises(Unauthorized):
            client.list()
    assert tenant.http.post("/v1/projects", json={"name": "web"}).status_code == 201
    assert server.http.delete("/v1/organizations/default").status_code == 409


def test_a_link_signs_in_once_and_only_from_the_consoles_own_origin(api, organization):
    anyone, reader = api.http_with(None), api.http_with(organization.key("read-only")["key"])
    code, answer = sign_in(api, reader)
    console = api.http_with(answer.json()["token"])
    assert console.get("/v1/whoami", headers={"Origin": api.url}).json()["role"] == "read-only"
    assert anyone.post("/v1/sign-in", json={"code": code}).status_code == 401
    assert anyone.post("/v1/sign-in", json={"code": answer.json()["token"]}).status_code == 401
    assert console.post("/v1/sign-in-links").status_code == 403

    code = reader.post("/v1/sign-in-links").json()["url"].partition("#code=")[2]
    assert api.http_with(code).get("/v1/whoami").status_code == 401
    for foreign in ({"Host": "rebound.example.com"}, {"Origin": "https://example.com"}, {"Origin": "null"}):
        assert anyone.post("/v1/sign-in", json={"code": code}, headers=foreign).status_code == 403
        assert console.get("/v1/whoami", headers=foreign).status_code == 403
    api.sql("UPDATE sign_ins SET expires_at = expires_at - interval '5 minutes'")
    assert anyone.post("/v1/sign-in", json={"code": code}).status_code == 401
    assert console.post("/v1/sign-out").status_code == 200
    assert console.get("/v1/whoami").status_code == 401


def test_the_trail_says_who_did_what_and_holds_no_secret(server, tenant):
    sandbox = tenant.client.create(env={"TOKEN": "in-env"})
    sandbox.run("echo in-argv")
    tenant.client.set_secret("github", "in-secret", hosts="api.github.test")
    assert server.sql("SELECT FROM audit_events WHERE event ->> 'path' = '/v1/secrets/github'")
    reader = tenant.key("read-only", name="reader")
    server.http_with(reader["key"]).delete(f"/v1/sandboxes/{sandbox.id}", headers={"X-Request-Id": "mine"})
    tenant.http.delete(f"/sandboxes/{sandbox.id[4:].replace('-', '')}")

    listed = tenant.http.get("/v1/audit-events")
    own, operator = f"{tenant.name}/default/{tenant.admin['name']}", "default/default/local"
    assert [(each["actor"], each["action"], each["status"]) for each in listed.json()["data"]][::-1] == [
        (operator, "create_organization", 201),
        (operator, "create_api_key", 201),
        (own, "create_sandbox", 202),
        (own, "create_command", 201),
        (own, "put_secret", 200),
        (operator, "create_api_key", 201),
        (f"{tenant.name}/default/reader", "delete_sandbox", 403),
        (own, "kill_sandbox", 204),
    ]
    assert listed.json()["data"][1]["request_id"] == "mine"
    assert listed.json()["data"][5]["subject"] == sandbox.id
    assert not [word for word in ("in-env", "in-argv", "in-secret", reader["key"]) if word in listed.text]
    first = tenant.http.get("/v1/audit-events?limit=5").json()
    rest = tenant.http.get("/v1/audit-events", params={"cursor": first["next_cursor"]}).json()
    assert first["data"] + rest["data"] == listed.json()["data"]
