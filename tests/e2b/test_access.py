"""What each credential opens, over plain HTTP."""

import re
import socket
import time

import httpx
import pytest
from websockets.sync.client import connect

from space.api.e2b.addresses import SandboxAddresses
from space.api.e2b.app import ENVD, MANAGEMENT
from space.api.e2b.port_keys import with_key_in_location
from tests.harness import sites
from tests.harness.e2b_box import Box
from tests.harness.server import installed
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually


@pytest.fixture
def box(server):
    return Box(server)


def key_for_a_path(box):
    return f"ppk_{box.id}{box.made['domain'].partition('.')[0]}"


def every(routers, **values):
    for route in (route for router in routers for route in router.routes):
        path = re.sub(r"\{(\w+)(:path)?\}", lambda name: values.get(name[1], "0" * 32), route.path)
        yield from ((method, path) for method in route.methods)


def test_no_route_opens_without_its_own_credential(server, box):
    other = Box(server, network={"allowPublicTraffic": False})
    volume = server.http.post("/volumes", json={"name": "guarded"}).json()
    second = server.http.post("/volumes", json={"name": "another"}).json()
    tokens = [box.token, other.made["trafficAccessToken"], second["token"], box.token[:-1] + "x", ""]
    management = list(every(MANAGEMENT, sandbox_id=box.id, volume_id=volume["volumeID"]))
    inside = list(every(ENVD))
    assert len(management) > 40
    assert len(inside) > 15
    for secret in tokens:
        offered = {"X-API-Key": secret, "X-Access-Token": secret, "Authorization": f"Bearer {secret}".strip()}
        for method, path in [*management, ("GET", "/v1/sandboxes")]:
            assert box.http.request(method, path, headers=offered).status_code == 401, (method, path)
    for secret in [other.token, other.made["trafficAccessToken"], server.api_key, ""]:
        offered = {"X-API-Key": server.api_key, "X-Access-Token": secret}
        for method, path in inside:
            for naming in ({"E2b-Sandbox-Id": box.id}, box.host(49983)):
                assert box.http.request(method, path, headers=offered | naming).status_code == 401, path
    assert box.http.get("/health", headers=box.headers).status_code == 204
    assert box.http.get("/health", headers={"X-Access-Token": box.token}).status_code == 204
    # A sandbox's own origin serves none of the API.
    for path in ("/v2/sandboxes", "/v1/sandboxes"):
        assert server.http.get(path, headers=box.host(49983)).status_code == 404
    for each in (volume, second):
        assert server.http.delete(f"/volumes/{each['volumeID']}").status_code == 204


def test_another_organization_finds_nothing(server, box):
    stranger = server.http_with(server.key_for("e2b-strangers"))
    snapshot = server.http.post(f"/sandboxes/{box.id}/snapshots", json={"name": "ours"}).json()
    body = {"timeout": 1}
    for method, path in every(MANAGEMENT, sandbox_id=box.id):
        if box.id in path:
            sent = body if path.endswith("/timeout") else {}
            assert stranger.request(method, path, json=sent).status_code == 404, path
    assert stranger.get("/v2/sandboxes").json() == stranger.get("/snapshots").json() == []
    assert stranger.post("/v2/sandboxes", json={"templateID": snapshot["snapshotID"]}).status_code == 404
    assert stranger.delete("/templates/ours").status_code == 404
    assert server.http.delete("/templates/ours").status_code == 204


def test_a_signed_url_opens_one_file_one_way_and_is_no_page(server, box):
    other, soon = Box(server), int(time.time()) + 600
    page = "<script>alert(1)</script>"
    assert box.http.post("/files", params=box.signed("a.html", "write"), files={"file": page}).is_success
    other.native.files.write("/home/user/a.html", "the other's")

    got = box.http.get("/files", params=(good := box.signed("a.html", "read", "user", soon)))
    assert (got.text, got.headers["content-type"]) == (page, "application/octet-stream")
    assert got.headers["content-disposition"].startswith("attachment")
    assert (got.headers["content-security-policy"], got.headers["x-content-type-options"]) == (
        "sandbox",
        "nosniff",
    )
    assert box.http.get("/files", params=other.signed("a.html", "read")).text == "the other's"
    for wrong in (
        good | {"path": "/etc/shadow"},
        good | {"username": "root"},
        good | {"signature_expiration": soon + 1},
        good | {"signature_expiration": "never"},
        good | {"signature": "v1_"},
        box.signed("a.html", "write"),
        box.signed("a.html", "read", expiry=int(time.time()) - 1),
    ):
        assert box.http.get("/files", params=wrong).status_code == 401, wrong
    assert box.http.get("/files", params=good, headers=other.host(49983)).status_code == 401
    assert box.http.post("/files", params=good, content="x").status_code == 401
    assert box.http.post("/process.Process/List", params=good, json={}).status_code == 401


