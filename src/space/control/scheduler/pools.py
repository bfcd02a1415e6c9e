"""The warm pools that the settings and the operator ask for, with their tags as they stand."""

import logging
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Literal
from uuid import UUID

from space.control.db import templates
from space.control.db.database import Connection, Database, keyring_of
from space.control.fleet import Fleet
from space.control.tenancy import callers
from space.model import tenancy
from space.model.errors import FailedPrecondition, HostError, NotFound, ServiceUnavailable, SpaceError
from space.model.ids import IdKind, uuid7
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
    offer: RuntimeInfo
    shape: Shape
    size: int
    keys: ObjectKeys | None = field(default=None, compare=False)
    """For a template that is an organization's own."""

    @property
    def key(self) -> tuple[str, str, Shape]:
        return self.template, self.offer.runtime, self.shape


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
class _Asked:
    id: UUID | None
    """None for the settings' own."""
    setting: PoolSetting
    outcome: WantedPool | SpaceError
    organization: str | None = None


async def wanted_pools(
    database: Database, fleet: Fleet, settings: Settings, *, is_strict: bool = False
) -> list[WantedPool]:
    """It leaves out those whose template or runtime is not there. If it is strict, the settings have none."""
    async with database.connection() as connection:
        every = _in_force(await _asked(connection, fleet, settings))
    for asked in every:
        if isinstance(error := asked.outcome, SpaceError):
            if is_strict and not asked.id:
                raise HostError(f"setting pools: {error.message}")
            _warn_once(f"there is no pool of {asked.setting.template} yet: {error.message}")
    return [asked.outcome for asked in every if isinstance(asked.outcome, WantedPool)]


async def status(plane: "ControlPlane") -> list[PoolStatus]:
    """A hit is a create of the last hour that got a pool's machine, and a miss one that could have."""
    async with plane.database.connection() as connection:
        every = _in_force(await _asked(connection, plane.fleet, plane.settings))
        rows = await connection.fetch(
            """
            SELECT template_digest, runtime, vcpu, memory_mib, disk_mib, count(*) AS creates,
                count(*) FILTER (WHERE result #>> '{controller_response,start}' = 'pool') AS hits
            FROM operations JOIN sandboxes ON sandboxes.id = sandbox_id
            WHERE operations.id > $1 AND kind = 'create_sandbox' AND operations.state = 'succeeded'
              AND operations.snapshot_id IS NULL AND mounts = '[]'
            GROUP BY 1, 2, 3, 4, 5
            """,
            IdKind.OPERATION.least_at(datetime.now(UTC) - _HITS_WITHIN),
        )
    counts = {(row[0], row[1], Shape(*row[2:5])): (row["hits"], row["creates"] - row["hits"]) for row in rows}
    wanted = [asked.outcome for asked in every if isinstance(asked.outcome, WantedPool)]
    depths = dict(zip(wanted, await plane.substrate.depths(wanted), strict=True)) if plane.substrate else {}

    def of(asked: _Asked) -> PoolStatus:
        source: Literal["settings", "api"] = "api" if asked.id else "settings"
        if isinstance(pool := asked.outcome, SpaceError):
            return PoolStatus(
                **asked.setting.model_dump(),
                source=source,
                organization=asked.organization,
                problem=pool.message,
            )
        shape, depth = pool.shape, depths.get(pool, Depth(0))
        hits, misses = counts.get(pool.key, (0, 0))
        return PoolStatus(
            *(asked.setting.template, pool.offer.runtime, shape.vcpu, shape.memory_mib, shape.disk_mib),
            size=pool.size,
            source=source,
            organization=asked.organization,
            ready=depth.ready,
            hits=hits,
            misses=misses,
            problem=depth.problem,
        )

    return list(map(of, every))


async def put(plane: "ControlPlane", owner: UUID, setting: PoolSetting) -> None:
    """In place of any for the same machines."""
    async with plane.database.transaction() as connection:
        await _resolve(connection, plane.fleet, plane.settings, owner, setting)
        await _remove(connection, plane, owner, setting)
        if await connection.fetchval("SELECT count(*) FROM pools") >= tenancy.MAX_POOLS:
            raise FailedPrecondition(f"there may be {tenancy.MAX_POOLS} pools")
        await connection.execute(
            "INSERT INTO pools VALUES ($1, $2, $3)", uuid7(), owner, setting.model_dump()
        )


async def delete(plane: "ControlPlane", owner: UUID, setting: PoolSetting) -> None:
    async with plane.database.transaction() as connection:
        if not await _remove(connection, plane, owner, setting):
            raise NotFound(
                f"no such pool of {setting.template} has been set; "
                "to empty one that comes from the settings, set its size to 0"
            )


async def _remove(connection: Connection, plane: "ControlPlane", owner: UUID, setting: PoolSetting) -> bool:
    await connection.execute("LOCK TABLE pools IN SHARE ROW EXCLUSIVE MODE")
    given = _Asked(None, setting, await _outcome(connection, plane.fleet, plane.settings, owner, setting))
    every = await _asked(connection, plane.fleet, plane.settings)
    same = [asked.id for asked in every if asked.id and _identity(asked) == _identity(given)]
    await connection.execute("DELETE FROM pools WHERE id = ANY ($1)", same)
    return bool(same)


async def _asked(connection: Connection, fleet: Fleet, settings: Settings) -> list[_Asked]:
    default = await callers.id_of(connection, tenancy.DEFAULT)
    own = [
        (None, default, tenancy.DEFAULT, each)
        for each in (PoolSetting(size=settings.pool_size), *settings.pools)
    ]
    rows = await connection.fetch("""
        SELECT pools.id, organization_id, name, setting
        FROM pools JOIN organizations ON organizations.id = organization_id ORDER BY pools.id
        """)
    return [
        _Asked(pool_id, setting, await _outcome(connection, fleet, settings, owner, setting), name)
        for pool_id, owner, name, setting in (
            *own,
            *((row[0], row[1], row[2], PoolSetting(**row[3])) for row in rows),
        )
    ]


def _in_force(every: list[_Asked]) -> list[_Asked]:
    """Of several for the same machines, the last."""
    return list({_identity(asked): asked for asked in every}.values())


def _identity(asked: _Asked) -> object:
    if isinstance(asked.outcome, WantedPool):
        return asked.outcome.key
    return asked.setting.model_copy(update={"size": 0})


async def _outcome(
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
    offer = fleet.choose(setting.runtime, settings.runtime_alias)
    digest, manifest = await templates.resolve(connection, setting.template, owner)
    is_own = not await templates.tagged_among(connection, [digest])
    keys = keyring_of(connection).object_keys(owner) if is_own else None
    return WantedPool(digest, offer, shape_for(manifest, setting.resources), setting.size, keys)


@lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
