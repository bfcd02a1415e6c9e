"""The interface of a scheduler, which picks the node for a machine and keeps the warm pools full."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from space.control.fleet import ConnectedNode
from space.control.scheduler.pools import Depth, WantedPool
from space.model.runtimes import RuntimeInfo
from space.rpc.worker.messages import MachineSpec, PodRef


@dataclass(frozen=True)
class PlacementRequest:
    spec: MachineSpec
    runtime_info: RuntimeInfo
    is_fresh: bool
    """It has no memory to restore, so any environment of its runtime will do, and a pool's machine too."""
    required_node: str | None = None
    preferred_nodes: Sequence[str] = ()


@dataclass(frozen=True)
class Placement:
    node: ConnectedNode
    pod: str | None = None
    pod_ref: PodRef | None = None


class Scheduler(Protocol):
    async def run(self, drive: Callable[[str], None]) -> None:
        """Runs until it is cancelled. `drive` starts a sandbox's queued operations."""

    async def schedule(
        self, sandbox_id: str, request: PlacementRequest, pod: str | None, excluded_nodes: Collection[str]
    ) -> Placement:
        """Picks a node, reusing `pod` if that still runs. Raises CapacityUnavailable if there is no room."""

    async def depths(self, pools: list[WantedPool]) -> list[Depth]: ...

    async def release(self, pod: str) -> None:
        """Deletes a Pod that has no machine. If this fails, the scheduler retries later."""
