"""Throttles a runtime that polls, while its guest has no process that could notice.

The runtime's timers are allowed to fire late. Unlike a stopped process, it still answers whatever arrives.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from space.linux.processes import ProcessId
from space.model.errors import SpaceError

_NORMAL_SLACK_NS = 50_000
_THROTTLED_SLACK_NS = 50_000_000
_IDLE_AFTER_S = 2
_MAX_CHECK_INTERVAL_S = 60
_PASSES = 2


class IdleThrottle:
    def __init__(self, find_process: Callable[[], ProcessId | None]) -> None:
        self._find_process = find_process
        self._throttled: ProcessId | None = None
        self._activity = asyncio.Event()

    def throttle(self) -> None:
        self._throttled = self._find_process()
        _set_slack(self._throttled, _THROTTLED_SLACK_NS)

    def release(self) -> None:
        self._activity.set()
        _set_slack(self._throttled, _NORMAL_SLACK_NS)
        self._throttled = None

    def release_inherited(self) -> None:
        """Ends any throttling that an earlier worker left in place."""
        _set_slack(self._find_process(), _NORMAL_SLACK_NS)

    async def watch(self, is_idle: Callable[[], Awaitable[bool]]) -> None:
        wait_s = _IDLE_AFTER_S
        while True:
            self._activity.clear()
            await asyncio.sleep(wait_s)
            if self._activity.is_set():
                wait_s = _IDLE_AFTER_S
                continue
            if not self._find_process():
                return
            wait_s = min(2 * wait_s, _MAX_CHECK_INTERVAL_S)
            with suppress(SpaceError, OSError):
                if await is_idle() and not self._activity.is_set():
                    self.throttle()
                    await self._activity.wait()
                    wait_s = _IDLE_AFTER_S


def _set_slack(process: ProcessId | None, slack_ns: int) -> None:
    if not (process and process.is_alive()):
        return
    done: set[str] = set()
    # A thread that starts meanwhile inherits its parent's slack, which may still be the old one.
    for _ in range(_PASSES):
        threads = _threads_of(process) - done
        for thread in threads:
            with suppress(OSError):  # It has ended.
                Path(f"/proc/{thread}/timerslack_ns").write_text(str(slack_ns))
        done |= threads


def _threads_of(process: ProcessId) -> set[str]:
    with suppress(OSError):  # It has ended.
        return {thread.name for thread in Path(f"/proc/{process.pid}/task").iterdir()}
    return set()
