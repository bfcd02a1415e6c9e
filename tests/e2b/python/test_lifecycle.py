from datetime import UTC, datetime, timedelta

import e2b
import pytest
from e2b import SandboxState

from sdk import (
    IS_NEW,
    UNKNOWN_ID,
    Output,
    Sandbox,
    eventually,
    everything,
    http,
    new_only,
    old_only,
    pages,
    pids,
    sh,
    unique,
    visit,
)


def start_reader(sandbox):
    """A process whose memory holds a word, which it says when asked."""
    command = "read word; echo heard; read; echo $word"
    reader = Output(sandbox.commands.run, "on_stdout", command, background=True, stdin=True, timeout=0)
    sandbox.commands.send_stdin(reader.pid, "remembered\n")
    reader.wait_for("heard")
    return reader.handle


def ask_reader(sandbox, pid):
    handle = sandbox.commands.connect(pid)
    sandbox.commands.send_stdin(pid, "\n")
    return handle.wait().stdout.split()[-1]


def wait_paused(sandbox):
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED, "the pause")


def snapshot_ids(snapshots):
    return [snapshot.snapshot_id for snapshot in snapshots]


@pytest.fixture
def snapshot():
    taken = []

    def snapshot(sandbox, *arguments, **options):
        taken.append(sandbox.create_snapshot(*arguments, **options))
        return taken[-1]

    yield snapshot
    for info in taken:
        Sandbox.delete_snapshot(info.snapshot_id)


def test_a_pause_keeps_files_processes_and_tokens(create):
    sandbox = create(envs={"KEPT": "env"})
    sandbox.files.write("kept", "file")
    reader, url = start_reader(sandbox), sandbox.download_url("kept")
    paused = sandbox.pause()

    assert sandbox.get_info().state == SandboxState.PAUSED
    assert not sandbox.is_running()
    with pytest.raises(e2b.TimeoutException):
        reader.wait()
    with pytest.raises(e2b.TimeoutException):
        sandbox.commands.run("true")
    repeated = Sandbox.beta_pause(sandbox.sandbox_id)
    if IS_NEW:
        assert (paused, repeated) == (True, False)

    sandbox.connect(timeout=2000)
    info = sandbox.get_info()
    assert info.state == SandboxState.RUNNING
    assert info.end_at > datetime.now(UTC) + timedelta(seconds=1500)
    assert sh(sandbox, "echo $KEPT $(cat kept)") == "env file"
    assert http.get(url).text == "file"
    assert ask_reader(Sandbox.connect(sandbox.sandbox_id), reader.pid) == "remembered"


def test_a_paused_sandbox_can_be_killed(create):
    sandbox = create()
    sandbox.beta_pause()
    assert sandbox.kill() is True
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.connect(sandbox.sandbox_id)


def test_at_its_deadline_a_sandbox_dies_or_pauses_however_busy(create):
    dying, pausing = create(), create(lifecycle={"on_timeout": "pause"})
    reader = start_reader(pausing)
    dying.commands.run("while :; do echo busy; sleep 0.1; done", background=True, timeout=0)
    for sandbox in (dying, pausing):
        sandbox.set_timeout(1)

    eventually(lambda: not dying.is_running(), "the deadline")
    wait_paused(pausing)
    with pytest.raises(e2b.SandboxNotFoundException):
        dying.connect()
    with pytest.raises(e2b.TimeoutException):
        pausing.files.exists("/")
    info = pausing.get_info()
    assert info.state == SandboxState.PAUSED
    assert (info.lifecycle["on_timeout"], info.lifecycle["auto_resume"]) == ("pause", False)
    assert ask_reader(pausing.connect(), reader.pid) == "remembered"


def test_traffic_resumes_a_sandbox_that_asked_for_it(create):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    assert sandbox.get_info().lifecycle["auto_resume"] is True
    sandbox.files.write("page", "served")
    sandbox.commands.run("python3 -m http.server 8000", background=True, timeout=0).disconnect()
    eventually(lambda: visit(sandbox, 8000).is_success, "the web server")

    sandbox.set_timeout(1)
    wait_paused(sandbox)
    assert sh(sandbox, "cat page") == "served"
    info = sandbox.get_info()
    assert info.state == SandboxState.RUNNING
    assert info.end_at > datetime.now(UTC)

    sandbox.pause()
    assert visit(sandbox, 8000, "/page").text == "served"


@old_only
def test_beta_create_pauses_at_the_deadline():
    with Sandbox.beta_create(timeout=1, auto_pause=True) as sandbox:
        wait_paused(sandbox)
        assert sh(sandbox.connect(timeout=60), "echo back") == "back"


