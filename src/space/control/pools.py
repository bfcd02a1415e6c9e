"""The warm pools that the settings ask for, with their tags as they stand."""

import logging
from dataclasses import dataclass
from functools import lru_cache

from space.control import templates, tenants
from space.control.database import Database
from space.control.fleet import Fleet
from space.model.errors import HostError, ServiceUnavailable, SpaceError
from space.model.runtimes import Offer
from space.model.shape import Shape, shape_for
from space.settings import PoolSetting, Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class WantedPool:
    template: str
    offer: Offer
    shape: Shape
    size: int


async def wanted_pools(
    database: Database, fleet: Fleet, settings: Settings, *, is_strict: bool = False
) -> list[WantedPool]:
    """Unless it is strict, it leaves out those whose template or runtime is not there yet."""
    sizes: dict[tuple[str, Offer, Shape], int] = {}
    async with database.connection() as connection:
        owner = await tenants.id_of(connection, "default")
        for pool in (PoolSetting(size=settings.pool_size), *settings.pools):
            try:
                offer = fleet.choose(pool.runtime, settings.runtime_alias)
                digest, manifest = await templates.resolve(connection, pool.template, owner)
                sizes[digest, offer, shape_for(manifest, pool.resources)] = pool.size
            except ServiceUnavailable:
                raise
            except SpaceError as error:
                if is_strict:
                    raise HostError(f"setting pools: {error.message}") from None
                _warn_once(f"there is no pool of {pool.template} yet: {error.message}")
    return [WantedPool(*key, size) for key, size in sizes.items()]


@lru_cache(maxsize=64)
def _warn_once(message: str) -> None:
    logger.warning("%s", message)
