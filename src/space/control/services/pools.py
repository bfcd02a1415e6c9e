"""Sets warm pools, and reports how full and how useful they are."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from uuid import UUID

from space.control.db import pools
from space.control.db.database import Connection
from space.control.fleet import Fleet
from space.control.scheduler.interface import Scheduler
from space.control.scheduler.pools import (
    Depth,
    PoolEntry,
    WantedPool,
    deduplicate,
    list_entries,
    resolve,
    try_resolve,
)
from space.control.services.base import Service
from space.model.errors import NotFound, SpaceError
from space.model.shape import Shape
from space.settings import PoolSetting, Settings

_HITS_WITHIN = timedelta(hours=1)


@dataclass(frozen=True)
class PoolStatus:
    entry: PoolEntry
    depth: Depth
    hits: int = 0
    misses: int = 0


@dataclass
class PoolService(Service):
    _fleet: Fleet
    _scheduler: Scheduler | None
    _settings: Settings

    async def list_statuses(self) -> list[PoolStatus]:
        """A hit is a create of the last hour that got a pool's machine, and a miss one that could have."""
        async with self._database.connection() as connection:
            entries = deduplicate(await list_entries(connection, self._fleet, self._settings))
            counts = {
                (each.template_digest, each.runtime, Shape(each.vcpu, each.memory_mib, each.disk_mib)): each
                for each in await pools.count_creates(connection, datetime.now(UTC) - _HITS_WITHIN)
            }
        wanted = [entry.outcome for entry in entries if isinstance(entry.outcome, WantedPool)]
        depths = (
            dict(zip(wanted, await self._scheduler.depths(wanted), strict=True)) if self._scheduler else {}
        )

        def status_of(entry: PoolEntry) -> PoolStatus:
            if isinstance(pool := entry.outcome, SpaceError):
                return PoolStatus(entry, Depth(0, pool.message))
            count = counts.get(pool.key)
            hits, creates = (count.hits, count.creates) if count else (0, 0)
            return PoolStatus(entry, depths.get(pool, Depth(0)), hits, creates - hits)

        return list(map(status_of, entries))

    async def put(self, owner: UUID, setting: PoolSetting) -> None:
        """Stores a pool, replacing any for the same kind of machine."""
        async with self._database.transaction() as connection:
            await resolve(connection, self._fleet, self._settings, owner, setting)
            await self._remove(connection, owner, setting)
            await pools.insert(connection, owner, setting)

    async def delete(self, owner: UUID, setting: PoolSetting) -> None:
        async with self._database.transaction() as connection:
            if not await self._remove(connection, owner, setting):
                raise NotFound(
                    f"no such pool of {setting.template} has been set; "
                    "to empty one that comes from the settings, set its size to 0"
                )

    async def _remove(self, connection: Connection, owner: UUID, setting: PoolSetting) -> bool:
        await pools.lock_table(connection)
        outcome = await try_resolve(connection, self._fleet, self._settings, owner, setting)
        identity = PoolEntry(None, setting, outcome).identity
        entries = await list_entries(connection, self._fleet, self._settings)
        same = [entry.id for entry in entries if entry.id and entry.identity == identity]
        await pools.delete(connection, same)
        return bool(same)
