"""The agent's side of the processes that serve file calls. `space.guest.fs.helper` is their side.

A fork takes many times as long as a small call, so a helper serves one call after another.
"""

import asyncio
import json
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from space.guest.fs import helper, journal
from space.guest.kernels.interface import GuestKernel
from space.guest.process.spawn import Spawner
from space.guest.protocol import CallError, FileOp, Message

MAX_FILE_CALLS = 128
MAX_IDLE_HELPERS = 4
# Each takes megabytes of the guest's memory, so all but one end once calls have stopped overlapping.
_SPARE_IDLE_S = 2
# Time is counted in steps, so that all the time that a guest spends frozen in a pool is at most one.
_STEP_S = 30
_MAX_IDLE_STEPS = 3
# A helper holds on to the agent's memory as it was at the fork, so even a busy one is replaced.
_MAX_AGE_STEPS = 10


class Helper:
    def __init__(self, control: socket.socket, on_idle: Callable[["Helper"], None]) -> None:
        self.is_retiring = False
        """Whether it takes no further call."""
        self._loop = asyncio.get_running_loop()
        self.call: asyncio.Future[bool] = self._loop.create_future()
        """Done when its latest call has ended, with whether that call's connection takes another."""
        self._control = control
        self._on_idle = on_idle
        self._idle_steps = 0
        self._timer = self._loop.call_later(_STEP_S, self._age, 1)
        self._loop.add_reader(control.fileno(), self._read_report)

    def begin(self, request: bytes, fd: int) -> None:
        socket.send_fds(self._control, [request], [fd])
        self.call, self._idle_steps = self._loop.create_future(), 0

    def announce_save(self) -> None:
        self.is_retiring = True  # It may never read this, and its next call would.
        with suppress(OSError):
            self._control.send(b"save")

    def reconnect(self, fd: int, taken: int) -> None:
        self.is_retiring = True
        socket.send_fds(self._control, [b"%d" % taken], [fd])

    def retire(self) -> None:
        """Ends it once it has no call."""
        self.is_retiring = True
        if self.call.done():
            self.close()

    def close(self) -> None:
        """Ends it now if it is idle. A call that has lost its connection undoes what is incomplete."""
        self.is_retiring = True
        self._timer.cancel()
        if self._control.fileno() >= 0:
            self._loop.remove_reader(self._control.fileno())
            self._control.close()

    def on_exit(self) -> None:
        self.close()
        if not self.call.done():
            self.call.set_result(False)

    def _read_report(self) -> None:
        try:
            report = self._control.recv(helper.MAX_REPORT_BYTES)
        except BlockingIOError:
            return
        except OSError:
            report = b""
        if report:
            self.call.set_result(report == helper.KEPT)
            self._on_idle(self)
        else:
            self.close()

    def _age(self, steps: int) -> None:
        self._idle_steps += self.call.done()
        if steps < _MAX_AGE_STEPS and self._idle_steps < _MAX_IDLE_STEPS:
            self._timer = self._loop.call_later(_STEP_S, self._age, steps + 1)
        else:
            self.retire()


class FileHelpers:
    def __init__(self, kernel: GuestKernel, spawner: Spawner) -> None:
        self._kernel = kernel
        self._spawner = spawner
        self._by_pid: dict[int, Helper] = {}
        self._spares_timer: asyncio.TimerHandle | None = None
        kernel.on_low_memory(self._end_idle)

    def __contains__(self, pid: object) -> bool:
        return pid in self._by_pid

    def run(self, request: Message, fd: int) -> Helper:
        """Starts the call in a helper, which has the connection to itself until the call ends."""
        if sum(not each.call.done() for each in self._by_pid.values()) >= MAX_FILE_CALLS:
            raise CallError("rate_limited", f"the sandbox already has {MAX_FILE_CALLS} transfers and watches")
        self._kernel.expect_work()
        if request["call"] == FileOp.EDIT:
            journal.prepare()
        request = request | {"writes_in_order": self._kernel.writes_in_order}
        if helper.is_repeatable(request) and len(sent := json.dumps(request)) <= helper.MAX_REQUEST_BYTES:
            for idle in self._idle():
                try:
                    idle.begin(sent.encode(), fd)
                    return idle
                except OSError:  # It has just been killed.
                    idle.close()
        return self._fork(request, fd)

    def retire(self) -> None:
        """Ends every helper once it has no call. Later calls get new ones."""
        for each in self._by_pid.values():
            each.retire()

    def _idle(self) -> list[Helper]:
        return [each for each in self._by_pid.values() if each.call.done() and not each.is_retiring]

    def _fork(self, request: Message, fd: int) -> Helper:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        with theirs:
            group = self._kernel.new_group()
            try:
                pid = os.fork()
            except OSError as error:
                ours.close()
                group.release()
                raise CallError(
                    "rate_limited", f"the sandbox cannot start a process: {error.strerror}"
                ) from None
            if pid == 0:
                helper.main(request, fd, theirs, group)

        def on_exit() -> None:
            self._by_pid.pop(pid).on_exit()
            group.release()

        self._by_pid[pid] = Helper(ours, self._on_idle)
        self._by_pid[pid].is_retiring = not helper.is_repeatable(request)
        self._spawner.expect_exit(pid, on_exit)
        return self._by_pid[pid]

    def _on_idle(self, idle: Helper) -> None:
        if idle.is_retiring or len(self._idle()) > MAX_IDLE_HELPERS:
            idle.close()
        elif idle is not next(each for each in self._by_pid.values() if not each.is_retiring):
            if self._spares_timer:
                self._spares_timer.cancel()
            self._spares_timer = asyncio.get_running_loop().call_later(_SPARE_IDLE_S, self._end_idle, 1)

    def _end_idle(self, kept: int = 0) -> None:
        for idle in self._idle()[kept:]:
            idle.close()
