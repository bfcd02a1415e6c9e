"""Asks Kubernetes for a Pod of the right size, on a node that can use it."""

from collections.abc import Collection

from space.control.fleet import Fleet
from space.control.substrates.interface import Need
from space.control.substrates.kubernetes import pods
from space.control.substrates.kubernetes.client import Kubernetes
from space.model.errors import CapacityUnavailable
from space.model.runtimes import Offer
from space.model.shape import Shape
from space.settings import Settings

_MAX_SIZES = 4096


class Orders:
    def __init__(self, kubernetes: Kubernetes, fleet: Fleet, settings: Settings) -> None:
        self._kubernetes = kubernetes
        self._fleet = fleet
        self._settings = settings
        self._memory_mib: dict[tuple[str, Shape], int] = {}

    async def place(self, labels: dict[str, str], need: Need, not_on: Collection[str]) -> pods.Pod:
        unfit = (
            node.name
            for node in self._fleet.nodes.values()
            if not (node.is_open and node.offer_like(need.offer))
        )
        manifest = pods.manifest(
            self._settings,
            labels,
            need.spec.shape.vcpu,
            await self._memory_for(need),
            only_on=need.only_on,
            not_on={*not_on, *unfit},
            better_on=need.better_on,
        )
        return await self._kubernetes.create(manifest)

    def is_outdated(self, pod: pods.Pod, offer: Offer, not_on: Collection[str] = ()) -> bool:
        """It is still waiting for a node, and shuns one that has since become fit. That cannot be changed."""
        shunned = filter(None, map(self._fleet.nodes.get, pod.excluded.difference(not_on)))
        return not pod.node and any(node.is_open and node.offer_like(offer) for node in shunned)

    async def _memory_for(self, need: Need) -> int:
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