@new_only
@pytest.mark.parametrize("way", ["pause", "deadline", "resume"])
def test_only_the_files_are_kept_when_that_is_asked(create, way):
    on_timeout = {"action": "pause", "mode": "filesystem"} if way == "deadline" else "kill"
    sandbox = create(envs={"KEPT": "env"}, lifecycle={"on_timeout": on_timeout})
    sandbox.files.write("kept", "file")
    sandbox.commands.run("exec sleep 600", background=True, timeout=0).disconnect()
    if way == "deadline":
        sandbox.set_timeout(1)
        wait_paused(sandbox)
    else:
        sandbox.pause(mode="filesystem" if way == "pause" else "full", strict=True)

    sandbox.connect(on_resume="reboot" if way == "resume" else "restore")
    assert pids(sandbox) == []
    assert sh(sandbox, "echo $KEPT $(cat kept) $(pgrep -c sleep)") == "env file 0"


@new_only
def test_paused_retention_counts_from_the_pause(create):
    sandbox = create(lifecycle={"paused_retention": 7200})
    info = sandbox.get_info()
    assert (info.lifecycle["paused_retention"], info.paused_expires_at) == (7200, None)

    sandbox.set_paused_retention(3600)
    before = datetime.now(UTC)
    sandbox.pause()
    paused_at = sandbox.get_info().paused_expires_at - timedelta(hours=1)
    assert before - timedelta(seconds=1) <= paused_at <= datetime.now(UTC) + timedelta(seconds=1)

    Sandbox.set_paused_retention(sandbox.sandbox_id, None)
    info = sandbox.get_info()
    assert (info.lifecycle["paused_retention"], info.paused_expires_at) == (None, None)
    with pytest.raises(e2b.SandboxException, match="400"):
        sandbox.set_paused_retention(-1)
    with pytest.raises(e2b.SandboxNotFoundException):
        Sandbox.set_paused_retention(UNKNOWN_ID, 3600)

    for size, name in [({"memory_mb": info.memory_mb * 2}, "memory"), ({"cpu_count": 7}, "cpu")]:
        with pytest.raises(e2b.SandboxException, match=f"400.*{name}"):
            sandbox.connect(on_resume={"action": "reboot", **size})
    assert sandbox.get_info().state == SandboxState.PAUSED


def test_a_snapshot_is_a_template_that_outlives_its_sandbox(create, snapshot):
    source = create()
    source.files.write("state", "before")
    reader = start_reader(source)
    taken = snapshot(source)
    source.files.write("state", "after")
    assert ask_reader(source, reader.pid) == "remembered"
    source.kill()

    copy = create(taken.snapshot_id, metadata={"from": "snapshot"}, envs={"ADDED": "env"})
    assert copy.get_info().metadata == {"from": "snapshot"}
    assert ask_reader(copy, reader.pid) == "remembered"

    assert Sandbox.delete_snapshot(taken.snapshot_id) is True
    assert Sandbox.delete_snapshot(taken.snapshot_id) is False
    assert sh(copy, "echo $ADDED $(cat state)") == "env before"
    with pytest.raises(e2b.SandboxException, match="404"):
        Sandbox.create(taken.snapshot_id)


def test_snapshots_are_named_and_listed(create, snapshot):
    source, name = create(), unique("snapshot")
    plain = snapshot(source)
    source.files.write("state", "first")
    named = snapshot(source, name)
    assert any(name in full_name for full_name in named.names)

    both = snapshot_ids([named, plain])
    assert [snapshot_ids(page) for page in pages(source.list_snapshots(limit=1))] == [both[:1], both[1:]]
    assert snapshot_ids(everything(Sandbox.list_snapshots(sandbox_id=source.sandbox_id))) == both
    assert set(both) <= set(snapshot_ids(everything(Sandbox.list_snapshots())))
    if IS_NEW:
        assert everything(Sandbox.list_snapshots(name=name)) == [named]
        assert everything(Sandbox.list_snapshots(name="no-such-snapshot")) == []

    source.files.write("state", "second")
    snapshot(source, name)
    copy = create(name)
    assert copy.files.read("state") == "second"
    assert everything(copy.list_snapshots()) == []


@new_only
def test_a_snapshot_of_only_the_files_is_refused(create):
    with pytest.raises(e2b.SandboxException, match=r"400.*(memory|filesystem)"):
        create().create_snapshot(mode="filesystem")


@new_only
def test_forks_share_a_past_and_nothing_later(create):
    parent = create(timeout=600, envs={"KEPT": "env"})
    parent.files.write("state", "shared")
    reader, deadline = start_reader(parent), parent.get_info().end_at
    forks = [*parent.fork(count=2, timeout=2000), *Sandbox.fork(parent.sandbox_id)]
    try:
        family = [parent, *forks]
        assert len({sandbox.sandbox_id for sandbox in family}) == 4
        assert parent.get_info().end_at == deadline
        assert forks[0].get_info().end_at > deadline
        for sandbox in family:
            assert ask_reader(sandbox, reader.pid) == "remembered"
            sh(sandbox, f"echo -n ' '$KEPT {sandbox.sandbox_id} >>state")
        parent.kill()
        for fork in forks:
            assert http.get(fork.download_url("state")).text == f"shared env {fork.sandbox_id}"
        with pytest.raises(e2b.SandboxNotFoundException):
            parent.fork()
    finally:
        for fork in forks:
            fork.kill()
