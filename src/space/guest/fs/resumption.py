"""Lets a file call go on after a save, which cuts its connection.

The agent has a control socket to each such errand. Before a save it sends a notice, so that the errand takes
the cut for no hang-up. The host then repeats its request, and the agent passes the new connection on. Closing
the socket abandons the call: the errand undoes what is not whole, and ends.
"""

import asyncio
import socket
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

from space.guest.fs.operations import FileOperations
from space.guest.protocol import Message, Refusal

_NOTICE = b"save"
_HOST_RETURNS_WITHIN_S = 30
# Most calls end within this, and a save need not cut them at all.
_SHORT_CALL_S = 0.5
_UNDONE_WITHIN_S = 20
_REMEMBERED_CALLS = 1024


@dataclass
class _Call:
    exit_status: "asyncio.Future[int]"
    control: socket.socket
    short_until: float
    patience_s: float | None = None
    """While it has no connection: how much longer it waits, counting only while the sandbox runs."""
    timer: asyncio.TimerHandle | None = None

    def stop_timer(self) -> None:
        if self.timer:
            self.patience_s = self.timer.when() - time.monotonic()
            self.timer.cancel()
            self.timer = None


class ResumableCalls:
    def __init__(self, errands: FileOperations) -> None:
        self.is_frozen = False
        """No call may begin then, since the host could not learn whether it had."""
        self._errands = errands
        self._open: dict[str, _Call] = {}
        self._ended: deque[str] = deque(maxlen=_REMEMBERED_CALLS)

    async def serve(self, request: Message, fd: int) -> None:
        """Starts the call once, however often it is asked, and returns at its end."""
        if call := self._open.get(request["call_id"]):
            try:
                socket.send_fds(call.control, [b"%d" % request.get("taken", 0)], [fd])
            except OSError:
                raise _gone() from None
            call.stop_timer()
            call.patience_s = None
        elif request.get("may_begin", True) and request["call_id"] not in self._ended:
            call = self._begin(request, fd)
        else:
            raise _gone()
        await asyncio.shield(call.exit_status)

    async def freeze(self) -> None:
        self.is_frozen = True
        for call in list(self._open.values()):
            if (left_s := call.short_until - time.monotonic()) > 0:
                await asyncio.wait([call.exit_status], timeout=left_s)
        for call in self._open.values():
            call.stop_timer()
            if call.patience_s is None:
                call.patience_s = _HOST_RETURNS_WITHIN_S
                with suppress(OSError):
                    call.control.send(_NOTICE)

    def thaw(self) -> None:
        """In the machine that was saved, where the host comes back for its calls."""
        self.is_frozen = False
        for call in self._open.values():
            if call.patience_s is not None and not call.timer:
                call.timer = asyncio.get_running_loop().call_later(call.patience_s, call.control.close)

    async def abandon(self) -> None:
        """In a copy, which must not be left with half of a call."""
        self.is_frozen = False
        for call in self._open.values():
            call.control.close()
        if self._open:
            await asyncio.wait([call.exit_status for call in self._open.values()], timeout=_UNDONE_WITHIN_S)

    def _begin(self, request: Message, fd: int) -> _Call:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
        with theirs:
            try:
                exit_status = self._errands.run(request, fd, theirs)
            except Refusal:
                ours.close()
                raise
        short_until = time.monotonic() + (0 if request["call"] == "watch" else _SHORT_CALL_S)
        call = self._open[request["call_id"]] = _Call(exit_status, ours, short_until)
        exit_status.add_done_callback(lambda _: self._end(request["call_id"]))
        return call

    def _end(self, call_id: str) -> None:
        call = self._open.pop(call_id)
        call.stop_timer()
        call.control.close()
        self._ended.append(call_id)


def _gone() -> Refusal:
    return Refusal("conflict", "the call cannot be resumed")
