"""The limit on all machines together, at which the kernel stalls them if the worker is late or restarting."""

import asyncio
import time

from space.linux import hardware
from space.linux.cgroups import Cgroup
from space.model.limits import MIB
from space.model.memory import Watermarks, highest_backstop_mib, next_backstop_mib
from space.tasks import Tasks
from space.worker.node.memory_meter import Reading

_MIN_CHANGE_MIB = 32
# A slow raise takes this long in all, which is as long as a guest may take to get ready for a save.
_SLOW_RAISE_S = 60


class Backstop:
    def __init__(self, cgroup: Cgroup, marks: Watermarks, tasks: Tasks) -> None:
        self._cgroup = cgroup
        self._marks = marks
        self._tasks = tasks
        # By a worker that died. On cgroup v1, no limit reads as a huge one.
        left_mib = cgroup.stall_limit_bytes() // MIB
        self._limit_mib = left_mib if 0 < left_mib <= hardware.memory_mib("MemTotal") else None
        self._step_at = 0.0
        self._setting: asyncio.Task[None] | None = None

    def is_reached(self, reading: Reading) -> bool:
        if not self._limit_mib:
            return False
        return reading.held_mib > self._limit_mib - self._marks.floor_mib // 4 or self._cgroup.is_stalled()

    def follow(self, reading: Reading | None) -> None:
        """Keeps the limit where the room ends. With no reading, it removes the limit."""
        limit_mib = next_backstop_mib(self._limit_mib, *reading, self._marks) if reading else None
        if abs((limit_mib or 0) - (self._limit_mib or 0)) >= _MIN_CHANGE_MIB:
            self._set(limit_mib)

    def raise_slowly(self, reading: Reading) -> None:
        if not self.is_reached(reading):
            self.follow(reading)
        elif (now := time.monotonic()) >= self._step_at:
            # Small steps, since each lets the guest's agent take only a few pages before the rest is gone.
            self._step_at = now + _SLOW_RAISE_S / self._marks.floor_mib
            self._raise(1, reading)

    def raise_fully(self, reading: Reading) -> None:
        self._raise(self._marks.floor_mib, reading)

    def _raise(self, step_mib: int, reading: Reading) -> None:
        if not self._limit_mib:
            self.follow(reading)
        elif (highest_mib := highest_backstop_mib(*reading, self._marks)) > self._limit_mib:
            self._set(min(self._limit_mib + step_mib, highest_mib))

    def _set(self, limit_mib: int | None) -> None:
        """In a thread, since the kernel drops cached files to get under a lower limit."""

        async def write() -> None:
            if await asyncio.to_thread(self._cgroup.stall_all_at, limit_mib and limit_mib * MIB):
                self._limit_mib = limit_mib

        if not self._setting or self._setting.done():
            self._setting = self._tasks.start(write(), "limiting the machines' memory")
