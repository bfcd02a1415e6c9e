"""Lets a file call continue after a save, which cuts its connection.

The agent has a control socket to each call's helper. Before a save it sends a notice, so that the helper does
not take the cut for a hang-up. The host then repeats its request, and the agent passes the new connection
on. Closing the socket abandons the call: the helper undoes what is incomplete, and exits.
"""

import asyncio
import time
from collections import deque
from dataclasses import dataclass

from space.guest.fs.helpers import FileHelpers, Helper
from space.guest.protocol import CallError, FileOp, Message

_RECONNECT_TIMEOUT_S = 30
# Most calls end within this, and a save need not cut them at all.
_SHORT_CALL_S = 0.5
_UNDO_TIMEOUT_S = 20
_REMEMBERED_CALLS = 1024


@dataclass
class _Call:
    helper: Helper
    ended: "asyncio.Future[bool]"
    short_until: float
    timeout_s: float | None = None
    """How much longer a disconnected call waits. Only time in which the sandbox runs counts."""
    timer: asyncio.TimerHandle | None = None

    def stop_timer(self) -> None:
        if self.timer:
            self.timeout_s = self.timer.when() - time.monotonic()
            self.timer.cancel()
            self.timer = None


class ResumableCalls:
    def __init__(self, helpers: FileHelpers) -> None:
        self.is_frozen = False
        """No call may start while frozen, since the host could not learn whether it had."""
        self._helpers = helpers
        self._open: dict[str, _Call] = {}
        self._ended: deque[str] = deque(maxlen=_REMEMBERED_CALLS)

    async def serve(self, request: Message, fd: int) -> bool:
        """Starts the call once, however often it is requested. Returns whether its connection is kept."""
        if call := self._open.get(request["call_id"]):
            if call.ended.done():  # Its helper may have another by now.
                raise _cannot_resume()
            try:
                call.helper.reconnect(fd, request.get("taken", 0))
            except OSError:
                raise _cannot_resume() from None
            call.stop_timer()
            call.timeout_s = None
        elif request.get("may_begin", True) and request["call_id"] not in self._ended:
            call = self._start(request, fd)
        else:
            raise _cannot_resume()
        return await asyncio.shield(call.ended)

    async def freeze(self) -> None:
        self.is_frozen = True
        self._helpers.retire()  # They would add to every copy's memory, and to the time of its restore.
        for call in list(self._open.values()):
            if (left_s := call.short_until - time.monotonic()) > 0:
                await asyncio.wait([call.ended], timeout=left_s)
        for call in self._open.values():
            call.stop_timer()
            if call.timeout_s is None:
                call.timeout_s = _RECONNECT_TIMEOUT_S
                call.helper.announce_save()

    def thaw(self) -> None:
        """Starts the reconnect timers, in the machine that was saved."""
        self.is_frozen = False
        for call in self._open.values():
            if call.timeout_s is not None and not call.timer:
                call.timer = asyncio.get_running_loop().call_later(call.timeout_s, call.helper.close)

    async def abandon(self) -> None:
        """Aborts every call in a restored copy, which must not be left with half of one."""
        self.is_frozen = False
        for call in self._open.values():
            call.helper.close()
        if self._open:
            await asyncio.wait([call.ended for call in self._open.values()], timeout=_UNDO_TIMEOUT_S)

    def _start(self, request: Message, fd: int) -> _Call:
        helper = self._helpers.run(request, fd)
        short_until = time.monotonic() + (0 if request["call"] == FileOp.WATCH else _SHORT_CALL_S)
        call = self._open[request["call_id"]] = _Call(helper, helper.call, short_until)
        call.ended.add_done_callback(lambda _: self._end(request["call_id"]))
        return call

    def _end(self, call_id: str) -> None:
        self._open.pop(call_id).stop_timer()
        self._ended.append(call_id)


def _cannot_resume() -> CallError:
    return CallError("conflict", "the call cannot be resumed")
