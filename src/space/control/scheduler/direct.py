"""The substrate that picks a node itself, for one host or a handful."""

import asyncio
import logging
import random
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import chain

from space.control.db.database import Database
from space.control.fleet import ConnectedNode, Fleet
from space.control.scheduler.interface import Placement, PlacementRequest
from space.control.scheduler.pools import Depth, WantedPool, wanted_pools
from space.model.errors import CapacityUnavailable, ServiceUnavailable, SpaceError
from space.rpc.worker.messages import MachineSpec, PoolState
from space.settings import Settings

_LOOK_EVERY_S = 0.5
_RESOLVE_EVERY = 10

logger = logging.getLogger(__name__)


class DirectScheduler:
    def __init__(self, database: Database, fleet: Fleet, settings: Settings) -> None:
        self._database = database
        self._fleet = fleet
        self._settings = settings
        self._wanted: list[WantedPool] = []
        self._told: dict[str, tuple[str | None, list[PoolState], object]] = {}

    async def begin(self) -> None:
        """For one host, where a pool that cannot be had should stop the server from starting."""
        self._wanted = await wanted_pools(self._database, self._fleet, self._settings, is_strict=True)
        await self._tell_nodes()

    async def run(self, drive: Callable[[str], None]) -> None:
        while True:
            try:
                with suppress(ServiceUnavailable):  # A tag may have moved.
                    self._wanted = await wanted_pools(self._database, self._fleet, self._settings)
                for _ in range(_RESOLVE_EVERY if self._wanted else 1):
                    await self._tell_nodes()
                    await asyncio.sleep(_LOOK_EVERY_S)
            except Exception:
                logger.exception("cannot keep the pools")
                await asyncio.sleep(5)

    async def seat(
        self, sandbox_id: str, need: PlacementRequest, pod: str | None, not_on: Collection[str]
    ) -> Placement:
        if only_on := need.only_on or self._fleet.sole_node:
            return Placement(await self._fleet.get(only_on))
        fit = [
            node
            for node in self._fleet.nodes.values()
            if node.is_open and node.name not in not_on and node.offer_like(need.offer)
        ]
        if not fit:
            raise CapacityUnavailable(f"no node that takes sandboxes has the runtime {need.offer.runtime}")
        fit = [node for node in fit if node.name in need.better_on] or fit
        # By chance, since the figures are seconds old and several apis go by them at once.
        free_mib = [max(node.record.capacity_mib - node.record.committed_mib, 1) for node in fit]
        return Placement(random.choices(fit, free_mib)[0])

    async def depths(self, pools: list[WantedPool]) -> list[Depth]:
        async def kept_by(node: ConnectedNode) -> list[tuple[object, PoolState]]:
            with suppress(SpaceError):
                described = await node.worker.describe()
                runtimes = {offer.environment: offer.runtime for offer in described.menu.offers}
                return [
                    ((kept.spec.template, runtimes.get(kept.spec.environment), kept.spec.shape), kept)
                    for kept in described.pools
                ]
            return []

        every = list(chain(*await asyncio.gather(*map(kept_by, self._fleet.within_reach()))))
        return [
            Depth(
                sum(part.ready for part in parts),
                next((part.problem for part in parts if part.problem), None),
            )
            for parts in ([kept for key, kept in every if key == pool.key] for pool in pools)
        ]

    async def release(self, pod: str) -> None:
        return

    async def _tell_nodes(self) -> None:
        ours = [node for node in self._fleet.within_reach() if node.name in self._fleet.ours]
        self._told = {node.name: self._told[node.name] for node in ours if node.name in self._told}
        await asyncio.gather(*map(self._tell, ours))

    async def _tell(self, node: ConnectedNode) -> None:
        pools = [
            PoolState(MachineSpec(pool.template, offer.environment, pool.shape), pool.size)
            for pool in self._wanted
            if node.record.is_open and (offer := node.offer_like(pool.offer))
        ]
        keys = {pool.template: pool.keys for pool in self._wanted if pools and pool.keys}
        if self._told.get(node.name) != (told := (node.record.incarnation, pools, keys)):
            with suppress(SpaceError):
                await node.worker.set_pools(pools, keys)
                self._told[node.name] = told
