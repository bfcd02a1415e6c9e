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
    offer: RuntimeInfo
    is_fresh: bool
    """It has no memory to restore, so any environment of its runtime will do, and a pool's machine too."""
    only_on: str | None = None
    better_on: Sequence[str] = ()


@dataclass(frozen=True)
class Placement:
    node: ConnectedNode
    pod: str | None = None
    berth: PodRef | None = None


class Scheduler(Protocol):
    async def run(self, drive: Callable[[str], None]) -> None:
        """Until it is cancelled. `drive` takes up a sandbox's operations."""

    async def seat(
        self, sandbox_id: str, need: PlacementRequest, pod: str | None, not_on: Collection[str]
    ) -> Placement:
        """In the Pod that it has, if that is still of use. Raises CapacityUnavailable if there is no room."""

    async def depths(self, pools: list[WantedPool]) -> list[Depth]: ...

    async def release(self, pod: str) -> None:
        """No machine runs in it. If this fails, the substrate sees to it later."""
