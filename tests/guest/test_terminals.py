"""When a terminal keeps its sandbox from being idle."""

import asyncio
import os
import signal
import subprocess
import time
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from space.guest.process.output import Outputs
from space.guest.process.processes import Processes
from space.guest.process.spawn import SpawnedCommand, _open_terminal
from space.guest.protocol import SpawnRequest
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually

BASH = ["bash", "--norc"]


def members_of_session(leader):
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError):
            if os.getsid(int(path.name)) == leader:
                found.append(int(path.name))
    return found


async def until(condition):
    async with asyncio.timeout(WAIT_TIMEOUT_S):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.02)


@asynccontextmanager
async def on_a_terminal(argv):
    """The agent's own bookkeeping, around a program on this host."""
    exit_status, children = asyncio.get_running_loop().create_future(), []

    async def spawn(*_):
        with ExitStack() as theirs:
            streams = _open_terminal([80, 24], ExitStack(), theirs)
            fd = streams.child_fds[0]
            env = {"PATH": os.environ["PATH"], "TERM": "xterm", "PS1": "ready>"}
            children.append(
                subprocess.Popen(["setsid", "--ctty", *argv], stdin=fd, stdout=fd, stderr=fd, env=env)  # noqa: ASYNC220
            )
        pid = children[0].pid
        return SpawnedCommand(pid, streams.stdin_fd, streams.stdout_fd, None, "/", "root", 0, exit_status)

    group = SimpleNamespace(members=lambda: members_of_session(children[0].pid), release=lambda: None)
    async with asyncio.TaskGroup() as tasks:
        known = Processes(tasks, SimpleNamespace(new_group=lambda: group), Outputs(1 << 20), None, spawn)
        process = known.start("a", SpawnRequest(argv, {}, None, "root", None, terminal=[80, 24]))
        await process.wait_started()

        async def printed(text):
            await until(lambda: text in b"".join(piece.data for piece in process.log.pieces_from(0)))

        try:
            yield known, process, printed
        finally:
            for pid in group.members():
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            children[0].wait()
            await until(lambda: not group.members())
            exit_status.set_result(0)


@pytest.mark.parametrize("shell", [BASH, ["dash"]])
def test_a_shell_at_its_prompt_is_idle_unless_a_client_is_attached_or_it_runs_a_job(shell):
    async def check():
        async with on_a_terminal(shell) as (known, process, printed):
            await printed(b"ready>")
            await until(known.idle_s)
            with process.log.reading(0):
                assert known.idle_s() == 0
                before_leaving = time.monotonic()
            assert 0 < known.idle_s() <= time.monotonic() - before_leaving

            await process.feed(b"sh -c 'echo job-$((6*7)); exec sleep 999'\n")
            await printed(b"job-42")
            assert known.idle_s() == 0
            await process.feed(b"\x03")
            await until(known.idle_s)

    asyncio.run(check())


@pytest.mark.parametrize(
    ("shell", "job"),
    [
        (BASH, "sh -c 'stty raw; echo job-$((6*7)); exec sleep 999'"),  # As under sudo, ssh or script.
        (["dash"], "echo job-$((6*7)); while :; do :; done"),
    ],
)
def test_a_silent_job_is_not_taken_for_a_prompt(shell, job):
    async def check():
        async with on_a_terminal(shell) as (known, process, printed):
            await printed(b"ready>")
            await process.feed(f"{job}\n".encode())
            await printed(b"job-42")
            await until(lambda: known.idle_s() == 0)

    asyncio.run(check())


@pytest.mark.parametrize(
    "script",
    ["echo begun; exec sleep 999", "echo begun; read line", "stty -icanon; echo begun; sleep 999; true"],
)
def test_a_script_on_a_terminal_is_a_running_command(script):
    async def check():
        async with on_a_terminal(["dash", "-c", script]) as (known, _, printed):
            await printed(b"begun")
            assert known.idle_s() == 0

    asyncio.run(check())


@pytest.mark.exhaustive
@pytest.mark.parametrize("shell", ["bash", "dash"])
def test_a_sandbox_goes_idle_once_the_job_in_an_unattended_terminal_has_ended(server, shell):
    with server.client.create() as sandbox:
        terminal = sandbox.spawn([shell], pty=(80, 24), stdin=True)
        terminal.write("echo begun-$((6*7)); sleep 4; echo ended-$((6*7))\n")
        eventually(lambda: "begun-42" in terminal.output().stdout, "the job to begin")
        sandbox.set_timeout("1s")
        eventually(lambda: sandbox.info().state == "suspended", "idling")
        assert "ended-42" in terminal.output().stdout
