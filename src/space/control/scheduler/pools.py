"""The warm pools that the settings and the operator ask for, with their templates' tags resolved."""

import logging
from dataclasses import dataclass, field
from functools import lru_cache
from uuid import UUID

from space.control.db import organizations, pools, templates
from space.control.db.database import Connection, Database, keyring_of
from space.control.fleet import Fleet
from space.control.records.encryption import EVERYONE
from space.control.records.pools import PoolRecord
from space.model import tenancy
from space.model.errors import HostError, ServiceUnavailable, SpaceError
from space.model.object_keys import ObjectKeys
from space.model.runtimes import RuntimeInfo
from space.model.shape import ResourceRequest, Shape, shape_for
from space.settings import PoolSetting, Settings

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
class PoolEntry:
    id: UUID | None
    """None for the settings' own."""
    setting: PoolSetting
    outcome: WantedPool | SpaceError
    organization: str

    @property
    def identity(self) -> object:
        """Equal for pools of the same kind of machine."""
        if isinstance(self.outcome, WantedPool):
            return self.outcome.key
        return self.organization, self.setting.model_copy(update={"size": 0})


async def wanted_pools(
    database: Database, fleet: Fleet, settings: Settings, *, is_strict: bool = False
) -> list[WantedPool]:
    """Skips pools whose template or runtime is missing. With `is_strict`, one from the settings raises."""
    entries = deduplicate(await database.run(list_entries, fleet, settings))
    for entry in entries:
        if isinstance(error := entry.outcome, SpaceError):
            if is_strict and not entry.id:
                raise HostError(f"setting pools: {error.message}")
            _warn_once(f"there is no pool of {entry.setting.template} yet: {error.message}")
    return [entry.outcome for entry in entries if isinstance(entry.outcome, WantedPool)]


async def list_entries(connection: Connection, fleet: Fleet, settings: Settings) -> list[PoolEntry]:
    default = await organizations.find(connection, tenancy.DEFAULT)
    configured = [
        PoolRecord(None, default.id if default else EVERYONE, tenancy.DEFAULT, setting)
        for setting in (PoolSetting(size=settings.pool_size), *settings.pools)
    ]
    return [
        PoolEntry(
            pool.id,
            pool.setting,
            await try_resolve(connection, fleet, settings, pool.organization_id, pool.setting),
            pool.organization,
        )
        for pool in (*configured, *await pools.list_all(connection))
    ]


def deduplicate(entries: list[PoolEntry]) -> list[PoolEntry]:
    """Keeps the last of several pools for the same kind of machine."""
    return list({entry.identity: entry for entry in entries}.values())


async def try_resolve(
    connection: Connection, fleet: Fleet, settings: Settings, owner: UUID, setting: PoolSetting
) -> WantedPool | SpaceError:
    try:
        return await resolve(connection, fleet, settings, owner, setting)
    except ServiceUnavailable:
        raise
    except SpaceError as error:
        return error


async def resolve(
    connection: Connection, fleet: Fleet, settings: Settings, owner: UUID, setting: PoolSetting
) -> WantedPool:
    runtime_info = fleet.choose_runtime(setting.runtime, settings.runtime_alias)
    digest, manifest = await templates.resolve(connection, setting.template, owner)
    is_own = not await templates.filter_shared(connection, [digest])
    keys = keyring_of(connection).object_keys(owner) if is_own else None
    shape = shape_for(manifest, ResourceRequest(**setting.resources))
    return WantedPool(digest, runtime_info, shape, setting.size, keys)


@lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
