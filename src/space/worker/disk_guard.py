"""Keeps sandboxes, whose disks are sparse, from filling the host and so taking the database down."""

import asyncio
import logging
from contextlib import suppress

from space.linux.cgroups import Cgroup
from space.model.errors import HostError
from space.model.limits import MIB
from space.tasks import Tasks
from space.worker.cache import Cache
from space.worker.machine import Machine
from space.worker.sandboxes import Sandboxes
from space.worker.store import Store

_FASTEST_MIB_PER_S = 4000
_CACHE_YIELDS_AT_MIB = 1024
_WHY = "the host ran out of disk, and this sandbox's disk, the largest, was removed"

logger = logging.getLogger(__name__)


class DiskGuard:
    """Creates stop at the reserve. At half of it, a sandbox that still writes costs the largest its life."""

    def __init__(
        self, store: Store, cgroup: Cgroup, sandboxes: Sandboxes, cache: Cache, reserve_mib: int, tasks: Tasks
    ) -> None:
        self._store = store
        self._cgroup = cgroup
        self._sandboxes = sandboxes
        self._cache = cache
        self._floor_mib = reserve_mib // 2
        self._tasks = tasks
        self._sizes: dict[Machine, int] = {}
        self._trimming: asyncio.Task[None] | None = None
        self._evictions: dict[Machine, asyncio.Task[None]] = {}

    async def run(self) -> None:
        while True:
            # What sandboxes still have in the page cache will need room too.
            spare_mib = self._store.free_mib() - self._cgroup.dirty_bytes() // MIB - self._floor_mib
            if spare_mib < _FASTEST_MIB_PER_S:
                self._spare_the_sandboxes()
                self._look(is_short=spare_mib < 0)
            else:
                self._sizes = {}
            await asyncio.sleep(min(max(spare_mib / _FASTEST_MIB_PER_S / 2, 0.05), 2))

    def _spare_the_sandboxes(self) -> None:
        """Cached snapshots go well before any sandbox would."""
        if not self._trimming or self._trimming.done():
            self._trimming = self._tasks.start(self._cache.trim(spare_mib=_CACHE_YIELDS_AT_MIB), "trimming")

    def _look(self, *, is_short: bool) -> None:
        self._evictions = {machine: task for machine, task in self._evictions.items() if not task.done()}
        before = self._sizes
        self._sizes = {
            machine: machine.size_mib()
            for machine in self._sandboxes.machines()
            if machine not in self._evictions
        }
        growing = [machine for machine, size in self._sizes.items() if size > before.get(machine, size)]
        if is_short and growing:
            # While room is on its way, only those that go on taking it are at risk.
            victim = max(growing if self._evictions else self._sizes, key=self._sizes.__getitem__)
            self._evictions[victim] = self._tasks.start(self._evict(victim), "eviction")

    async def _evict(self, machine: Machine) -> None:
        sandbox_id = machine.record.sandbox_id
        logger.warning("sandbox %s: %s", sandbox_id, _WHY, extra={"sandbox_id": sandbox_id})
        await self._sandboxes.evict(machine, _WHY)
        with suppress(HostError):
            await asyncio.to_thread(self._store.give_back)
