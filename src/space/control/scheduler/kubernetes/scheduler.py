"""Finds each machine a Pod: one of a warm pool, or else a new one."""

import asyncio
import random
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

from space.control.db.database import Database
from space.control.fleet import Fleet
from space.control.scheduler.interface import Placement, PlacementRequest
from space.control.scheduler.kubernetes.client import Kubernetes
from space.control.scheduler.kubernetes.controller import PodController, is_warm
from space.control.scheduler.kubernetes.informer import Informer
from space.control.scheduler.kubernetes.pod_requests import PodRequests
from space.control.scheduler.kubernetes.pods import POOL_LABEL, SANDBOX_LABEL, WARM_LABEL, Pod, pool_key
from space.control.scheduler.pools import Depth, WantedPool
from space.model.errors import CapacityUnavailable, HostError, SpaceError
from space.model.text import printable
from space.settings import Settings
from space.tasks import Tasks, first_of

_MAX_CLAIMS_TRIED = 8
_CHECK_NODES_EVERY_S = 0.5


class KubernetesScheduler:
    def __init__(
        self, kubernetes: Kubernetes, database: Database, fleet: Fleet, settings: Settings, tasks: Tasks
    ) -> None:
        if not settings.kubernetes_image or not settings.kubernetes_worker_account:
            raise HostError("kubernetes_namespace needs kubernetes_image and kubernetes_worker_account")
        self._kubernetes = kubernetes
        self._fleet = fleet
        self._within_s = settings.kubernetes_schedule_s
        self._informer = Informer(kubernetes)
        self._pod_requests = PodRequests(kubernetes, fleet, settings)
        self._controller = PodController(
            kubernetes, self._informer, self._pod_requests, database, fleet, settings, tasks
        )
        self._tried: set[tuple[str, str]] = set()

    async def run(self, drive: Callable[[str], None]) -> None:
        await first_of(self._informer.run(), self._controller.run(drive))

    async def schedule(
        self, sandbox_id: str, request: PlacementRequest, pod: str | None, excluded_nodes: Collection[str]
    ) -> Placement:
        # Not from the informer: if that lags, a Pod with a machine in it would be given up.
        if pod and (own := await self._kubernetes.find(pod)) and own.pod_ref:
            return Placement(await self._fleet.get(own.node), own.name, own.pod_ref)
        if (
            request.is_fresh
            and not request.required_node
            and (placement := await self._claim(sandbox_id, request, excluded_nodes))
        ):
            return placement
        deadline = asyncio.get_running_loop().time() + self._within_s
        while True:
            created = await self._pod_requests.create({SANDBOX_LABEL: sandbox_id}, request, excluded_nodes)
            try:
                is_outdated = partial(
                    self._pod_requests.is_outdated, request=request, excluded_nodes=excluded_nodes
                )
                if placement := await self._wait_running(created, deadline, is_outdated):
                    return placement
            except SpaceError:
                await self.release(created.name)
                raise
            await self.release(created.name)

    async def depths(self, pools: list[WantedPool]) -> list[Depth]:
        def depth(pool: WantedPool) -> Depth:
            pods, nodes = self._informer.pooled.get(pool_key(*pool.key), {}).values(), self._fleet.nodes
            ready = sum(pod.node in nodes and is_warm(pod, nodes[pod.node]) for pod in pods)
            return Depth(ready, next((pod.problem for pod in pods if pod.problem), None))

        return list(map(depth, pools))

    async def release(self, pod: str) -> None:
        with suppress(SpaceError):
            await self._kubernetes.delete(pod)

    async def _claim(
        self, sandbox_id: str, request: PlacementRequest, excluded_nodes: Collection[str]
    ) -> Placement | None:
        pool = self._informer.pooled.get(
            pool_key(request.spec.template, request.runtime_info.runtime, request.spec.shape), {}
        )
        for _ in range(_MAX_CLAIMS_TRIED):
            # Until the informer catches up, one that we have claimed still looks free.
            self._tried = {(name, version) for name, version in self._tried if self._is_at(name, version)}
            free = [
                (pod, node)
                for pod in pool.values()
                if (node := self._fleet.nodes.get(pod.node or "")) and node.name not in excluded_nodes
                if is_warm(pod, node)
                and node.find_runtime(request.runtime_info)
                and (pod.name, pod.version) not in self._tried
            ]
            if not free:
                break
            pod, node = random.choice(free)
            self._tried.add((pod.name, pod.version))
            if await self._kubernetes.relabel(
                pod, {SANDBOX_LABEL: sandbox_id, POOL_LABEL: None, WARM_LABEL: None}
            ):
                return Placement(node, pod.name, pod.pod_ref)
        return None

    def _is_at(self, name: str, version: str) -> bool:
        return name in self._informer.pods and self._informer.pods[name].version == version

    async def _wait_running(
        self, pod: Pod, deadline: float, is_outdated: Callable[[Pod], bool]
    ) -> Placement | None:
        """The autoscaler may have a node to make, and that node a worker to start."""
        was_seen = False
        while asyncio.get_running_loop().time() < deadline:
            latest = self._informer.pods.get(pod.name)
            pod, is_gone, was_seen = latest or pod, was_seen and not latest, was_seen or bool(latest)
            if is_gone or pod.has_ended or pod.is_leaving:
                raise CapacityUnavailable(f"the sandbox's Pod ended: {printable(pod.problem or 'deleted')}")
            if is_outdated(pod):
                return None
            node = self._fleet.nodes.get(pod.node or "")
            if pod.pod_ref and node and node.is_reachable and not node.record.is_fenced:
                return Placement(node, pod.name, pod.pod_ref)
            await first_of(self._informer.wait_change(pod.name), asyncio.sleep(_CHECK_NODES_EVERY_S))
        why = (
            f"node {pod.node} has no worker"
            if pod.pod_ref
            else printable(pod.problem or "it is still pending")
        )
        raise CapacityUnavailable(f"the sandbox's Pod did not run within {self._within_s} s: {why}")