def test_ports_keep_credentials_from_the_guest_and_pages_from_the_apis_origin(server, box):
    sites.serve(box.native)
    sent = {"X-API-Key": "e2b_" + server.api_key[4:], "X-Access-Token": box.token, "X-Plain": "kept"}
    seen = box.http.get("/v2/sandboxes", headers=box.host(sites.HTTP_PORT) | sent)
    assert set(sent).intersection(map(str.title, seen.json()["headers"])) == {"X-Plain"}
    assert "content-security-policy" not in seen.headers
    routed = box.http.get("/", headers=box.headers | {"E2b-Sandbox-Port": str(sites.HTTP_PORT)})
    assert routed.headers["content-security-policy"] == "sandbox"
    assert routed.headers["cache-control"] == "no-store"
    with (
        socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as raw,
        connect(f"ws://{box.host(sites.HTTP_PORT)['Host']}/socket", sock=raw) as chat,
    ):
        assert chat.recv(WAIT_TIMEOUT_S) == "hi"

    assert box.http.get("/", headers=box.host(999)).status_code == 403
    assert box.http.get("/", headers=box.host("00999")).status_code == 403
    assert box.http.get("/files?path=/etc/passwd", headers=box.host(49983)).status_code == 401
    assert box.http.post("/contexts", headers=box.host(49999)).status_code == 403
    assert box.http.post("/contexts", headers=box.host(49999) | box.headers).status_code == 502


def test_nothing_that_a_list_shows_opens_a_port(server, box):
    sites.serve(box.native)
    label, other = box.made["domain"].partition(".")[0], Box(server)
    plain = f"{sites.HTTP_PORT}-{box.id}.localhost"
    for headers in (
        {"Host": plain},
        {"Host": f"{sites.HTTP_PORT}-{box.id}.{other.made['domain']}"},
        {"Host": plain, "Cookie": "space_token=" + label},
        {"E2b-Sandbox-Id": box.id, "E2b-Sandbox-Port": str(sites.HTTP_PORT)},
    ):
        assert box.http.get("/", headers=headers).status_code == 403, headers
    assert box.http.get("/", headers={"Host": box.host(sites.HTTP_PORT)["Host"].upper()}).status_code == 200
    routes = ("/v2/sandboxes", f"/sandboxes/{box.id}", f"/v1/sandboxes/{box.native_id}", "/v1/audit-events")
    assert label not in "".join(server.http.get(route).text for route in routes) + server.logs()


def test_under_a_wildcard_certificate_the_key_is_a_path_and_then_a_cookie(server, box):
    sites.serve(box.native)
    key = key_for_a_path(box)
    assert SandboxAddresses("https://sandboxes.test").domain({"headers": []}, key) == f"sandboxes.test/{key}"

    def get(path, **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return box.http.get(path, headers={"Host": f"{sites.HTTP_PORT}-{box.id}.localhost"} | named)

    assert [get(f"/{key}{path}").json()["path"] for path in ("", "/a%2Fb?c")] == ["/", "/a%2Fb?c"]
    assert get(f"/{key[:-32]}{'0' * 32}/").status_code == 403
    moved = get(f"/{key}//elsewhere.test?c", sec_fetch_mode="navigate")
    assert (moved.status_code, moved.headers["location"]) == (303, "/elsewhere.test?c")
    cookie = moved.headers["set-cookie"].partition(";")[0]
    seen = get("/", cookie=cookie, sec_fetch_site="same-origin")
    assert (seen.status_code, key in seen.text) == (200, False)
    assert get("/", cookie=cookie, sec_fetch_site="cross-site", sec_fetch_mode="navigate").status_code == 200
    assert get("/", cookie=cookie, origin="https://8000-other.sandboxes.test").status_code == 403


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        ("/foo/?a#b", "/KEY/foo/?a#b"),
        ("next", "/KEY/dir/next"),
        ("../../../up", "/KEY/up"),
        ("http://OWN.test/foo", "/KEY/foo"),
        ("//own.test", "/KEY"),
        *(
            (other, other)
            for other in ("//other.test/", "https://own.test:1/", "https://own.test@b.test", "//[")
        ),
    ],
)
def test_only_a_redirect_to_the_same_origin_gets_the_key(location, expected):
    headers = [(b"location", location.encode()), (b"link", b"/foo")]
    keyed = with_key_in_location(headers, "KEY", "own.test", b"/dir/page?q")
    assert keyed == [(b"location", expected.encode()), (b"link", b"/foo")]


