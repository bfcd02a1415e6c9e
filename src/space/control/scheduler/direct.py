"""The scheduler that picks a node itself, for one host or a small cluster."""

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
from space.rpc.worker import calls
from space.rpc.worker.messages import MachineSpec, PoolState
from space.settings import Settings

_UPDATE_EVERY_S = 0.5
_RESOLVE_EVERY = 10

logger = logging.getLogger(__name__)


class DirectScheduler:
    def __init__(self, database: Database, fleet: Fleet, settings: Settings) -> None:
        self._database = database
        self._fleet = fleet
        self._settings = settings
        self._wanted: list[WantedPool] = []
        self._sent: dict[str, tuple[str | None, list[PoolState], object]] = {}

    async def start(self) -> None:
        """Sets the pools on a single host, where a pool that cannot be had should stop the server from
        starting.
        """
        self._wanted = await wanted_pools(self._database, self._fleet, self._settings, is_strict=True)
        await self._update_nodes()

    async def run(self, drive: Callable[[str], None]) -> None:
        while True:
            try:
                with suppress(ServiceUnavailable):  # A tag may have moved.
                    self._wanted = await wanted_pools(self._database, self._fleet, self._settings)
                for _ in range(_RESOLVE_EVERY if self._wanted else 1):
                    await self._update_nodes()
                    await asyncio.sleep(_UPDATE_EVERY_S)
            except Exception:
                logger.exception("cannot update the pools")
                await asyncio.sleep(5)

    async def schedule(
        self, sandbox_id: str, request: PlacementRequest, pod: str | None, excluded_nodes: Collection[str]
    ) -> Placement:
        if required_node := request.required_node or self._fleet.single_node:
            return Placement(await self._fleet.get(required_node))
        candidates = [
            node
            for node in self._fleet.nodes.values()
            if node.is_schedulable
            and node.name not in excluded_nodes
            and node.find_runtime(request.runtime_info)
        ]
        if not candidates:
            raise CapacityUnavailable(
                f"no node that takes sandboxes has the runtime {request.runtime_info.runtime}"
            )
        candidates = [node for node in candidates if node.name in request.preferred_nodes] or candidates
        # By chance, since the figures are seconds old and several apis go by them at once.
        free_mib = [max(node.record.free_mib, 1) for node in candidates]
        return Placement(random.choices(candidates, free_mib)[0])

    async def depths(self, pools: list[WantedPool]) -> list[Depth]:
        async def pools_on(node: ConnectedNode) -> list[tuple[object, PoolState]]:
            with suppress(SpaceError):
                described = await node.worker.call(calls.Describe())
                runtimes = {info.environment: info.runtime for info in described.runtimes.usable}
                return [
                    ((state.spec.template, runtimes.get(state.spec.environment), state.spec.shape), state)
                    for state in described.pools
                ]
            return []

        every = list(chain(*await asyncio.gather(*map(pools_on, self._fleet.reachable_nodes()))))
        return [
            Depth(
                sum(part.ready for part in parts),
                next((part.problem for part in parts if part.problem), None),
            )
            for parts in ([state for key, state in every if key == pool.key] for pool in pools)
        ]

    async def release(self, pod: str) -> None:
        return

    async def _update_nodes(self) -> None:
        owned = [node for node in self._fleet.reachable_nodes() if node.name in self._fleet.owned_nodes]
        self._sent = {node.name: self._sent[node.name] for node in owned if node.name in self._sent}
        await asyncio.gather(*map(self._update_node, owned))

    async def _update_node(self, node: ConnectedNode) -> None:
        pools = [
            PoolState(MachineSpec(pool.template, runtime_info.environment, pool.shape), pool.size)
            for pool in self._wanted
            if node.record.is_schedulable and (runtime_info := node.find_runtime(pool.runtime_info))
        ]
        keys = {pool.template: pool.keys for pool in self._wanted if pools and pool.keys}
        if self._sent.get(node.name) != (update := (node.record.incarnation, pools, keys)):
            with suppress(SpaceError):
                await node.worker.call(calls.SetPools(pools, keys))
                self._sent[node.name] = update
