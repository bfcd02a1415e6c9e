import base64
import json
from contextlib import contextmanager

import pytest
from websockets.sync.client import connect

from tests.harness.http import attach, events, new_command, output_of
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually


class Talk:
    def __init__(self, socket):
        self.socket = socket
        self.heard = []

    def say(self, kind, **fields):
        self.socket.send(json.dumps({"type": kind, **fields}))

    def hear_next(self):
        self.heard.append(frame := json.loads(self.socket.recv(WAIT_TIMEOUT_S)))
        return frame

    def hear(self, kind):
        while True:
            if (frame := self.hear_next())["type"] == kind:
                return frame


@contextmanager
def talking(server, session, query="", **options):
    url = server.url.replace("http", "ws") + session["attach"]["url"] + query
    with connect(url, proxy=None, **options) as socket:
        talk = Talk(socket)
        if not options:
            talk.say("attach", token=session["attach"]["token"])
        yield talk


def test_the_contracts_frames(server, sandbox):
    command = new_command(server, sandbox, "cat; echo ended; exec sleep 100", stdin=True)
    with talking(server, command) as talk:
        assert talk.hear("attached")["session_id"] == command["session_id"]
        talk.say("input", seq=1, data_base64=base64.b64encode(b"\xffx").decode())
        assert talk.hear("input_accepted")["seq"] == 1
        talk.say("heartbeat", seq=2)
        assert talk.hear("control_accepted")["seq"] == 2
        talk.say("close_stdin", seq=3)
        while not output_of(talk.heard).endswith(b"ended\n"):
            talk.hear("stdout")
        talk.say("close")
        assert talk.hear("closed")["reason"] == "client_closed"
    assert output_of(talk.heard) == b"\xffxended\n"

    last = [frame["id"] for frame in talk.heard if "id" in frame][-1]
    with talking(
        server, command, f"?after={last}", subprotocols=["space", command["attach"]["token"]]
    ) as talk:
        assert talk.socket.subprotocol == "space"
        talk.say("signal", seq=4, signal=15)
        assert talk.hear("process_exited")["exit_code"] == 143
        assert talk.hear("closed")["reason"] == "backend_closed"
    assert output_of(talk.heard) == b""


def test_a_signal_overtakes_input_that_is_not_being_read(server, sandbox):
    with talking(server, new_command(server, sandbox, "exec sleep 1000", stdin=True)) as talk:
        talk.say("input", seq=1, data_base64=base64.b64encode(bytes(700_000)).decode())
        talk.say("signal", seq=2, signal=9)
        assert talk.hear("process_exited")["exit_code"] == 137


def test_a_bad_frame_is_named_and_the_session_goes_on(server, sandbox):
    with talking(server, new_command(server, sandbox, "cat", stdin=True)) as talk:
        for message, code in (
            (b"bytes", "binary_client_frames_not_supported"),
            ("{", "attach_frame_invalid"),
            (json.dumps({"type": "heartbeat", "other": [0] * 30_000}), "attach_frame_invalid"),
            ('{"type": "input", "data_base64": "!"}', "attach_frame_invalid"),
            ('{"type": "resize", "cols": 0, "rows": 1}', "invalid_resize"),
            ('{"type": "resize", "cols": 1, "rows": 1}', "resize_not_supported"),
        ):
            talk.socket.send(message)
            assert talk.hear("error")["code"] == code
        talk.say("close_stdin", seq=1)
        assert talk.hear("process_exited")["exit_code"] == 0


def test_only_the_sessions_own_token_starts_it(server, sandbox):
    command, other = (new_command(server, sandbox, "touch /started") for _ in range(2))
    for token, code in ((other["attach"]["token"], "forbidden"), (server.api_key, "invalid_token")):
        with talking(server, command, additional_headers={"Authorization": f"Bearer {token}"}) as talk:
            assert talk.hear("error")["code"] == code
    with talking(server, command, compression=None) as talk:
        talk.say("heartbeat", seq=1)
        assert talk.hear("error")["code"] == "attach_required"
    with talking(server, command, compression=None) as talk:
        talk.say("attach", token=command["attach"]["token"], padding="x" * 5000)
        assert talk.hear("error")["code"] == "attach_required"
    assert not sandbox.files.exists("/started")
    assert command["attach"]["token"] not in server.logs()


def test_an_event_stream_gives_no_input_and_starts_no_terminal(server, sandbox):
    with attach(server, new_command(server, sandbox, "cat", stdin=True)) as stream:
        assert list(events(stream))[-2]["exit_code"] == 0
    with attach(server, new_command(server, sandbox, "cat", pty={"cols": 1, "rows": 1})) as stream:
        assert stream.status_code == 400


@pytest.mark.parametrize("kind", ["terminal", "process"])
def test_revoking_a_session_ends_its_streams_and_voids_its_token(server, sandbox, kind):
    at = f"/v1/sandboxes/{sandbox.id}"
    session = server.http.post(f"{at}/{kind}-sessions", json={"command": ["sleep", "100"]}).json()
    assert session["id"] in [
        each["id"] for each in server.http.get(f"{at}/sessions?kind={kind}").json()["data"]
    ]
    with talking(server, session) as talk:
        assert talk.hear("process_started")["process_id"] == session["process_id"]
        with attach(server, session) as stream:
            assert server.http.delete(f"{at}/sessions/{session['id']}").json()["state"] == "revoked"
            assert list(events(stream))[-1]["reason"] == "revoked"
        assert talk.hear("closed")["reason"] == "revoked"
    with attach(server, session) as stream:
        assert stream.status_code == 401
    expected = kind == "process"
    eventually(
        lambda: (session["process_id"] in [each.id for each in sandbox.processes()]) == expected, "its end"
    )
