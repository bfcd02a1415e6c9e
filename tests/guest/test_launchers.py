"""The agent's side of a launcher. The test plays the launcher, so nothing is forked."""

import asyncio
import socket
from contextlib import asynccontextmanager
from unittest import mock

import pytest

from space.guest.process import launchers
from space.guest.process.launch import Launch
from space.guest.process.launcher import PACKET_BYTES, REPORT, ReportKind
from space.guest.protocol import CallError

COMMAND = Launch(["true"], {}, "/", False, 1000, 1000, [1000], None)
PID = 2**31 - 1  # No process has it.


@asynccontextmanager
async def requested(group):
    """Yields the agent's side, its pending launch, and the launcher's socket with the request taken."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    group.name = "1"
    with ours, theirs:
        launcher = launchers._Launcher(ours, mock.Mock(), mock.Mock())
        launching = asyncio.ensure_future(launcher.launch(COMMAND, [theirs.fileno()], group))
        await asyncio.get_running_loop().sock_recv(theirs, PACKET_BYTES)
        yield launcher, launching, theirs


def test_a_launcher_ends_after_one_whole_step_without_a_command():
    async def check():
        async with requested(mock.Mock()) as (launcher, launching, theirs):
            theirs.send(REPORT.pack(ReportKind.STARTED, PID, 0))
            child = await launching
            for _ in range(3):
                launcher._close_if_unused()
            theirs.send(REPORT.pack(ReportKind.EXITED, PID, 256))
            assert await child.exit_status == 256
            launcher._close_if_unused()
            with pytest.raises(BlockingIOError):
                theirs.recv(1)
            launcher._close_if_unused()
            assert theirs.recv(1) == b""

    asyncio.run(check())


def test_a_start_that_stalls_is_continued_and_one_that_loses_its_launcher_is_killed(monkeypatch):
    monkeypatch.setattr(launchers, "_CONTINUE_AFTER_S", 0)

    async def check():
        was_woken = asyncio.Event()
        group = mock.Mock(wake=was_woken.set, kill=mock.AsyncMock())
        async with requested(group) as (_, launching, theirs):
            await was_woken.wait()
            theirs.close()
            with pytest.raises(CallError, match="killed while it was starting"):
                await launching
        group.kill.assert_awaited_once()

    asyncio.run(check())
