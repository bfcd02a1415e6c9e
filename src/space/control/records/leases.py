"""The lease under which the reconciler runs an operation, and the outcome that ends it."""

from dataclasses import dataclass, field

from space.control.records.operations import OperationCause, OperationDetails, OperationRecord
from space.control.records.sandboxes import SandboxRecord
from space.model.lifecycle import OperationKind, State
from space.model.object_keys import ObjectKeys
from space.model.runtimes import RuntimeInfo
from space.model.shape import Shape
from space.rpc.worker.messages import FencingToken


@dataclass
class SandboxLocation:
    """An operation updates this as it goes, so that its next attempt continues from there."""

    node: str | None
    pod: str | None


@dataclass(frozen=True)
class OperationLease:
    """The right to run an operation, for as long as the sandbox stays at this generation."""

    operation: OperationRecord
    sandbox: SandboxRecord
    location: SandboxLocation
    is_retry: bool = False
    """Whether some steps may have run already."""
    keys: ObjectKeys | None = None

    @property
    def kind(self) -> OperationKind:
        return self.operation.kind

    @property
    def cause(self) -> OperationCause | None:
        return self.operation.arguments.cause

    @property
    def from_state(self) -> State:
        return self.operation.from_state or self.sandbox.state

    @property
    def was_stored(self) -> bool:
        """Whether all of the sandbox was in its last snapshot when the operation began."""
        return self.from_state == State.SUSPENDED or self.sandbox.was_stopped_on_request

    @property
    def fencing_token(self) -> FencingToken:
        return FencingToken(self.sandbox.id, self.sandbox.generation, self.operation.id, keys=self.keys)


@dataclass(frozen=True)
class Outcome:
    """What a successful operation reports, and what it changes in the sandbox besides the state."""

    details: OperationDetails = field(default_factory=OperationDetails)
    snapshot_id: str | None = None
    runtime_info: RuntimeInfo | None = None
    shape: Shape | None = None
