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
from space.model.limits import MIB
from space.model.memory import find_growing, next_backstop_mib
from space.rpc.worker import calls
from space.rpc.worker.messages import MemoryShortage
from space.tasks import Tasks
from space.worker.node.capacity import Capacity
from space.worker.node.memory_meter import Reading
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.sandboxes.sandbox_machine import SandboxMachine

_FASTEST_MIB_PER_S_PER_CORE = 2048
_FASTEST_MIB_PER_S = 16_384
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 0.02, 1
_TURN_EVERY_S = 0.25
# A run that is shorter may have sent no heartbeat.
_SHORT_RUN_S = 1
# Well before a caller's wait for the next heartbeat times out.
_DISCONNECT_AFTER_S = 30
# Those that were just thawed need the room first.
_SLOWED_FOR_S = 3
_BACKSTOP_STEP_MIB = 32

logger = logging.getLogger(__name__)


@dataclass
class _Slowed:
    frozen_at: float
    silent_since: float
    thawed_at: float = 0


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
        self._turn_at = 0.0
        self._is_short = False
        self._has_news = asyncio.Event()
        self._backstop_mib: int | None = None
        self._limiting: asyncio.Task[None] | None = None
        self._emptying: asyncio.Task[None] | None = None

    async def run(self) -> None:
        # A worker that died may have left a limit, and frozen machines, which its successor finds soon after.
        if not self._capacity.is_overcommitted:
            self._cgroup.stall_all_at(None)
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
        self._set_backstop(reading)
        if not reading or reading.room_mib >= marks.admit_mib:
            self._is_short, self._baselines_kib, self._scanned_at_mib = False, {}, None
        else:
            self._is_short |= reading.room_mib < marks.freeze_mib
            self._freeze_growing(reading)
        if self._is_short and (not self._emptying or self._emptying.done()):
            self._emptying = self._tasks.start(self._empty_pools_once(), "emptying the pools")
        self._thaw(reading)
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
        self._scanned_at_mib, held_kib, now = reading.held_mib, self._read_machines(), time.monotonic()
        for sandbox in find_growing(self._baselines_kib, held_kib, self._marks):
            was_frozen = sandbox.waits_for_memory
            if sandbox.freeze_for_memory() and not was_frozen:
                if not (slowed := self._slowed.get(sandbox)):
                    extra = {"sandbox_id": sandbox.id}
                    logger.warning(
                        "sandbox %s is slowed: the host is short of memory", sandbox.id, extra=extra
                    )
                is_silent = slowed and now < slowed.thawed_at + _SHORT_RUN_S
                self._slowed[sandbox] = _Slowed(now, slowed.silent_since if slowed and is_silent else now)
        self._baselines_kib = {
            sandbox: min(self._baselines_kib.get(sandbox, kib), kib) for sandbox, kib in held_kib.items()
        }

    def _thaw(self, reading: Reading | None) -> None:
        """Thaws all if there is room. Otherwise they take turns, so one that has ceased to grow runs on."""
        now, frozen = time.monotonic(), [sandbox for sandbox in self._sandboxes if sandbox.waits_for_memory]
        for sandbox in frozen:
            slowed = self._slowed.setdefault(sandbox, _Slowed(now, now))
            slowed.thawed_at = now
            if now > slowed.silent_since + _DISCONNECT_AFTER_S:
                slowed.silent_since = now
                sandbox.disconnect()
        self._slowed = {each: at for each, at in self._slowed.items() if now < at.thawed_at + _SLOWED_FOR_S}
        if not self._is_short and (not reading or reading.room_mib >= self._marks.admit_mib):
            for sandbox in frozen:
                sandbox.thaw_for_memory()
        elif reading and frozen and reading.room_mib > self._marks.floor_mib and now >= self._turn_at:
            self._turn_at, sandbox = now + _TURN_EVERY_S, min(frozen, key=lambda x: self._slowed[x].frozen_at)
            self._baselines_kib[sandbox] = _held_kib(sandbox)
            sandbox.thaw_for_memory()

    def _read_machines(self) -> dict[SandboxMachine, int]:
        return {sandbox: _held_kib(sandbox) for sandbox in self._sandboxes if not sandbox.record.ended}

    def _set_backstop(self, reading: Reading | None) -> None:
        """In a thread, since the kernel drops cached files to get under a lower limit."""

        async def limit(limit_mib: int | None) -> None:
            if await asyncio.to_thread(self._cgroup.stall_all_at, limit_mib and limit_mib * MIB):
                self._backstop_mib = limit_mib

        old_mib = self._backstop_mib
        new_mib = next_backstop_mib(old_mib, *reading, self._marks) if reading else None
        is_due = abs((new_mib or 0) - (old_mib or 0)) >= _BACKSTOP_STEP_MIB
        if is_due and (not self._limiting or self._limiting.done()):
            self._limiting = self._tasks.start(limit(new_mib), "limiting the machines' memory")

    async def _empty_pools_once(self) -> None:
        await self._empty_pools()
        await asyncio.sleep(1)


def _held_kib(sandbox: SandboxMachine) -> int:
    with suppress(GuestError):  # It has just ended.
        return sandbox.machine.slot.cgroup.unreclaimable_bytes() // 1024
    return 0
