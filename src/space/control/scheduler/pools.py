"""The warm pools that the settings and the operator ask for, with their templates' tags resolved."""

import logging
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Literal
from uuid import UUID

from space.control.db import organizations, pools, templates
from space.control.db.database import Connection, Database, keyring_of
from space.control.fleet import Fleet
from space.control.records.encryption import EVERYONE
from space.control.records.pools import PoolRecord
from space.model import tenancy
from space.model.errors import HostError, NotFound, ServiceUnavailable, SpaceError
from space.model.object_keys import ObjectKeys
from space.model.runtimes import RuntimeInfo
from space.model.shape import Shape, shape_for
from space.settings import PoolSetting, Settings

if TYPE_CHECKING:
    from space.control.plane import ControlPlane

_HITS_WITHIN = timedelta(hours=1)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WantedPool:
    template: str
    runtime_info: RuntimeInfo
    shape: Shape
    size: int
    keys: ObjectKeys | None = field(default=None, compare=False)
    """For a template that is an organization's own."""

    @property
    def key(self) -> tuple[str, str, Shape]:
        return self.template, self.runtime_info.runtime, self.shape


@dataclass(frozen=True)
class Depth:
    ready: int
    problem: str | None = None


@dataclass(frozen=True)
class PoolStatus:
    template: str
    runtime: str | None
    vcpu: int | None
    memory_mib: int | None
    disk_mib: int | None
    size: int
    source: Literal["settings", "api"]
    organization: str | None
    ready: int = 0
    hits: int = 0
    misses: int = 0
    problem: str | None = None


@dataclass(frozen=True)
class _PoolEntry:
    id: UUID | None
    """None for the settings' own."""
    setting: PoolSetting
    outcome: WantedPool | SpaceError
    organization: str | None = None


async def wanted_pools(
    database: Database, fleet: Fleet, settings: Settings, *, is_strict: bool = False
) -> list[WantedPool]:
    """Skips pools whose template or runtime is missing. With `is_strict`, one from the settings raises."""
    async with database.connection() as connection:
        entries = _deduplicate(await _list_entries(connection, fleet, settings))
    for entry in entries:
        if isinstance(error := entry.outcome, SpaceError):
            if is_strict and not entry.id:
                raise HostError(f"setting pools: {error.message}")
            _warn_once(f"there is no pool of {entry.setting.template} yet: {error.message}")
    return [entry.outcome for entry in entries if isinstance(entry.outcome, WantedPool)]


async def status(plane: "ControlPlane") -> list[PoolStatus]:
    """A hit is a create of the last hour that got a pool's machine, and a miss one that could have."""
    async with plane.database.connection() as connection:
        entries = _deduplicate(await _list_entries(connection, plane.fleet, plane.settings))
        found = await pools.count_creates(connection, datetime.now(UTC) - _HITS_WITHIN)
    counts = {
        (each.template_digest, each.runtime, Shape(each.vcpu, each.memory_mib, each.disk_mib)): (
            each.hits,
            each.creates - each.hits,
        )
        for each in found
    }
    wanted = [entry.outcome for entry in entries if isinstance(entry.outcome, WantedPool)]
    depths = dict(zip(wanted, await plane.scheduler.depths(wanted), strict=True)) if plane.scheduler else {}

    def status_of(entry: _PoolEntry) -> PoolStatus:
        source: Literal["settings", "api"] = "api" if entry.id else "settings"
        if isinstance(pool := entry.outcome, SpaceError):
            return PoolStatus(
                **entry.setting.model_dump(),
                source=source,
                organization=entry.organization,
                problem=pool.message,
            )
        shape, depth = pool.shape, depths.get(pool, Depth(0))
        hits, misses = counts.get(pool.key, (0, 0))
        return PoolStatus(
            template=entry.setting.template,
            runtime=pool.runtime_info.runtime,
            vcpu=shape.vcpu,
            memory_mib=shape.memory_mib,
            disk_mib=shape.disk_mib,
            size=pool.size,
            source=source,
            organization=entry.organization,
            ready=depth.ready,
            hits=hits,
            misses=misses,
            problem=depth.problem,
        )

    return list(map(status_of, entries))


async def put(plane: "ControlPlane", owner: UUID, setting: PoolSetting) -> None:
    """Stores a pool, replacing any for the same kind of machine."""
    async with plane.database.transaction() as connection:
        await _resolve(connection, plane.fleet, plane.settings, owner, setting)
        await _remove(connection, plane, owner, setting)
        await pools.insert(connection, owner, setting)


async def delete(plane: "ControlPlane", owner: UUID, setting: PoolSetting) -> None:
    async with plane.database.transaction() as connection:
        if not await _remove(connection, plane, owner, setting):
            raise NotFound(
                f"no such pool of {setting.template} has been set; "
                "to empty one that comes from the settings, set its size to 0"
            )


async def _remove(connection: Connection, plane: "ControlPlane", owner: UUID, setting: PoolSetting) -> bool:
    await pools.lock_table(connection)
    given = _PoolEntry(
        None, setting, await _try_resolve(connection, plane.fleet, plane.settings, owner, setting)
    )
    entries = await _list_entries(connection, plane.fleet, plane.settings)
    same = [entry.id for entry in entries if entry.id and _identity(entry) == _identity(given)]
    await pools.delete(connection, same)
    return bool(same)


async def _list_entries(connection: Connection, fleet: Fleet, settings: Settings) -> list[_PoolEntry]:
    default = await organizations.find(connection, tenancy.DEFAULT)
    configured = [
        PoolRecord(None, default.id if default else EVERYONE, tenancy.DEFAULT, setting)
        for setting in (PoolSetting(size=settings.pool_size), *settings.pools)
    ]
    return [
        _PoolEntry(
            pool.id,
            pool.setting,
            await _try_resolve(connection, fleet, settings, pool.organization_id, pool.setting),
            pool.organization,
        )
        for pool in (*configured, *await pools.list_all(connection))
    ]


def _deduplicate(entries: list[_PoolEntry]) -> list[_PoolEntry]:
    """Keeps the last of several pools for the same kind of machine."""
    return list({_identity(entry): entry for entry in entries}.values())


def _identity(entry: _PoolEntry) -> object:
    if isinstance(entry.outcome, WantedPool):
        return entry.outcome.key
    return entry.setting.model_copy(update={"size": 0})


async def _try_resolve(
    connection: Connection, fleet: Fleet, settings: Settings, owner: UUID, setting: PoolSetting
) -> WantedPool | SpaceError:
    try:
        return await _resolve(connection, fleet, settings, owner, setting)
    except ServiceUnavailable:
        raise
    except SpaceError as error:
        return error


async def _resolve(
    connection: Connection, fleet: Fleet, settings: Settings, owner: UUID, setting: PoolSetting
) -> WantedPool:
    runtime_info = fleet.choose_runtime(setting.runtime, settings.runtime_alias)
    digest, manifest = await templates.resolve(connection, setting.template, owner)
    is_own = not await templates.filter_shared(connection, [digest])
    keys = keyring_of(connection).object_keys(owner) if is_own else None
    return WantedPool(digest, runtime_info, shape_for(manifest, setting.resources), setting.size, keys)


@lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
