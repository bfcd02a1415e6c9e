"""Following commands through the SDK and over HTTP: waits, output so far, and the history in every state."""

import asyncio
import base64
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from space import AsyncClient, CommandTimedOut, Conflict, NotFound, WaitTimedOut
from space.guest.protocol import MAX_PAGE_BYTES, TAIL_BYTES
from space.model.ids import IdKind
from tests.harness.waiting import eventually

NUMBERS = "".join(f"{number}\n" for number in range(1, 300_001))


def until_file(path):
    return f"until [ -e {path} ]; do sleep 0.05; done"


def output_of(process, text):
    return eventually(lambda: text in (so_far := process.output()).stdout and so_far, repr(text))


def test_a_wait_that_times_out_leaves_the_command_and_its_output(sandbox):
    process = sandbox.stream(f"echo warn >&2; seq 300000; {until_file('/tmp/go')}; echo end; exit 4")
    for timeout in (0, "0.05s", timedelta(milliseconds=50)):
        with pytest.raises(WaitTimedOut, match=r"timed out after .* still running"):
            process.wait(timeout)
    assert process.poll() is None

    so_far = output_of(process, "\n300000\n")
    assert len(NUMBERS) > MAX_PAGE_BYTES
    assert (so_far.stdout, so_far.stderr, so_far.truncated) == (NUMBERS, "warn\n", False)
    assert process.output(-7).stdout == "300000\n"

    sandbox.files.write("/tmp/go", "")
    result = process.wait(timeout=240)
    assert (result.exit_code, result.stdout, result.truncated) == (4, NUMBERS + "end\n", False)
    assert (process.poll(), process.output(so_far.next_offset).stdout) == (4, "end\n")


def test_the_asyncio_sdk_follows_a_command(server, sandbox):
    async def follow():
        async with AsyncClient(server.url, server.api_key) as client:
            box = await client.connect(sandbox.id)
            process = await box.spawn("cat", stdin=True)
            with pytest.raises(TimeoutError):
                await process.wait(0.01)
            await process.write("typed")
            await process.close_stdin()
            assert (await process.wait(240)).stdout == (await process.output()).stdout == "typed"
            assert [each.id for each in await box.history(limit=1)] == [process.id]

    asyncio.run(follow())


def test_the_history_has_each_commands_outcome_and_times(server, sandbox):
    sandbox.run(["sh", "-c", "echo 12345; exit 3"], user="user", cwd="/tmp")
    with pytest.raises(CommandTimedOut, match="timed out"):
        sandbox.run(["sleep", "600"], timeout=0.1).check()
    sandbox.run(["true"], pty=True)
    running = sandbox.spawn(["sleep", "601"])

    last, terminal, timed_out, failed = sandbox.history(limit=4)
    assert (last.id, last.state, last.ended_at, last.saved_at) == (running.id, "running", None, None)
    assert (terminal.kind, timed_out.status, timed_out.exit_code) == ("terminal", "timed_out", 137)
    assert (failed.exit_code, failed.user, failed.cwd, failed.output_bytes) == (3, "user", "/tmp", 6)
    assert failed.started_at <= failed.ended_at <= timed_out.started_at < timed_out.ended_at
    assert sandbox.history(running=True) == [last]
    assert sandbox.history(since=terminal.started_at) == [last, terminal]

    path = f"/v1/sandboxes/{sandbox.id}/commands"
    first = server.http.get(path, params={"limit": 2}).json()
    second = server.http.get(path, params={"limit": 2, "cursor": first["next_cursor"]}).json()
    assert [each["process_id"] for each in second["data"]] == [timed_out.id, failed.id]
    running.kill()


def test_a_request_waits_for_output_and_for_the_end(server, sandbox):
    process = sandbox.spawn("read line; echo $line >&2; read line; exit 5", stdin=True)
    path = f"/v1/sandboxes/{sandbox.id}/commands/{process.id}"
    with ThreadPoolExecutor() as threads:
        page, ended = (threads.submit(server.http.get, f"{path}{rest}?wait=5m") for rest in ("/output", ""))
        process.write("one\n")
        [chunk] = page.result().json()["chunks"]
        assert chunk == {"stream": "stderr", "offset": 0, "data_base64": base64.b64encode(b"one\n").decode()}
        assert not ended.done()
        process.write("two\n")
        assert ended.result().json()["exit_code"] == 5
    past_the_end = server.http.get(f"{path}/output?offset=99&wait=5m").json()
    assert (past_the_end["chunks"], past_the_end["next_offset"], past_the_end["truncated"]) == ([], 4, False)
    process.detach()


