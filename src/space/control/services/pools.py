"""Sets warm pools, and reports how full and how useful they are."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from uuid import UUID

from space.control.db import pools
from space.control.db.database import Connection
from space.control.fleet import Fleet
from space.control.records.tenancy import OrganizationRecord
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
from space.model.errors import Conflict, InvalidRequest, NotFound, SpaceError
from space.model.shape import Shape
from space.model.template import STOCK_NAMES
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

    async def put(self, owner: OrganizationRecord, setting: PoolSetting, *, may_replace: bool) -> None:
        """Stores a pool, whose size then overrides that of any other for the same kind of machine."""
        async with self._database.transaction() as connection:
            try:
                await resolve(connection, self._fleet, self._settings, owner.id, setting)
            except InvalidRequest as error:
                name = setting.template.removesuffix(":latest")
                if name in STOCK_NAMES and error.details.get("field") == "template":
                    raise InvalidRequest(
                        f"{name} is built at its first use, and {owner.name} has not used it yet",
                        field="template",
                    ) from None
                raise
            alike = await self._lock_alike(connection, owner, setting)
            if alike and not may_replace:
                current = alike[-1]
                raise Conflict(
                    f"there is already a pool of such sandboxes: {current.setting.template} "
                    f"of the organization {current.organization}, with size {current.setting.size}",
                )
            await pools.delete(connection, _stored_ids(alike, owner))
            await pools.insert(connection, owner.id, setting)

    async def resize(self, owner: OrganizationRecord, setting: PoolSetting) -> None:
        """Changes only the size. Whatever the pool leaves to its template still follows that."""
        async with self._database.transaction() as connection:
            alike = await self._lock_alike(connection, owner, setting)
            if not (own := [entry for entry in alike if entry.organization == owner.name]):
                raise _missing(owner, setting, alike)
            await pools.delete(connection, _stored_ids(own, owner))
            resized = own[-1].setting.model_copy(update={"size": setting.size})
            await pools.insert(connection, owner.id, resized)

    async def delete(self, owner: OrganizationRecord, setting: PoolSetting) -> None:
        async with self._database.transaction() as connection:
            alike = await self._lock_alike(connection, owner, setting)
            if not (ids := _stored_ids(alike, owner)):
                raise _missing(owner, setting, alike)
            await pools.delete(connection, ids)

    async def _lock_alike(
        self, connection: Connection, owner: OrganizationRecord, setting: PoolSetting
    ) -> list[PoolEntry]:
        """Returns every organization's pools for this kind of machine. The last is the one in effect."""
        await pools.lock_table(connection)
        outcome = await try_resolve(connection, self._fleet, self._settings, owner.id, setting)
        identity = PoolEntry(None, setting, outcome, owner.name).identity
        entries = await list_entries(connection, self._fleet, self._settings)
        return [entry for entry in entries if entry.identity == identity]


def _stored_ids(entries: list[PoolEntry], owner: OrganizationRecord) -> list[UUID]:
    return [entry.id for entry in entries if entry.id and entry.organization == owner.name]


def _missing(owner: OrganizationRecord, setting: PoolSetting, alike: list[PoolEntry]) -> NotFound:
    message = f"no such pool of {setting.template} has been set for the organization {owner.name}"
    if alike and alike[-1].organization != owner.name:
        message += f"; that pool belongs to {alike[-1].organization}"
    elif alike:
        message += "; to empty one that comes from the settings, set its size to 0"
    return NotFound(message)
