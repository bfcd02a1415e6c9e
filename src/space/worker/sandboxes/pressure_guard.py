"""Keeps machines that were promised more than the host has from taking it all.

It freezes those that grow, and tells the control plane how much to free by suspending sandboxes.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from space.linux import hardware
from space.linux.cgroups import Cgroup
from space.model.errors import GuestError
from space.model.memory import find_growing
from space.rpc.worker import calls
from space.rpc.worker.messages import MemoryShortage
from space.tasks import Tasks
from space.worker.machines.machine import RunState
from space.worker.node.backstop import Backstop
from space.worker.node.capacity import Capacity
from space.worker.node.memory_meter import Reading
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.sandboxes.sandbox_machine import SandboxMachine

_FASTEST_MIB_PER_S_PER_CORE = 2048
_FASTEST_MIB_PER_S = 16_384
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.02, 1
_TURN_EVERY_S = 0.25
# Well within every timeout on a guest's reply.
_NOTIFY_EVERY_S = 5
# Those that were just thawed need the room first.
_SLOWED_FOR_S = 3

logger = logging.getLogger(__name__)


@dataclass
class _Slowed:
    frozen_at: float
    thawed_at: float


@dataclass
class PressureGuard:
    """It reads one cgroup, that of all machines, and each machine's only when little room is left."""

    _capacity: Capacity
    _cgroup: Cgroup
    _sandboxes: SandboxRegistry
    _empty_pools: Callable[[], Awaitable[None]]
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._marks = self._capacity.watermarks
        self._fastest_mib_per_s = min(_FASTEST_MIB_PER_S_PER_CORE * hardware.cores(), _FASTEST_MIB_PER_S)
        self._baselines_kib: dict[SandboxMachine, int] = {}
        self._scanned_at_mib: int | None = None
        self._slowed: dict[SandboxMachine, _Slowed] = {}
        self._turn_at = self._notify_at = 0.0
        self._is_short = False
        self._has_news = asyncio.Event()
        self._backstop = Backstop(self._cgroup, self._marks, self._tasks)
        self._emptying: asyncio.Task[None] | None = None

    async def run(self) -> None:
        while True:
            self._capacity.has_changed.clear()
            interval_s = self.check()
            if self._is_short or self._slowed or self._capacity.wake_short_mib:
                self._has_news.set()
            with suppress(TimeoutError):
                async with asyncio.timeout(interval_s):
                    await self._capacity.has_changed.wait()

    def check(self) -> float:
        """Returns the time until the next check."""
        marks = self._marks
        reading = self._capacity.meter.read() if self._capacity.is_overcommitted else None
        if not reading or reading.room_mib >= marks.admit_mib:
            self._is_short, self._baselines_kib, self._scanned_at_mib = False, {}, None
        else:
            self._is_short |= reading.room_mib < marks.freeze_mib
            self._freeze_growing(reading)
        self._move_backstop(reading)
        if self._is_short and (not self._emptying or self._emptying.done()):
            self._emptying = self._tasks.start(self._empty_pools_once(), "emptying the pools")
        self._thaw(reading)
        self._notify_callers()
        self._capacity.has_frozen_machines = bool(self._slowed)
        if not reading:
            return _MAX_INTERVAL_S
        # A third, since it takes two readings to tell which machines grow.
        interval_s = (reading.room_mib - marks.floor_mib) / self._fastest_mib_per_s / 3
        return min(max(interval_s, _MIN_INTERVAL_S), _MAX_INTERVAL_S)

    async def wait_shortage(self, call: calls.WaitMemoryShortage) -> MemoryShortage:
        if not (self._is_short or self._slowed or self._capacity.wake_short_mib):
            self._has_news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(call.wait_s):
                    await self._has_news.wait()
        short_mib, is_urgent = self._capacity.wake_short_mib, self._capacity.is_wake_overdue
        if self._is_short and self._capacity.is_overcommitted:
            short_mib, is_urgent = max(self._marks.admit_mib - self._capacity.meter.read().room_mib, 0), True
        held_kib = self._read_machines() if short_mib else {}
        held_mib = {sandbox.id: kib // 1024 for sandbox, kib in held_kib.items()}
        return MemoryShortage(short_mib, is_urgent, held_mib, [sandbox.id for sandbox in self._slowed])

    def _freeze_growing(self, reading: Reading) -> None:
        if self._scanned_at_mib is not None:
            self._scanned_at_mib = min(self._scanned_at_mib, reading.held_mib)
            if not self._is_short or reading.held_mib < self._scanned_at_mib + self._marks.freeze_mib // 32:
                return
        self._scanned_at_mib, held_kib = reading.held_mib, self._read_machines()
        for sandbox in find_growing(self._baselines_kib, held_kib, self._marks):
            self._freeze(sandbox)
        self._baselines_kib = {
            sandbox: min(self._baselines_kib.get(sandbox, kib), kib) for sandbox, kib in held_kib.items()
        }

    def _freeze(self, sandbox: SandboxMachine) -> None:
        was_frozen, now = sandbox.waits_for_memory, time.monotonic()
        if sandbox.freeze_for_memory() and not was_frozen:
            if sandbox not in self._slowed:
                extra = {"sandbox_id": sandbox.id}
                logger.warning("sandbox %s is slowed: the host is short of memory", sandbox.id, extra=extra)
            self._slowed[sandbox] = _Slowed(now, now)

    def _move_backstop(self, reading: Reading | None) -> None:
        """At the backstop no guest can answer, so no sandbox could be saved unless it gave way."""
        if not reading or reading.room_mib >= self._marks.floor_mib:
            self._backstop.follow(reading)
            return
        live = [sandbox for sandbox in self._sandboxes if not sandbox.record.ended]
        if self._backstop.is_reached(reading):
            # None is seen to grow there, and one that is stalled would be taken for dead.
            for sandbox in live:
                if not sandbox.waits_for_memory:
                    self._freeze(sandbox)
        if any(sandbox.is_capturing for sandbox in live):
            self._backstop.raise_fully(reading)
        elif any(sandbox.record.run_state is RunState.CHANGING for sandbox in live):
            self._backstop.raise_slowly(reading)  # Until it is paused, it takes all that it gets.
        else:
            self._backstop.follow(reading)

    def _thaw(self, reading: Reading | None) -> None:
        """Thaws all if there is room. Otherwise they take turns, so one that has ceased to grow runs on."""
        now, frozen = time.monotonic(), [sandbox for sandbox in self._sandboxes if sandbox.waits_for_memory]
        for sandbox in frozen:
            self._slowed.setdefault(sandbox, _Slowed(now, now)).thawed_at = now
        self._slowed = {each: at for each, at in self._slowed.items() if now < at.thawed_at + _SLOWED_FOR_S}
        if not self._is_short and (not reading or reading.room_mib >= self._marks.admit_mib):
            for sandbox in frozen:
                sandbox.thaw_for_memory()
        elif reading and frozen and reading.room_mib > self._marks.floor_mib and now >= self._turn_at:
            self._turn_at, sandbox = now + _TURN_EVERY_S, min(frozen, key=lambda x: self._slowed[x].frozen_at)
            self._baselines_kib[sandbox] = _held_kib(sandbox)
            sandbox.thaw_for_memory()

    def _notify_callers(self) -> None:
        if self._slowed and (now := time.monotonic()) >= self._notify_at:
            self._notify_at = now + _NOTIFY_EVERY_S
            for sandbox in self._slowed:
                sandbox.notify_frozen()

    def _read_machines(self) -> dict[SandboxMachine, int]:
        return {sandbox: _held_kib(sandbox) for sandbox in self._sandboxes if not sandbox.record.ended}

    async def _empty_pools_once(self) -> None:
        await self._empty_pools()
        await asyncio.sleep(1)


def _held_kib(sandbox: SandboxMachine) -> int:
    with suppress(GuestError):  # It has just ended.
        return sandbox.machine.slot.cgroup.unreclaimable_bytes() // 1024
    return 0
