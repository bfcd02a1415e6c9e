"""The agent's side of its launchers. `space.guest.process.launcher` is their side."""

import asyncio
import json
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from space.guest.kernels.interface import Group, GuestKernel
from space.guest.process import launcher
from space.guest.process.launch import DirectoryError, Launch
from space.guest.process.launcher import PACKET_BYTES, REPORT, ReportKind
from space.guest.protocol import CallError
from space.guest.waiting import wait_writable

# A launcher holds on to the agent's memory as it was at the fork, so it ends after one whole step without a
# command. Any time that the guest spends frozen in a pool counts as the end of one step.
_IDLE_STEP_S = 150
_CONTINUE_AFTER_S = 1


class Child(NamedTuple):
    pid: int
    exit_status: "asyncio.Future[int]"


class Launchers:
    """One for each user whose commands are running, and at most one more."""

    def __init__(self, kernel: GuestKernel) -> None:
        self._kernel = kernel
        self._open: list[_Launcher] = []

    async def launch(self, command: Launch, streams: list[int], group: Group) -> Child:
        own = (each for each in self._open if not each.is_idle and each.uid == command.uid)
        idle = (each for each in self._open if each.is_idle)
        chosen = next(own, None) or next(idle, None) or self._fork()
        return await chosen.launch(command, streams, group)

    def _fork(self) -> "_Launcher":
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            try:
                pid = os.fork()
            except OSError:
                ours.close()
                raise
            if pid == 0:
                launcher.main(theirs, self._kernel)
        self._kernel.launcher_pids.add(pid)
        self._open.append(_Launcher(ours, self._on_idle, self._open.remove))
        return self._open[-1]

    def _on_idle(self, idle: "_Launcher") -> None:
        if sum(each.is_idle for each in self._open) > 1:
            idle.close()


class _Launcher:
    def __init__(
        self,
        connection: socket.socket,
        on_idle: Callable[["_Launcher"], None],
        on_close: Callable[["_Launcher"], None],
    ) -> None:
        self.uid = 0
        """Whose commands it has, unless it is idle."""
        self._connection = connection
        self._on_idle = on_idle
        self._on_close = on_close
        self._loop = asyncio.get_running_loop()
        self._lock = asyncio.Lock()
        self._starting = 0
        self._started: asyncio.Future[Child] | None = None
        self._exits: dict[int, asyncio.Future[int]] = {}
        self._was_used = True
        self._is_closed = False
        self._timer = self._loop.call_later(_IDLE_STEP_S, self._close_if_unused)
        connection.setblocking(False)
        self._loop.add_reader(connection.fileno(), self._read_report)

    @property
    def is_idle(self) -> bool:
        return not self._starting and not self._exits

    async def launch(self, command: Launch, streams: list[int], group: Group) -> Child:
        self.uid, self._was_used = command.uid, True
        self._starting += 1
        try:
            async with self._lock:
                await self._send(json.dumps([group.name, command]).encode(), streams)
                started: asyncio.Future[Child] = self._loop.create_future()
                self._started = started
                while not (await asyncio.wait([started], timeout=_CONTINUE_AFTER_S))[0]:
                    # The launcher waits for the child's exec, and either may have been stopped in the group.
                    group.wake()
                return started.result()
        except ConnectionError:
            await group.kill()
            raise CallError("conflict", "the command was killed while it was starting") from None
        finally:
            self._starting -= 1
            self._settle()

    def close(self) -> None:
        """Ends it, and kills any command that it has left, since nobody could report that one's exit."""
        self._is_closed = True
        self._on_close(self)
        self._timer.cancel()
        self._loop.remove_reader(self._connection.fileno())
        if self._started:
            self._started.set_exception(ConnectionResetError())
        while self._exits:
            pid, exit_status = self._exits.popitem()
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
            exit_status.set_result(signal.SIGKILL)
        self._settle()

    def _settle(self) -> None:
        if self.is_idle and self._is_closed:  # No sooner, since a request may be waiting on the socket.
            self._connection.close()
        elif self.is_idle:
            self._on_idle(self)

    async def _send(self, request: bytes, streams: list[int]) -> None:
        sent = 0
        while sent < len(request):
            if self._is_closed:
                raise ConnectionResetError
            packet = request[sent : sent + PACKET_BYTES]
            try:
                if sent + len(packet) < len(request):
                    sent += self._connection.send(packet)
                else:
                    sent += socket.send_fds(self._connection, [packet], streams)
            except BlockingIOError:
                await wait_writable(self._connection.fileno())

    def _read_report(self) -> None:
        try:
            report = self._connection.recv(REPORT.size)
        except BlockingIOError:
            return
        except OSError:
            report = b""
        if not report:
            self.close()
            return
        kind, pid, number = REPORT.unpack(report)
        if kind == ReportKind.EXITED:
            self._exits.pop(pid).set_result(number)
            self._settle()
            return
        started, self._started = self._started, None
        assert started
        if kind == ReportKind.STARTED:
            self._exits[pid] = self._loop.create_future()
            started.set_result(Child(pid, self._exits[pid]))
        else:
            failure = DirectoryError if kind == ReportKind.BAD_DIRECTORY else OSError
            started.set_exception(failure(number, os.strerror(number)))

    def _close_if_unused(self) -> None:
        if self._was_used or not self.is_idle:
            self._was_used = not self.is_idle
            self._timer = self._loop.call_later(_IDLE_STEP_S, self._close_if_unused)
        else:
            self.close()
