"""Keeps sandboxes, whose disks are sparse, from filling the host and so taking the database down."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from space.linux.cgroups import Cgroup
from space.model.errors import HostError, SpaceError
from space.model.limits import MIB
from space.tasks import Tasks
from space.worker.machines.machine import Machine, RunState
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.sandboxes.sandbox_machine import SandboxMachine
from space.worker.storage.local_store import LocalStore
from space.worker.storage.snapshot_cache import SnapshotCache

_FASTEST_MIB_PER_S = 4000
_CACHE_HEADROOM_MIB = 1024
_ALLOWED_GROWTH_MIB = 16
_PAUSE_REASON = "the host is short of disk, and the sandbox was writing; its files and processes are kept"

logger = logging.getLogger(__name__)


class _Usage(NamedTuple):
    mib: int
    written_at_ns: int
    """Writing over blocks that are shared with a snapshot takes room, and leaves the size as it is."""


@dataclass
class DiskGuard:
    """Creates stop at the reserve. At half of it, growing sandboxes are paused; at a quarter, all writers."""

    _store: LocalStore
    _cgroup: Cgroup
    _sandboxes: SandboxRegistry
    _cache: SnapshotCache
    _reserve_mib: int
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._baselines: dict[SandboxMachine, _Usage] = {}
        self._reclaiming: asyncio.Task[None] | None = None

    async def run(self) -> None:
        while True:
            # What sandboxes still have in the page cache will need room too.
            free_mib = self._store.free_mib() - self._cgroup.dirty_bytes() // MIB
            spare_mib = free_mib - self._reserve_mib // 2
            if spare_mib < _FASTEST_MIB_PER_S and (not self._reclaiming or self._reclaiming.done()):
                self._reclaiming = self._tasks.start(self._reclaim(is_short=spare_mib < 0), "reclaiming disk")
            self.pause_writers(free_mib)
            await asyncio.sleep(min(max(spare_mib / _FASTEST_MIB_PER_S / 2, 0.05), 2))

    async def _reclaim(self, *, is_short: bool) -> None:
        """Evicts from the disk cache and the snapshot cache, well before any sandbox is paused."""
        await self._cache.trim(spare_mib=_CACHE_HEADROOM_MIB)
        if is_short:
            with suppress(HostError):
                await asyncio.to_thread(self._store.give_back)
            await asyncio.sleep(5)

    def pause_writers(self, free_mib: int) -> None:
        """Judges each sandbox by what it wrote since the shortage began, or since it was last woken."""
        baselines, self._baselines = self._baselines, {}
        if free_mib >= self._reserve_mib // 2:
            return
        is_critical = free_mib < self._reserve_mib // 4
        for sandbox in self._sandboxes:
            if sandbox.record.ended or sandbox.record.run_state is not RunState.RUNNING:
                continue
            with suppress(SpaceError, OSError):  # It has just ended.
                now = _usage_of(sandbox.machine)
                baseline = baselines.get(sandbox, now)
                if now.mib - baseline.mib > _ALLOWED_GROWTH_MIB or (is_critical and now != baseline):
                    logger.warning(
                        "sandbox %s is paused: %s",
                        sandbox.id,
                        _PAUSE_REASON,
                        extra={"sandbox_id": sandbox.id},
                    )
                    sandbox.force_pause(_PAUSE_REASON)
                else:
                    self._baselines[sandbox] = _Usage(min(baseline.mib, now.mib), now.written_at_ns)


def _usage_of(machine: Machine) -> _Usage:
    mib = machine.size_mib() + machine.slot.cgroup.dirty_bytes() // MIB
    return _Usage(mib, disk.stat().st_mtime_ns if (disk := machine.disk) else 0)
