"""Asks Kubernetes for a Pod of the right size, on a node that can use it."""

import time
from collections.abc import Collection

from space.control.fleet import Fleet
from space.control.scheduler.interface import PlacementRequest
from space.control.scheduler.kubernetes import pods
from space.control.scheduler.kubernetes.client import Kubernetes
from space.model.errors import CapacityUnavailable
from space.model.runtimes import Isolation, RuntimeInfo, most_overrun_mib
from space.model.shape import Shape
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

    async def place(
        self, labels: dict[str, str], need: PlacementRequest, not_on: Collection[str]
    ) -> pods.Pod:
        memory_mib = await self._memory_for(need)
        overruns = need.offer.isolation == Isolation.USERSPACE_KERNEL
        manifest = pods.manifest(
            self._settings,
            labels,
            need.spec.shape.vcpu,
            memory_mib,
            overrun_mib=most_overrun_mib(memory_mib) if overruns else 0,
            only_on=need.only_on,
            not_on={*not_on, *(name for name in self._fleet.nodes if self._must_exclude(name, need.offer))},
            better_on=[name for name in need.better_on if not self._is_lost(name)],
        )
        return await self._kubernetes.create(manifest)

    def note(self, pod: pods.Pod) -> None:
        """Of each change: a Pod that has just gone to a lost node shows that Kubernetes still uses it."""
        if pod.node and self._is_lost(pod.node) and not pod.is_leaving:
            now = time.monotonic()
            self._used_until = {name: until for name, until in self._used_until.items() if until > now}
            self._used_until[pod.node] = now + _STILL_USED_FOR_S

    def is_outdated(self, pod: pods.Pod, need: PlacementRequest, not_on: Collection[str] = ()) -> bool:
        """It went to a lost node, or waits with an exclusion that is no longer needed. Neither can change."""
        if pod.node:
            return self._is_lost(pod.node) and not need.only_on
        return not all(self._must_exclude(name, need.offer) for name in pod.excluded.difference(not_on))

    def _must_exclude(self, name: str, offer: RuntimeInfo) -> bool:
        """Karpenter adds no node for a Pod that excludes one by name, and most lost nodes it has removed."""
        if not (node := self._fleet.nodes.get(name)):
            return False
        if node.record.is_lost:
            return time.monotonic() < self._used_until.get(name, 0)
        return not (node.is_open and node.offer_like(offer))

    def _is_lost(self, name: str) -> bool:
        return name in self._fleet.nodes and self._fleet.nodes[name].record.is_lost

    async def _memory_for(self, need: PlacementRequest) -> int:
        """Only a runtime's adapter knows, and only workers have those."""
        key = (need.offer.environment, need.spec.shape)
        if key not in self._memory_mib:
            offering = ((node, node.offer_like(need.offer)) for node in self._fleet.within_reach())
            node, offer = next(((node, offer) for node, offer in offering if offer), (None, None))
            if not node or not offer:
                raise CapacityUnavailable(f"no node within reach has the runtime {need.offer.runtime}")
            if len(self._memory_mib) > _MAX_SIZES:
                self._memory_mib.clear()
            self._memory_mib[key] = await node.worker.memory_mib(offer.environment, need.spec.shape)
        return self._memory_mib[key]
