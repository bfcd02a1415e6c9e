import httpx
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from tests.harness import sites
from tests.harness.http import events
from tests.harness.waiting import WAIT_TIMEOUT_S


class Holder:
    """A client of the API, with a port's token and an attachment token that it got."""

    def __init__(self, server, http, sandbox):
        self.http, self.at = http, f"/v1/sandboxes/{sandbox.id}"
        self._anyone = server.http_with(None)
        self._port = http.post(f"{self.at}/ports/{sites.HTTP_PORT}:open").json()["exposure"]
        self._session = http.post(f"{self.at}/port-sessions", json={"port": sites.HTTP_PORT}).json()

    def statuses(self):
        at_port = {"Host": httpx.URL(self._port["url"]).netloc.decode(), "X-Space-Token": self._port["token"]}
        attached = {"Authorization": f"Bearer {self._session['attach']['token']}"}
        return [
            self.http.get(self.at).status_code,
            self._anyone.get("/", headers=at_port).status_code,
            self._anyone.get(f"/v1/sessions/{self._session['id']}/proxy", headers=attached).status_code,
        ]


def signed_in(server, http):
    code = http.post("/v1/sign-in-links").json()["url"].partition("#code=")[2]
    return server.http_with(server.http_with(None).post("/v1/sign-in", json={"code": code}).json()["token"])


def test_the_end_of_a_sign_in_ends_its_tokens_and_streams_and_no_others(server, tenant):
    sandbox, key = tenant.client.create(), tenant.key("member")
    sites.serve(sandbox)
    program = Holder(server, server.http_with(key["key"]), sandbox)
    leaving, staying = (Holder(server, signed_in(server, program.http), sandbox) for _ in range(2))
    assert leaving.statuses() == [200] * 3

    terminal = leaving.http.post(f"{leaving.at}/terminal-sessions", json={}).json()["attach"]
    url, token = server.url.replace("http", "ws") + terminal["url"], terminal["token"]
    command = {"command": ["sleep", "600"], "stream": True}
    with (
        connect(url, proxy=None, additional_headers={"Authorization": f"Bearer {token}"}) as shell,
        leaving.http.stream("POST", f"{leaving.at}/commands", json=command) as stream,
    ):
        assert "attached" in shell.recv(WAIT_TIMEOUT_S)
        next(heard := events(stream))
        assert leaving.http.post("/v1/sign-out").status_code == 200
        with pytest.raises((httpx.ReadError, httpx.RemoteProtocolError)):
            list(heard)
        with pytest.raises(ConnectionClosed):
            [shell.recv(WAIT_TIMEOUT_S) for _ in range(20)]
    assert leaving.statuses() == [401] * 3
    assert staying.statuses() == [200] * 3

    server.sql("UPDATE sign_ins SET expires_at = now() WHERE key_id = $1", key["id"])
    assert staying.statuses() == [401] * 3
    assert program.http.post("/v1/sign-out").status_code == 200
    assert program.statuses() == [200] * 3
