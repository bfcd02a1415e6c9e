"""The leader's loop: it fills the pools, handles evictions, and deletes Pods that nothing needs."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice

from space.control.cluster.leader_tasks import LeaderTask
from space.control.controllers import evacuation
from space.control.db import node_assignments, nodes
from space.control.db.database import Database
from space.control.fleet import ConnectedNode, Fleet
from space.control.loops import wait_set
from space.control.records.operations import OperationCause
from space.control.scheduler.interface import PlacementRequest
from space.control.scheduler.kubernetes.client import Kubernetes
from space.control.scheduler.kubernetes.informer import Informer
from space.control.scheduler.kubernetes.pod_requests import PodRequests
from space.control.scheduler.kubernetes.pods import POOL_LABEL, WARM_LABEL, Pod, pool_key
from space.control.scheduler.pools import WantedPool, wanted_pools
from space.model.errors import ServiceUnavailable, SpaceError
from space.model.object_keys import ObjectKeys
from space.rpc.worker import calls
from space.rpc.worker.messages import MachineSpec
from space.settings import Settings
from space.tasks import Tasks

_EVERY_S = 2
# Lets the request that took a Pod finish before its replacement competes with it.
_SETTLE_S = 0.1
_CHECKED_AT_ONCE = 60
_UNSEEN_FOR_S = 30
_RETRY_AFTER_S = 10

logger = logging.getLogger(__name__)


def is_warm(pod: Pod, node: ConnectedNode) -> bool:
    is_healthy = pod.pod_ref and not pod.is_leaving and node.is_schedulable
    return bool(is_healthy and pod.labels.get(WARM_LABEL) == node.record.incarnation)


@dataclass
class PodController:
    _kubernetes: Kubernetes
    _informer: Informer
    _pod_requests: PodRequests
    _database: Database
    _fleet: Fleet
    _settings: Settings
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._leader = LeaderTask(self._database, "pods")
        self._changed = asyncio.Event()
        self._leaving: set[str] = set()
        self._unowned: set[str] = set()
        self._unchecked: list[str] = []
        self._requested: dict[str, tuple[str, float]] = {}
        """By name, the pool and the time of each that the informer has yet to show."""
        self._warming: set[str] = set()
        self._create_at = 0.0
        self._last_error = ""
        self._informer.on_change = self._on_pod_change

    async def run(self, drive: Callable[[str], None]) -> None:
        while True:
            await wait_set(self._changed, _EVERY_S)
            await asyncio.sleep(_SETTLE_S)
            self._changed.clear()
            try:
                if self._informer.is_current and await self._leader.is_leader():
                    await self._handle_evictions(drive)
                    await self._delete_unneeded()
                    await self._adopt()
                    await self._reconcile_pools()
            except SpaceError as error:
                if self._last_error != error.message:
                    logger.warning("cannot reconcile the Pods: %s", error)
                self._last_error = error.message
            except Exception:
                logger.exception("cannot reconcile the Pods")

    def _on_pod_change(self, pod: Pod) -> None:
        self._requested.pop(pod.name, None)
        if pod.is_leaving and pod.name in self._informer.pods:
            self._leaving.add(pod.name)
        else:
            self._leaving.discard(pod.name)
        if not pod.has_owner and pod.name in self._informer.pods:
            self._unowned.add(pod.name)
        else:
            self._unowned.discard(pod.name)
        self._pod_requests.observe(pod)
        self._changed.set()

    async def _adopt(self) -> None:
        """A Pod outlives upgrades, so it may be from a release that gave it no owner."""
        for pod in [self._informer.pods[name] for name in islice(self._unowned, _CHECKED_AT_ONCE)]:
            await self._kubernetes.adopt(pod)

    async def _handle_evictions(self, drive: Callable[[str], None]) -> None:
        if not self._leaving:
            return
        leaving = [self._informer.pods[name] for name in self._leaving]
        evicted = await self._database.run(
            node_assignments.list_ids_in_pods, {pod.name: pod.sandbox_id for pod in leaving}
        )
        for sandbox_id in await evacuation.request(self._database, evicted, OperationCause.EVICTION):
            drive(sandbox_id)

    async def _delete_unneeded(self) -> None:
        """Deletes the Pods that a crash left behind, a few at a time. Operations delete their own."""
        pods = self._informer.pods
        self._unchecked = self._unchecked or list(pods)
        names, self._unchecked = self._unchecked[:_CHECKED_AT_ONCE], self._unchecked[_CHECKED_AT_ONCE:]
        checked = [pods[name] for name in {*names, *self._leaving} if name in pods and not pods[name].pool]
        async with self._database.connection() as connection:
            unused = await node_assignments.unassign_unused_pods(connection)
            unused += await node_assignments.filter_unassigned_pods(
                connection, {pod.name: pod.sandbox_id for pod in checked}
            )
            await nodes.delete_long_lost(connection)
        for name in unused:
            await self._kubernetes.delete(name)

    async def _reconcile_pools(self) -> None:
        wanted = {
            pool_key(*pool.key): pool
            for pool in await wanted_pools(self._database, self._fleet, self._settings)
        }
        now = time.monotonic()
        self._requested = {
            name: entry for name, entry in self._requested.items() if now < entry[1] + _UNSEEN_FOR_S
        }
        # While no node is schedulable, there may be no runtimes, which is no reason to empty the pools.
        for key in self._informer.pooled.keys() - wanted.keys() if self._fleet.runtimes.usable else ():
            await self._retire(list(self._informer.pooled.get(key, {}).values()))
        for key, pool in wanted.items():
            await self._reconcile_pool(key, pool)

    async def _reconcile_pool(self, key: str, pool: WantedPool) -> None:
        members = list(self._informer.pooled.get(key, {}).values())
        spec = MachineSpec(pool.template, pool.runtime_info.environment, pool.shape)
        request = PlacementRequest(spec, pool.runtime_info, is_fresh=True)
        usable = (
            pod
            for pod in members
            if self._is_healthy(pod) and not self._pod_requests.is_outdated(pod, request)
        )
        kept = sorted(usable, key=lambda pod: WARM_LABEL not in pod.labels)[: pool.size]
        if any(pod.has_ended for pod in members):  # The next would probably fail as fast.
            self._create_at = time.monotonic() + _RETRY_AFTER_S
        await self._retire([pod for pod in members if pod not in kept])
        for pod in kept:
            node = self._fleet.nodes.get(pod.node or "")
            is_cold = pod.pod_ref and node and node.is_schedulable and not is_warm(pod, node)
            if node and is_cold and pod.name not in self._warming:
                self._warming.add(pod.name)
                self._tasks.start(self._warm(pod, node, request, pool.keys), f"warming {pod.name}")
        if time.monotonic() < self._create_at:
            return
        for _ in range(pool.size - len(kept) - sum(entry[0] == key for entry in self._requested.values())):
            created = await self._pod_requests.create({POOL_LABEL: key}, request, ())
            if created.name not in self._informer.pods:
                self._requested[created.name] = (key, time.monotonic())

    def _is_healthy(self, pod: Pod) -> bool:
        """A node whose worker is only restarting keeps its Pods."""
        record = node.record if (node := self._fleet.nodes.get(pod.node or "")) else None
        is_unschedulable = record and (
            record.is_lost or record.is_cordoned or record.is_evacuating or record.problem
        )
        return not (pod.is_leaving or pod.has_ended or is_unschedulable)

    async def _retire(self, pods: list[Pod]) -> None:
        for pod in pods:
            # Out of its pool first, in case a create is claiming it.
            if await self._kubernetes.relabel(pod, {POOL_LABEL: None, WARM_LABEL: None}):
                await self._kubernetes.delete(pod.name)

    async def _warm(
        self, pod: Pod, node: ConnectedNode, request: PlacementRequest, keys: ObjectKeys | None
    ) -> None:
        assert pod.pod_ref
        incarnation = node.record.incarnation
        runtime_info = node.find_runtime(request.runtime_info) or request.runtime_info
        try:
            await node.worker.call(
                calls.WarmPod(pod.pod_ref, replace(request.spec, environment=runtime_info.environment), keys)
            )
            if (latest := self._informer.pods.get(pod.name)) and latest.pool:
                await self._kubernetes.relabel(latest, {WARM_LABEL: incarnation})
        except ServiceUnavailable:
            await asyncio.sleep(_SETTLE_S)
        except SpaceError as error:
            logger.warning("cannot warm Pod %s on node %s: %s", pod.name, node.name, error)
            await asyncio.sleep(_RETRY_AFTER_S)
        finally:
            self._warming.remove(pod.name)
