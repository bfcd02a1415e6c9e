import json
import struct
from itertools import pairwise

import pytest

from space import InvalidRequest
from space.model.limits import MAX_COLLECTED_BYTES
from tests.harness.http import attach, events, new_command, output_of, refusal
from tests.harness.waiting import eventually

BINARY = "application/vnd.space.frames"


def read(server, command, **headers):
    with attach(server, command, **headers) as response:
        assert response.status_code == 200, response.read()
        assert response.headers["content-type"] == "text/event-stream"
        return list(events(response))


def problem(server, command, **headers):
    with attach(server, command, **headers) as response:
        response.read()
        return response.status_code, response.json()["error"]["code"]


def process_path(command):
    return f"/v1/sandboxes/{command['sandbox_id']}/processes/{command['process_id']}"


def test_creating_runs_nothing_and_attaching_runs_it_once(server, sandbox):
    command = new_command(server, sandbox, "echo x >>/tmp/once; echo out; exit 5")
    assert command["state"] == "pending"
    assert server.http.get(process_path(command)).status_code == 404
    assert sandbox.run("test -e /tmp/once").exit_code == 1

    first, second = read(server, command), read(server, command)
    assert [event["type"] for event in first] == [
        "attached",
        "process_started",
        "stdout",
        "process_exited",
        "closed",
    ]
    assert (first[2]["seq"], output_of(first), first[3]["exit_code"]) == (1, b"out\n", 5)
    assert second == first
    assert sandbox.run("cat /tmp/once").stdout == "x\n"
    lingering = server.http.get(process_path(command)).json()
    assert (lingering["state"], lingering["exit_code"]) == ("exited", 5)


def test_a_reader_resumes_after_its_last_event(server, sandbox):
    command = new_command(server, sandbox, "echo one; until [ -e /tmp/two ]; do sleep 0.1; done; echo two")
    with attach(server, command) as response:
        one = next(event for event in events(response) if event["type"] == "stdout")
    sandbox.run("touch /tmp/two")
    assert output_of(read(server, command, Last_Event_ID=one["id"])) == b"two\n"
    assert output_of(read(server, command)) == b"one\ntwo\n"
    assert problem(server, command, Last_Event_ID="one") == (400, "invalid_request")


def test_a_client_that_asks_for_binary_frames_gets_the_same_events(server, sandbox):
    def read_binary(**headers):
        with attach(server, command, Accept="text/event-stream;q=0.5, " + BINARY, **headers) as response:
            assert response.headers["content-type"] == BINARY
            rest, found = response.read(), []
        while rest:
            kind, event_id, size = struct.unpack(">BQI", rest[:13])
            payload, rest = rest[13 : 13 + size], rest[13 + size :]
            if kind != 3:
                found.append((kind, event_id, payload) if kind else json.loads(payload))
        return found

    command = new_command(server, sandbox, r"printf '\377\0'; printf e >&2; exit 5")
    attached, started, *output, exited, closed = read(server, command, Accept=f"*/*, {BINARY}; q=0.0")
    frames = [
        ({"stdout": 1, "stderr": 2}[each["type"]], int(each["id"]), output_of([each], each["type"]))
        for each in output
    ]
    assert sorted(data for *_, data in frames) == [b"e", b"\xff\0"]
    assert read_binary() == [attached, started, *frames, exited, closed]
    assert read_binary(Last_Event_ID=output[0]["id"]) == [attached, started, frames[1], exited, closed]


def test_an_id_past_the_end_is_answered_with_a_resync(server, sandbox):
    def after(event_id):
        found = read(server, command, Last_Event_ID=str(event_id))
        return [event["type"] for event in found[2:-2]], found[-2]["output_truncated"]

    command = new_command(server, sandbox, "echo one; until [ -e /tmp/end ]; do sleep 0.1; done; echo two")
    with attach(server, command) as response:
        one = int(next(event for event in events(response) if event["type"] == "stdout")["id"])
    with (
        attach(server, command, Last_Event_ID=str(one)) as at_end,
        attach(server, command, Last_Event_ID=str(one + 1)) as past_end,
    ):
        stream = events(past_end)
        *_, resync = next(stream), next(stream), next(stream)
        assert resync == {"type": "resync_required", "reason": "cursor_out_of_window"}
        sandbox.run("touch /tmp/end")
        assert output_of(stream) == b"two\n"
        assert [event["type"] for event in events(at_end)][2:] == ["stdout", "process_exited", "closed"]
    assert after(one) == (["stdout"], False)
    assert after(one + 1) == ([], False)
    for event_id in (one + 2, 2**63, 10**40):
        assert after(event_id) == (["resync_required"], True)


@pytest.mark.parametrize("has_started", [False, True])
def test_the_first_id_is_past_the_end_of_no_output(server, sandbox, has_started):
    flag = f"/tmp/speak-{has_started}"
    command = new_command(server, sandbox, f"until [ -e {flag} ]; do sleep 0.1; done; echo one")
    if has_started:
        with attach(server, command) as response:
            next(event for event in events(response) if event["type"] == "process_started")
    with attach(server, command, Last_Event_ID="1") as response:
        stream = events(response)
        assert [next(stream)["type"] for _ in range(2)] == ["attached", "process_started"]
        sandbox.run(f"touch {flag}")
        assert next(stream)["type"] == "resync_required"
        assert output_of(stream) == b"one\n"