@pytest.mark.parametrize(
    ("rest", "status", "words"),
    [
        ("commands/ls", 400, "proc_"),
        ("commands/ID", 404, "no command"),
        ("commands/ID?wait=soon", 400, "30s"),
        ("commands/ID?timeout=5s", 400, "did you mean wait"),
        ("commands/ID/output?offset=1e99", 400, "offset"),
        ("commands?since=2026-01-01T00:00:00", 400, "since"),
        ("commands?state=exited", 400, "running"),
    ],
)
def test_a_bad_request_names_its_cause(server, sandbox, rest, status, words):
    response = server.http.get(f"/v1/sandboxes/{sandbox.id}/{rest.replace('ID', IdKind.SESSION.new())}")
    assert (response.status_code, words in response.json()["message"]) == (status, True), response.text


@pytest.mark.parametrize("starts_again", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_the_history_is_there_in_every_state_and_a_look_wakes_nothing(server, starts_again):
    def states(box):
        return [(each.state, bool(each.saved_at), each.is_inherited) for each in box.history()]

    box = server.client.create(idle_timeout="1h")
    box.run("seq 300000 # hunter2")
    ended = box.process(box.history()[0].id)
    running = box.spawn(f"echo hunter2; {until_file('/tmp/go')}")
    output_of(running, "hunter2")

    [child] = box.fork()
    child.run("true")
    assert states(child) == [("exited", False, False), ("running", False, True), ("exited", False, True)]

    box.suspend()
    assert states(box) == [("running", True, False), ("exited", True, False)]
    assert [each.id for each in box.history(running=True)] == [running.id]
    assert (running.poll(), running.output().stdout, running.output(5).stdout) == (None, "hunter2\n", "r2\n")
    assert (ended.output().stdout, ended.output().truncated) == (NUMBERS[-TAIL_BYTES:], True)
    assert not ended.output(-7).truncated
    assert server.http.get(f"/v1/sandboxes/{box.id}/background-processes?passive=true").status_code == 409
    assert box.info().state == "suspended"
    stored = server.sql("SELECT saved::text FROM saved_commands AS saved WHERE sandbox_id = $1", box.id)
    assert len(stored) == 2
    assert not [text for text in ("hunter2", "aHVudGVy") if text in repr(stored) + server.logs()]

    def has_woken():
        with pytest.raises(WaitTimedOut):
            running.wait(0.5)
        return box.info().state == "running"

    eventually(has_woken, "a wait to wake the sandbox")
    assert ended.output().stdout == NUMBERS

    box.pause()  # As if its save had missed a command.
    server.sql("DELETE FROM saved_commands WHERE process_id = $1 AND sandbox_id = $2", running.id, box.id)
    with pytest.raises(Conflict, match="saved history has no command"):
        running.poll()
    eventually(has_woken, "a wait to wake the sandbox again")

    box.stop()
    assert states(box) == [("lost", True, False), ("exited", True, False)]
    assert box.history(running=True) == []
    with pytest.raises(NotFound, match="lost"):
        running.poll()
    assert box.info().state == "stopped"

    if starts_again:
        box.run("true")
        assert states(box) == [("exited", False, False), ("lost", True, False), ("exited", True, False)]
        box.suspend()
        assert states(box) == [("exited", True, False), ("lost", True, False), ("exited", True, False)]
    box.delete()
    assert server.sql("SELECT FROM saved_commands WHERE sandbox_id = $1", box.id) == []


@pytest.mark.exhaustive
def test_a_rollback_keeps_the_history_of_what_it_undid(server):
    box = server.client.create()
    revived = box.spawn(until_file("/tmp/go"))
    box.checkpoint("before")
    box.files.write("/tmp/go", "")
    revived.wait()
    undone = box.spawn("echo undone; sleep 600")
    output_of(undone, "undone")
    box.rollback("before")
    assert [(each.id, each.state) for each in box.history()] == [(undone.id, "lost"), (revived.id, "running")]
    assert undone.output().stdout == "undone\n"
    box.suspend()
    with pytest.raises(WaitTimedOut, match="sandbox is not running"):
        box.process(revived.id).wait(0.1)
    with pytest.raises(Conflict):
        box.background_processes()
