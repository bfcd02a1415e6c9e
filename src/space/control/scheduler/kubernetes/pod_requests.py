"""Asks Kubernetes for a Pod of the right size, on a node that can use it."""

import time
from collections.abc import Collection

from space.control.fleet import Fleet
from space.control.scheduler.interface import PlacementRequest
from space.control.scheduler.kubernetes import pods
from space.control.scheduler.kubernetes.client import Kubernetes
from space.model.errors import CapacityUnavailable
from space.model.runtimes import Isolation, RuntimeInfo, max_overrun_mib
from space.model.shape import Shape
from space.rpc.worker import calls
from space.settings import Settings

_MAX_SIZES = 4096
_STILL_USED_FOR_S = 60


class PodRequests:
    def __init__(self, kubernetes: Kubernetes, fleet: Fleet, settings: Settings) -> None:
        self._kubernetes = kubernetes
        self._fleet = fleet
        self._settings = settings
        self._memory_mib: dict[tuple[str, Shape], int] = {}
        self._used_until: dict[str, float] = {}
        """By lost node, until when it is taken to be in the cluster still."""

    async def create(
        self, labels: dict[str, str], request: PlacementRequest, excluded_nodes: Collection[str]
    ) -> pods.Pod:
        memory_mib = await self._memory_for(request)
        overruns = request.runtime_info.isolation == Isolation.USERSPACE_KERNEL
        manifest = pods.manifest(
            self._settings,
            labels,
            request.spec.shape.vcpu,
            memory_mib,
            overrun_mib=max_overrun_mib(memory_mib) if overruns else 0,
            required_node=request.required_node,
            excluded_nodes={
                *excluded_nodes,
                *(name for name in self._fleet.nodes if self._must_exclude(name, request.runtime_info)),
            },
            preferred_nodes=[name for name in request.preferred_nodes if not self._is_lost(name)],
        )
        return await self._kubernetes.create(manifest)

    def observe(self, pod: pods.Pod) -> None:
        """Takes each Pod change. A Pod that has just gone to a lost node shows that Kubernetes still uses
        that.
        """
        if pod.node and self._is_lost(pod.node) and not pod.is_leaving:
            now = time.monotonic()
            self._used_until = {name: until for name, until in self._used_until.items() if until > now}
            self._used_until[pod.node] = now + _STILL_USED_FOR_S

    def is_outdated(
        self, pod: pods.Pod, request: PlacementRequest, excluded_nodes: Collection[str] = ()
    ) -> bool:
        """Whether the Pod went to a lost node, or is pending with a needless exclusion. Neither can be
        changed.
        """
        if pod.node:
            return self._is_lost(pod.node) and not request.required_node
        return not all(
            self._must_exclude(name, request.runtime_info) for name in pod.excluded.difference(excluded_nodes)
        )

    def _must_exclude(self, name: str, runtime_info: RuntimeInfo) -> bool:
        """Karpenter adds no node for a Pod that excludes one by name, and most lost nodes it has removed."""
        if not (node := self._fleet.nodes.get(name)):
            return False
        if node.record.is_lost:
            return time.monotonic() < self._used_until.get(name, 0)
        return not (node.is_schedulable and node.find_runtime(runtime_info))

    def _is_lost(self, name: str) -> bool:
        return name in self._fleet.nodes and self._fleet.nodes[name].record.is_lost

    async def _memory_for(self, request: PlacementRequest) -> int:
        """Asks a worker for the machine's total memory, which only the runtime's adapter knows."""
        shape = request.spec.shape
        if (key := (request.runtime_info.environment, shape)) in self._memory_mib:
            return self._memory_mib[key]
        for node in self._fleet.reachable_nodes():
            if info := node.find_runtime(request.runtime_info):
                if len(self._memory_mib) > _MAX_SIZES:
                    self._memory_mib.clear()
                self._memory_mib[key] = await node.worker.call(calls.GetMemoryMib(info.environment, shape))
                return self._memory_mib[key]
        raise CapacityUnavailable(f"no node within reach has the runtime {request.runtime_info.runtime}")
