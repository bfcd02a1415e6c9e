"""Quietens a runtime that polls, while its guest has no process that could notice.

Its timers are allowed to be late. Unlike a stopped process, it still answers whatever arrives.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from space.linux.processes import ProcessId
from space.model.errors import SpaceError

_USUAL_SLACK_NS = 50_000
_DOZING_SLACK_NS = 50_000_000
_AFTER_S = 2
_ASK_AT_LEAST_EVERY_S = 60


class IdleThrottle:
    def __init__(self, find_restless: Callable[[], ProcessId | None]) -> None:
        self._find_restless = find_restless
        self._dozing: ProcessId | None = None
        self._stirred = asyncio.Event()

    def begin(self) -> None:
        self._dozing = self._find_restless()
        _set_slack(self._dozing, _DOZING_SLACK_NS)

    def stir(self) -> None:
        self._stirred.set()
        _set_slack(self._dozing, _USUAL_SLACK_NS)
        self._dozing = None

    def end_inherited(self) -> None:
        """An earlier worker may have left it dozing."""
        _set_slack(self._find_restless(), _USUAL_SLACK_NS)

    async def watch(self, is_vacant: Callable[[], Awaitable[bool]]) -> None:
        wait_s = _AFTER_S
        while True:
            self._stirred.clear()
            await asyncio.sleep(wait_s)
            if self._stirred.is_set():
                wait_s = _AFTER_S
                continue
            if not self._find_restless():
                return
            wait_s = min(2 * wait_s, _ASK_AT_LEAST_EVERY_S)
            with suppress(SpaceError, OSError):
                if await is_vacant() and not self._stirred.is_set():
                    self.begin()
                    await self._stirred.wait()
                    wait_s = _AFTER_S


def _set_slack(process: ProcessId | None, slack_ns: int) -> None:
    if process and process.is_alive():
        for thread in Path(f"/proc/{process.pid}").glob("task/*"):
            with suppress(OSError):  # It has ended.
                Path(f"/proc/{thread.name}/timerslack_ns").write_text(str(slack_ns))
