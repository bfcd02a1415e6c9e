"""Gauges of the whole installation. They are read at each scrape, so they cost an idle server nothing."""

import asyncio
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from space.control.db import operations, sandboxes, waiters
from space.control.db.database import Database
from space.control.fleet import Fleet
from space.control.scheduler import pools
from space.control.scheduler.interface import Scheduler
from space.model.errors import SpaceError
from space.model.lifecycle import OperationKind, OperationState, State
from space.model.limits import MIB
from space.rpc.worker import calls
from space.settings import Settings
from space.telemetry.metrics import REGISTRY

Labels = TypeVar("Labels", bound=tuple[str, ...])

_WITHIN_S = 5
_MAY_WAIT = (OperationKind.CREATE, OperationKind.WAKE, OperationKind.START, OperationKind.ROLLBACK)


@dataclass
class Gauges:
    _database: Database
    _fleet: Fleet
    _scheduler: Scheduler | None
    _settings: Settings

    async def read(self) -> list[Metric]:
        """Returns the gauges and this process's metrics. A gauge that cannot be read is left out."""
        readers = (self._sandboxes, self._operations, self._pools, self._nodes, self._disks)
        gauges = await asyncio.gather(*(_or_nothing(reader()) for reader in readers if self._scheduler))
        return [*REGISTRY.collect(), *(gauge for group in gauges for gauge in group)]

    async def _sandboxes(self) -> list[Metric]:
        found = await self._database.run(sandboxes.count_by_state)
        counts = {(state.value,): found.get(state, 0) for state in State if state != State.DELETED}
        return [_gauge("space_sandboxes", "Sandboxes in each state.", ["state"], counts)]

    async def _operations(self) -> list[Metric]:
        found = await self._database.run(operations.summarize_unfinished)
        waiting = await self._database.run(waiters.count_by_kind)
        depths = {(kind.verb,): waiting.get(kind, 0) for kind in _MAY_WAIT}
        by_state = {state.value: found.get(state, (0, 0.0)) for state in OperationState if not state.is_final}
        counts = {(state,): count for state, (count, _) in by_state.items()}
        ages = {(state,): age_s for state, (_, age_s) in by_state.items()}
        return [
            _gauge("space_unfinished_operations", "Operations that wait or run.", ["state"], counts),
            _gauge("space_oldest_operation_age_seconds", "Since the oldest was accepted.", ["state"], ages),
            _gauge("space_queue_depth", "Sandboxes that wait for room.", ["kind"], depths),
        ]

    async def _pools(self) -> list[Metric]:
        assert self._scheduler
        wanted = await pools.wanted_pools(self._database, self._fleet, self._settings)
        sizes, ready = {}, {}
        for pool, depth in zip(wanted, await self._scheduler.depths(wanted), strict=True):
            # By its digest, since a template's name is a tenant's text.
            digest, shape = pool.template.rpartition(":")[2][:12], pool.shape
            key = (
                digest,
                pool.runtime_info.runtime,
                str(shape.vcpu),
                str(shape.memory_mib),
                str(shape.disk_mib),
            )
            sizes[key], ready[key] = pool.size, depth.ready
        labels = ["template", "runtime", "vcpu", "memory_mib", "disk_mib"]
        return [
            _gauge("space_pool_size", "Machines that a pool should hold.", labels, sizes),
            _gauge("space_pool_ready", "Machines that a pool holds, on all nodes.", labels, ready),
        ]

    async def _nodes(self) -> list[Metric]:
        records = [record for record in await self._fleet.records() if record.heard_at]
        reachable = {node.name for node in self._fleet.reachable_nodes()}
        is_schedulable = {(each.name,): each.is_schedulable and each.name in reachable for each in records}
        capacity = {(each.name,): each.capacity_mib * MIB for each in records if not each.is_lost}
        committed = {(each.name,): each.committed_mib * MIB for each in records if not each.is_lost}
        used = {(each.name,): (each.used_mib or 0) * MIB for each in records if not each.is_lost}
        return [
            _gauge("space_node_open", "1 if a node takes more sandboxes.", ["node"], is_schedulable),
            _gauge("space_node_memory_capacity_bytes", "Memory that machines may have.", ["node"], capacity),
            _gauge("space_node_memory_committed_bytes", "Memory promised to machines.", ["node"], committed),
            _gauge("space_node_memory_used_bytes", "Memory that machines hold.", ["node"], used),
        ]

    async def _disks(self) -> list[Metric]:
        disks = (await self._fleet.ask_all(calls.GetDiskUsage(), _WITHIN_S - 1)).items()
        free = {(node,): disk.free_bytes for node, disk in disks}
        cached = {(node,): disk.cached_bytes for node, disk in disks}
        budget = {(node,): disk.budget_bytes for node, disk in disks}
        used = {(node, kind): each.size_bytes for node, disk in disks for kind, each in disk.kinds.items()}
        return [
            _gauge("space_node_disk_free_bytes", "Free disk, including the reserve.", ["node"], free),
            _gauge(
                "space_node_disk_used_bytes", "Disk that each kind of file takes.", ["node", "kind"], used
            ),
            _gauge("space_node_disk_cache_bytes", "What counts against the budget.", ["node"], cached),
            _gauge("space_node_disk_cache_budget_bytes", "The disk cache's budget.", ["node"], budget),
        ]


async def _or_nothing(reading: Awaitable[list[Metric]]) -> list[Metric]:
    with suppress(SpaceError, TimeoutError):
        async with asyncio.timeout(_WITHIN_S):
            return await reading
    return []


def _gauge(name: str, meaning: str, labels: list[str], values: Mapping[Labels, float]) -> Metric:
    gauge = GaugeMetricFamily(name, meaning, labels=labels)
    for key, value in values.items():
        gauge.add_metric(key, float(value))
    return gauge