def test_on_a_full_disk_a_command_runs_on_and_the_gap_in_its_output_is_announced(server):
    sandbox = server.client.create(memory_mib=128, disk_mib=1024)  # A size that other tests boot too.
    sandbox.run("fallocate -l $(($(df -m --output=avail / | tail -n 1) - 10))M /most").check()
    process = sandbox.start("echo start; head -c 30000000 /dev/zero; echo end")
    eventually(lambda: not sandbox.processes(), "its end")
    sandbox.run("head -c 3000000 /dev/zero >/room-is-left").check()
    found = read(server, server.http.post(f"/v1/sandboxes/{sandbox.id}/processes/{process.id}/attach").json())
    # There can be several, since a small block of output may fit where a large one did not.
    gaps = [at for at, event in enumerate(found) if event["type"] == "resync_required"]
    numbered = [(at, event["seq"]) for at, event in enumerate(found) if event["type"] == "stdout"]
    assert gaps == [at + 1 for (at, seq), (_, later) in pairwise(numbered) if later != seq + 1] != []
    assert (found[-2]["exit_code"], found[-2]["output_truncated"]) == (0, True)
    assert output_of(found).startswith(b"start\n\0")
    assert output_of(found).endswith(b"\0end\n")
    again = server.http.post(f"/v1/sandboxes/{sandbox.id}/processes/{process.id}/attach").json()
    assert read(server, again, Last_Event_ID=found[gaps[0]]["id"])[2:-2] == found[gaps[0] + 1 : -2]


def test_a_token_opens_its_own_session_and_nothing_else(server, sandbox):
    command, other = (new_command(server, sandbox, "true") for _ in range(2))
    token = command["attach"]["token"]
    assert problem(server, other, Authorization=f"Bearer {token}") == (403, "forbidden")
    assert problem(server, command, Authorization=f"Bearer {server.api_key}") == (400, "invalid_request")
    assert problem(server, command, Authorization="Bearer dpt_" + "0" * 64) == (401, "unauthorized")
    assert problem(server, command, Authorization="") == (401, "unauthorized")
    with server.http_with(token) as client:
        assert refusal(client.get(f"/v1/sandboxes/{sandbox.id}"))[0] == 401
        assert client.get(command["attach"]["events_url"], params={"token": token}).status_code == 400
    assert (
        read(server, command, Authorization="", Sec_WebSocket_Protocol=f"space, {token}")[-2]["exit_code"]
        == 0
    )


def test_an_expired_token_is_refused_and_a_fresh_one_can_be_had(server, sandbox):
    command = new_command(server, sandbox, "echo hi")
    server.sql("UPDATE attachment_tokens SET expires_at = now() WHERE session_id = $1", command["session_id"])
    assert problem(server, command) == (401, "unauthorized")
    assert output_of(read(server, server.http.post(f"{process_path(command)}:attach").json())) == b"hi\n"


def test_a_replayed_create_is_the_same_session_and_voids_no_token(server, sandbox):
    first, second = (
        server.http.post(
            f"/v1/sandboxes/{sandbox.id}/commands",
            json={"command": ["head", "-c", "16", "/dev/urandom"]},
            headers={"Idempotency-Key": "command"},
        ).json()
        for _ in range(2)
    )
    assert first["attach"]["token"] != second["attach"]["token"]
    assert output_of(read(server, first)) == output_of(read(server, second)) != b""


@pytest.mark.parametrize(
    ("fields", "headers"), [({"stream": True}, {}), ({}, {"Accept": "text/event-stream"})]
)
def test_the_create_can_answer_with_the_stream(server, sandbox, fields, headers):
    path, body = f"/v1/sandboxes/{sandbox.id}/commands", {"command": ["echo", "hi"], **fields}
    with server.http.stream("POST", path, json=body, headers=headers) as response:
        found = list(events(response))
    assert (response.status_code, found[0]["type"], output_of(found)) == (201, "command", b"hi\n")


def test_the_create_can_answer_with_the_result(server, sandbox):
    def result(script):
        body = {"command": ["sh", "-c", script], "stream": False}
        response = server.http.post(f"/v1/sandboxes/{sandbox.id}/commands", json=body)
        assert response.status_code == 200
        return [response.json()[name] for name in ("exit_code", "stdout", "stderr", "status", "truncated")]

    assert result(r"printf 'a\377'; echo e >&2; exit 2") == [2, "a\ufffd", "e\n", "exited", False]
    assert result("yes | head -c 9000000") == [0, "y\n" * (MAX_COLLECTED_BYTES // 2), "", "exited", True]


def test_a_commands_variables_override_the_sandboxs_and_are_not_kept(server):
    sandbox = server.client.create(env={"A": "sandbox", "B": "sandbox", "LANG": "C"})
    assert sandbox.run("echo $A $B $LANG", env={"B": "hunter2"}).stdout == "sandbox hunter2 C\n"
    with pytest.raises(InvalidRequest):
        sandbox.run("true", cwd="/absent", env={"B": "hunter2"})
    assert "hunter2" not in str(server.sql("SELECT command FROM sessions"))


def test_processes_are_listed_in_pages(server):
    sandbox = server.client.create()
    ids = [sandbox.start(["sleep", "3600"]).id for _ in range(3)]
    path = f"/v1/sandboxes/{sandbox.id}/processes"
    first = server.http.get(path, params={"limit": 2}).json()
    second = server.http.get(path, params={"cursor": first["next_cursor"]}).json()
    assert [process["process_id"] for process in first["data"] + second["data"]] == ids
    assert (second["data"][0]["command"], second["next_cursor"]) == (["sleep", "3600"], None)
    assert refusal(server.http.post(f"{path}/{ids[0]}:signal", json={"signal": "TERM"}))[::2] == (
        400,
        "signal",
    )
