"""What decides where a machine goes, and keeps the warm pools."""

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
    berth: PodRef | None = None


class Scheduler(Protocol):
    async def run(self, drive: Callable[[str], None]) -> None:
        """Until it is cancelled. `drive` takes up a sandbox's operations."""

    async def schedule(
        self, sandbox_id: str, request: PlacementRequest, pod: str | None, excluded_nodes: Collection[str]
    ) -> Placement:
        """In the Pod that it has, if that is still of use. Raises CapacityUnavailable if there is no room."""

    async def depths(self, pools: list[WantedPool]) -> list[Depth]: ...

    async def release(self, pod: str) -> None:
        """No machine runs in it. If this fails, the substrate sees to it later."""