def test_a_guests_redirect_can_be_followed_with_the_key_in_the_path(server, box):
    box.native.run("mkdir -p /site/foo; echo -n found >/site/foo/index.html").check()
    box.native.start("/.space/bin/busybox httpd -f -p 8123 -h /site")
    key = key_for_a_path(box)
    host = {"Host": f"8123-{box.id}.localhost"}
    eventually(lambda: box.http.get(f"/{key}/foo/", headers=host).text == "found", "its server")
    assert box.http.get(f"/{key}/foo", headers=host).headers["location"] == f"/{key}/foo/"


def test_a_sandbox_made_natively_has_no_public_port_and_no_deadline(server):
    with server.client.create() as native:
        sites.serve(native)
        opened = server.http.post(f"/v2/sandboxes/{native.id}/connect", json={"timeout": 1}).json()
        host = {"Host": f"{sites.HTTP_PORT}-{opened['sandboxID']}.{opened['domain']}"}
        stranger = server.http_with(None)
        assert stranger.get("/", headers=host).status_code == 403
        token = {"E2B-Traffic-Access-Token": opened["trafficAccessToken"]}
        assert stranger.get("/", headers=host | token).json()["path"] == "/"
        assert server.sql("SELECT term FROM sandboxes WHERE id = $1", native.id)[0][0] is None


def test_a_volumes_token_reaches_nothing_else_of_its_writer(server):
    volume = server.http.post("/volumes", json={"name": "confined"}).json()
    box = Box(server, volumeMounts=[{"name": "confined", "path": "/data"}])
    box.native.run(
        "echo own >/data/file; echo outside >/file; ln -s /file /data/link; ln -s / /data/top"
    ).check()
    holder, url = server.http_with(volume["token"]), f"/volumecontent/{volume['volumeID']}/file"
    for path in ("/file", "/link", "/top/file", "../../../../../file"):
        assert holder.get(url, params={"path": path}).text == "own\n"
    assert holder.get(url, params={"path": "/top/etc/passwd"}).status_code == 404
    assert holder.put(url, params={"path": "/top/../planted"}, content="x").status_code == 201
    assert box.native.run("cat /data/planted; ls /planted").stdout == "x"
    box.native.delete()
    assert server.http.delete(f"/volumes/{volume['volumeID']}").status_code == 204


@pytest.mark.slow
def test_tokens_and_deadlines_outlast_a_restart_and_a_new_key_and_no_token_is_stored(data_dirs):
    with installed(data_dirs(), runtimes="gvisor") as server:
        server.up()
        box, doomed = Box(server), Box(server)
        box.native.files.write("/f", "kept")
        server.cli("secret", "rotate-key")
        assert server.http.post(f"/sandboxes/{doomed.id}/timeout", json={"timeout": 1}).status_code == 204
        server.kill("api")
        eventually(lambda: server.http.get(f"/sandboxes/{doomed.id}").status_code == 404, "its deadline")
        renewed = server.http.post(f"/v2/sandboxes/{box.id}/connect", json={}).json()["envdAccessToken"]
        assert renewed != box.token
        http = server.http_with(None)
        for token in (box.token, renewed):
            assert http.get("/files?path=/f", headers={"X-Access-Token": token}).text == "kept"
        assert http.get("/files", params=box.signed("/f", "read")).text == "kept"

        tables = [row[0] for row in server.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")]
        stored = "".join(str(server.sql(f"SELECT t::text FROM {table} t")) for table in tables)
        assert box.native.id in stored
        assert not [token for token in (box.token, renewed) if token[-32:] in stored + server.logs()]

        paused = Box(server)
        assert server.http.post(f"/sandboxes/{paused.id}/pause").status_code == 204
        server.down()
        server.up()
        server.sql("UPDATE sandboxes SET term_ends_at = now() - interval '1 s', review_at = now()")
        eventually(lambda: server.http.get(f"/sandboxes/{box.id}").status_code == 404, "a shutdown's to end")
        assert server.http.get(f"/sandboxes/{paused.id}").json()["state"] == "paused"
