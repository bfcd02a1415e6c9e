"""Keeps a memory hog from costing its sandbox, where the guest's kernel cannot refuse an allocation.

The agent kills the hog, but a system call that is filling a buffer ends only when that is full. So the limit
is raised for that moment, for one machine at a time. One that reaches its limit waits, and is not killed.
"""

import asyncio
import time

from space.linux import hardware
from space.linux.cgroups import Cgroup
from space.model.limits import MIB
from space.model.runtimes import max_overrun_mib

MARGIN_BYTES = 128 * MIB
"""The limit is this far above a machine's share, for what it takes before the guard's next check."""

_STEP_BYTES = 256 * MIB
_FASTEST_BYTES_PER_S = 2048 * MIB
_POLL_INTERVAL_S = 0.02
# On a busy host a hog fills and frees its buffer slowly, so only the time without such progress is short.
_PROGRESS_BYTES = 4 * MIB
_PROGRESS_TIMEOUT_S = 20
_RELEASE_TIMEOUT_S = 180
_HOST_RESERVE_MIB = 1024


class MemoryGuard:
    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def watch(self, cgroup: Cgroup, share_bytes: int, is_awake: asyncio.Event) -> None:
        """Returns if the machine cannot be brought back within its share."""
        is_raised = cgroup.stall_limit_bytes() > share_bytes + MARGIN_BYTES  # By a worker that then died.
        while True:
            # The first figure is quicker to read, and includes the page cache.
            if (spare_bytes := share_bytes - cgroup.used_bytes()) < _STEP_BYTES:
                spare_bytes = 0 if cgroup.is_stalled() else share_bytes - cgroup.held_bytes()
            if spare_bytes <= 0 or is_raised:
                async with self._lock:
                    if not await _wait_for_release(cgroup, share_bytes):
                        return
                is_raised = False
            await asyncio.sleep(min(max(spare_bytes / _FASTEST_BYTES_PER_S, _POLL_INTERVAL_S), 1))
            await is_awake.wait()


async def _wait_for_release(cgroup: Cgroup, share_bytes: int) -> bool:
    """Whether the machine is back within its share."""
    started = progressed = time.monotonic()
    held_at_progress = 0
    max_bytes = share_bytes + max_overrun_mib(share_bytes // MIB) * MIB
    while time.monotonic() < min(progressed + _PROGRESS_TIMEOUT_S, started + _RELEASE_TIMEOUT_S):
        held_bytes, limit_bytes = cgroup.held_bytes(), cgroup.stall_limit_bytes()
        if abs(held_bytes - held_at_progress) >= _PROGRESS_BYTES:
            progressed, held_at_progress = time.monotonic(), held_bytes
        if held_bytes < share_bytes and not cgroup.is_stalled():
            if await asyncio.to_thread(cgroup.stall_at, share_bytes + MARGIN_BYTES):
                return True
        elif (
            (held_bytes + _STEP_BYTES > limit_bytes or cgroup.is_stalled())
            and limit_bytes + _STEP_BYTES <= max_bytes
            and hardware.memory_mib("MemAvailable") > _HOST_RESERVE_MIB
        ):
            cgroup.stall_at(limit_bytes + _STEP_BYTES)
        await asyncio.sleep(_POLL_INTERVAL_S)
    return False
