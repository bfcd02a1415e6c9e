"""Operations that wait for room."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from space.model.lifecycle import OperationKind
from space.model.runtimes import Isolation


@dataclass(frozen=True)
class Needs:
    """What decides the nodes that could run a machine."""

    runtime: str
    isolation: Isolation
    memory_mib: int
    node: str | None
    """The only node that will do, if there is one."""


@dataclass(frozen=True)
class NewWaiter:
    """What the API server that runs an operation tells the others."""

    operation_id: str
    generation: int
    """The lease's, so that an API server which has lost that changes nothing."""
    is_wake: bool
    needs: Needs
    reason: str
    is_blocked: bool = False
    """It has been refused with nobody ahead of it."""
    is_starting: bool = False
    """It has not been refused for a while, so it seems to have its room."""


@dataclass(frozen=True)
class WaiterRecord:
    operation_id: str
    generation: int
    organization_id: UUID
    position: int
    is_wake: bool
    runtime: str
    isolation: Isolation
    memory_mib: int
    node: str | None
    served_at: float
    blocked_s: float | None
    earlier_blocked_s: float

    @property
    def needs(self) -> Needs:
        return Needs(self.runtime, self.isolation, self.memory_mib, self.node)


@dataclass(frozen=True)
class WaiterGroup:
    """One organization's waiters of one kind."""

    organization: str
    kind: OperationKind
    count: int
    memory_mib: int
    sandbox_id: str
    """The oldest."""
    reason: str
    """That of the first to be refused. The others only say that they are behind it."""
    since: datetime
