import socket
from dataclasses import replace

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from space import InvalidRequest
from tests.harness import sites
from tests.harness.sites import HTTP_PORT, visit
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually


@pytest.fixture(scope="module")
def served(sandbox):
    sites.serve(sandbox)
    return sandbox


@pytest.fixture
def port(served):
    yield served.ports.open(HTTP_PORT)
    served.ports.close(HTTP_PORT)


def chat(server, port, path="/socket", **headers):
    link = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    return connect(port.url.replace("http", "ws") + path, sock=link, additional_headers=headers)


def raw(reply):
    return f"/raw/{reply.hex()}"


def test_a_private_port_opens_only_to_its_own_tokens(server, served, port):
    other = served.ports.open(sites.ECHO_PORT)
    for headers in ({}, other.headers, {"Authorization": f"Bearer {server.api_key}"}):
        refused = visit(server, port, headers=headers)
        assert (refused.status_code, refused.headers["x-space-error"]) == (401, "unauthorized")
    assert (
        visit(server, replace(port, url=port.url.replace("//8000", "//8001")), headers=port.headers).text
        == refused.text
    )
    with pytest.raises(InvalidStatus, match="401"), chat(server, port):
        pass
    later = served.ports.open(HTTP_PORT)
    for headers in (port.headers, {"Authorization": f"Bearer {later.token}"}):
        assert visit(server, port, headers=headers).status_code == 200
    assert port.token[4:] not in str(server.sql("SELECT t::text FROM port_tokens t")) + server.logs()


def test_making_a_port_private_or_closing_it_cuts_those_who_lose_their_right(server, served):
    port = served.ports.open(HTTP_PORT, public=True)
    with chat(server, port) as stranger, chat(server, port, **port.headers) as owner:
        assert stranger.recv() == owner.recv() == "hi"
        served.ports.open(HTTP_PORT)
        with pytest.raises(ConnectionClosed):
            stranger.recv(WAIT_TIMEOUT_S)
        owner.send("still")
        assert owner.recv() == "STILL"
        served.ports.close(HTTP_PORT)
        with pytest.raises(ConnectionClosed):
            owner.recv(WAIT_TIMEOUT_S)
    served.ports.open(HTTP_PORT)
    assert visit(server, port, headers=port.headers).status_code == 401


def test_a_ports_origin_has_no_api_and_the_guest_gets_no_credential(server, port):
    sent = {
        "Authorization": f"Bearer {server.api_key}",
        "Cookie": f"a=b; space_token={port.token}",
        "X-App": "kept",
    }
    seen = visit(
        server, port, f"/v1/sandboxes?x=1&space%5Ftoken={port.token}", headers=sent | port.headers
    ).json()
    assert (seen["path"], seen["headers"]["cookie"], seen["headers"]["x-app"]) == (
        "/v1/sandboxes?x=1",
        "a=b",
        "kept",
    )
    assert server.api_key not in str(seen)
    assert port.token not in str(seen)
    own = visit(server, port, headers={"Authorization": "Basic YTpi"} | port.headers).json()
    assert own["headers"]["authorization"] == "Basic YTpi"


def test_a_link_becomes_a_cookie_that_other_origins_cannot_use(server, port):
    moved = visit(server, port, f"//example.com/?space_token={port.token}", headers={"Accept": "text/html"})
    assert (moved.status_code, moved.headers["location"]) == (303, "/example.com/")
    assert "HttpOnly" in moved.headers["set-cookie"]
    cookie = {"Cookie": moved.headers["set-cookie"].partition(";")[0]}
    for method, more, status in (
        ("GET", {}, 200),
        ("POST", {"Origin": port.url}, 200),
        ("GET", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "document"}, 200),
        ("POST", {"Origin": port.url.replace("//8000", "//8001")}, 401),
        ("GET", {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "script"}, 401),
    ):
        assert visit(server, port, method=method, headers=cookie | more).status_code == status


def test_a_guests_reply_is_held_to_its_origin_and_to_http(server, served, port):
    head = b"HTTP/1.1 200 OK\r\nSet-Cookie: a=b; Domain=localhost\r\n"
    head += b"Set-Cookie: space_token=x\r\nX-Space-Error: x\r\n\r\n"
    reply = visit(server, port, raw(head + b"to the end"), headers=port.headers)
    assert (reply.text, reply.headers.get_list("set-cookie")) == ("to the end", ["a=b"])
    assert "x-space-error" not in reply.headers
    unchanged = raw(b"HTTP/1.1 304 Not Modified\r\nContent-Length: 9\r\n\r\n")
    assert visit(server, port, unchanged, headers=port.headers).status_code == 304
    for nonsense in (b"", b"SSH-2.0\r\n\r\n", b"HTTP/1.1 999 \r\n\r\n", b"HTTP/1.1 101 \r\n\r\n"):
        assert visit(server, port, raw(nonsense), headers=port.headers).status_code == 502
    with pytest.raises(httpx.TransportError):
        visit(
            server,
            port,
            raw(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n"),
            headers=port.headers,
        )
    with pytest.raises(InvalidStatus, match="200"), chat(server, port, "/plain", **port.headers):
        pass
    closed = served.ports.open(8001)
    assert "nothing in the sandbox listens on port 8001" in visit(server, closed, headers=closed.headers).text


def test_a_sessions_proxy_cannot_act_as_a_page_of_the_api(server, served):
    session = server.http.post(f"/v1/sandboxes/{served.id}/port-sessions", json={"port": HTTP_PORT}).json()
    proxy = f"/v1/sessions/{session['id']}/proxy"
    assert server.http.get(proxy).status_code == 400
    with server.http_with(session["attach"]["token"]) as client:
        seen = client.get(f"{proxy}/a?b").json()
        assert (seen["path"], "authorization" in seen["headers"]) == ("/a?b", False)
        reply = client.get(proxy + raw(b"HTTP/1.1 200 OK\r\nSet-Cookie: a=b\r\n\r\n"))
    assert (reply.headers["content-security-policy"], reply.headers.get("set-cookie")) == ("sandbox", None)


def test_the_agents_own_port_is_never_reached(served):
    with pytest.raises(InvalidRequest, match="agent's own"):
        served.ports.open(999)
    errors = []
    with (
        served.ports.forward(999, on_error=errors.append) as forward,
        socket.create_connection((forward.host, forward.port)),
    ):
        assert "agent's own" in eventually(lambda: errors, "the refusal")[0].message


def test_a_fork_has_no_open_port_and_a_sleeper_is_not_woken_against_its_policy(server):
    parent = server.client.create()
    port = parent.ports.open(HTTP_PORT, public=True)
    assert parent.fork()[0].ports.list() == []
    parent.pause()
    assert visit(server, port).status_code == 409
    assert parent.info().state == "paused"
    parent.delete()
    assert visit(server, port).status_code == 401
