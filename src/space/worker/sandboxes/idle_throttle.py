"""Lets the timers of a runtime that polls fire late, while its guest's processes are gone or asleep.

Unlike a stopped process, the runtime still answers whatever arrives, and its timers are late only while it
has nothing else to do.
"""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from space.linux import hardware, threads
from space.linux.processes import ProcessId
from space.model.errors import SpaceError

NORMAL_SLACK_NS = 50_000
CROWDED_SLACK_NS = 10_000_000
ASLEEP_SLACK_NS = 250_000_000
MAX_SLACK_NS = 1_000_000_000
GUESTS_PER_CORE = 8
"""With more, polling would take a third of the host, and begin to delay every guest's timers anyway."""

_PACKED = 4
# The timer that ends a sleep is late by at most a twentieth of it.
_ASLEEP_AFTER_S, _MAX_SLACK_AFTER_S = 6, 20
# The second time, 6 s, is just after a kept connection has expired.
_FIRST_QUESTION_S, _QUESTION_BACKOFF = 2, 3
_LOOKS_PER_CHECK = 10


@dataclass
class Crowd:
    """The guests of one host that have processes, and those among them that poll at full speed or nearly."""

    max_guests: int = field(default_factory=lambda: GUESTS_PER_CORE * hardware.cores())
    occupied: set[object] = field(default_factory=set)
    polling: set[object] = field(default_factory=set)

    def slack_ns(self, asleep_s: float, *, polls: bool) -> int:
        """Returns the slack for a guest that has processes, none of which has run for `asleep_s`."""
        if asleep_s >= _ASLEEP_AFTER_S and len(self.occupied) > self.max_guests:
            is_packed = len(self.occupied) > _PACKED * self.max_guests
            return MAX_SLACK_NS if is_packed and asleep_s >= _MAX_SLACK_AFTER_S else ASLEEP_SLACK_NS
        return CROWDED_SLACK_NS if polls and len(self.polling) > self.max_guests else NORMAL_SLACK_NS


@dataclass(frozen=True)
class RestlessRuntime:
    process: ProcessId
    polls: bool
    """Whether it wakes by itself, and not just for the guest agent's timers."""
    find_guest_processes: Callable[[], list[int]]


class SleepDetector:
    """Tells whether any of a guest's processes has run, except for one address space: the agent's.

    That is the first to run, since the caller asks the agent something before it relies on the answer.
    """

    def __init__(self, pids: list[int]) -> None:
        self.pids = pids
        self._used_ns = {pid: threads.processor_ns(pid) for pid in pids}
        self._agent: int | None = None

    def has_woken(self) -> bool:
        for pid, before_ns in self._used_ns.items():
            if (now_ns := threads.processor_ns(pid)) != before_ns:
                self._agent = self._agent or pid
                if not threads.share_memory(pid, self._agent):
                    return True
                self._used_ns[pid] = now_ns
        return False


class IdleThrottle:
    def __init__(
        self, find_runtime: Callable[[], RestlessRuntime | None], crowd: Crowd, is_awake: asyncio.Event
    ) -> None:
        """It clears `is_awake` while it is throttled and watches the guest's processes."""
        self._find_runtime = find_runtime
        self._crowd = crowd
        self._is_awake = is_awake
        self._runtime: RestlessRuntime | None = None
        self._slack_ns = NORMAL_SLACK_NS
        self._was_called = False
        self._has_changed = False

    def release(self) -> None:
        """Call it before anything is asked of the guest or its runtime."""
        self._was_called = True
        if self._runtime:
            self._set_slack(self._crowd.slack_ns(0, polls=self._runtime.polls))

    def release_inherited(self) -> None:
        """Ends any throttling that an earlier worker left in place."""
        if runtime := self._find_runtime():
            set_slack(runtime.process, NORMAL_SLACK_NS)
            self._has_changed = True

    async def watch(self, is_empty: Callable[[], Awaitable[bool]], is_held: Callable[[], bool]) -> None:
        """`is_empty` tells whether nothing could notice late timers, and `is_held` forbids them."""
        await _next_look()
        if not (runtime := self._runtime or self._find_runtime()):
            return
        self._runtime = runtime
        try:
            while True:
                self._crowd.occupied.add(self)
                if runtime.polls:
                    self._crowd.polling.add(self)
                self.release()
                self._was_called = False
                await self._wait_next_look(runtime)
                if not self._was_called:
                    await self._watch_sleep(runtime, is_empty, is_held)
        finally:
            self._crowd.occupied.discard(self)
            self._crowd.polling.discard(self)
            self.release()

    async def _watch_sleep(
        self, runtime: RestlessRuntime, is_empty: Callable[[], Awaitable[bool]], is_held: Callable[[], bool]
    ) -> None:
        """Returns once the guest is called, or one of its processes runs."""
        detector = SleepDetector(await asyncio.to_thread(runtime.find_guest_processes))
        began_s, ask_at_s, has_processes = time.monotonic() - 1, _FIRST_QUESTION_S, True
        for look in itertools.count(1):
            await self._wait_next_look(runtime)
            asleep_s = round(time.monotonic() - began_s)
            if has_processes and asleep_s >= ask_at_s and not (self._was_called or detector.has_woken()):
                ask_at_s *= _QUESTION_BACKOFF
                try:
                    has_processes = not await is_empty()
                except (SpaceError, OSError):
                    return
                if await asyncio.to_thread(runtime.find_guest_processes) != detector.pids:
                    return
            if self._was_called or is_held() or detector.has_woken():
                return
            if has_processes:
                self._set_slack(self._crowd.slack_ns(asleep_s, polls=runtime.polls))
            else:
                self._crowd.occupied.discard(self)
                self._set_slack(MAX_SLACK_NS)
            if look % _LOOKS_PER_CHECK == 0 and not self._is_awake.is_set():
                self._is_awake.set()  # A process also looks asleep in a long system call.
                self._is_awake.clear()

    async def _wait_next_look(self, runtime: RestlessRuntime) -> None:
        """Also repeats the last change, which may have missed a thread that was just starting."""
        await _next_look()
        if self._has_changed:
            self._has_changed = False
            set_slack(runtime.process, self._slack_ns)

    def _set_slack(self, slack_ns: int) -> None:
        if slack_ns == self._slack_ns or not self._runtime:
            return
        self._slack_ns, self._has_changed = slack_ns, True
        set_slack(self._runtime.process, slack_ns)
        if slack_ns > CROWDED_SLACK_NS:
            self._crowd.polling.discard(self)
            self._is_awake.clear()
        else:
            self._is_awake.set()


def set_slack(process: ProcessId, slack_ns: int) -> None:
    if process.is_alive():
        threads.set_timer_slack(process.pid, slack_ns, interrupt_above_ns=CROWDED_SLACK_NS)


async def _next_look() -> None:
    """Sleeps for about a second, until a whole tenth of one, so that many guests share each wake-up."""
    now_s = asyncio.get_running_loop().time()
    await asyncio.sleep(round(now_s + 1, 1) - now_s)
