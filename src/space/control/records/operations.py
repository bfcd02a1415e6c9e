"""Operations: the lifecycle requests that are queued on a sandbox."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any, Self
from uuid import UUID

from space.control.records.errors import ErrorRecord
from space.control.records.sandboxes import SandboxRecord
from space.model.ids import IdKind
from space.model.lifecycle import TRANSITIONS, OperationKind, OperationState, State
from space.model.runtimes import Isolation, RuntimeInfo
from space.model.shape import ResourceRequest
from space.rpc.worker.messages import DiskSource, StartPath

SNAPSHOTTING_KINDS = (OperationKind.SUSPEND, OperationKind.STOP, OperationKind.CHECKPOINT, OperationKind.FORK)


class OperationCause(StrEnum):
    """Why Space started an operation that no client asked for."""

    IDLE = "idle"
    TIMEOUT = "timeout"
    MAX_LIFETIME = "max_lifetime"
    DRAIN = "drain"
    EVICTION = "eviction"
    SHUTDOWN = "shutdown"
    MEMORY_PRESSURE = "memory_pressure"
    # The activity that woke the sandbox, as in `ActivitySource`.
    ACCESS = "access"
    COMMAND = "command"


@dataclass(frozen=True)
class OperationArguments:
    """Only the fields that are set are stored. Triggers and queries read some of them by their keys."""

    cause: OperationCause | None = None
    queue_timeout_s: float | None = None
    """How long it may wait for room. By default, as long as the server's setting says."""
    build_id: str | None = None
    """The build of the template that a create waits for."""
    forked_from: str | None = None
    """The parent of the sandbox that a create makes."""
    sandbox_ids: Sequence[str] = ()
    """A fork's children."""
    needs_processes: bool = False
    """Makes a snapshot fail if it could hold only the files."""
    runtime_info: RuntimeInfo | None = None
    """The runtime that a start uses."""
    size: ResourceRequest | None = None
    """The vCPUs and memory that a start, a rollback or an update leads to. Quotas count them meanwhile."""
    is_live_resize: bool = False
    """Whether an update is to give the running sandbox its `size` at once."""
    warning: str | None = None
    """Copied to the result of a create, an update or a start."""
    trace: dict[str, str] = field(default_factory=dict)
    """The tracing context of the request."""

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> Self:
        values = dict(stored)
        if cause := values.get("cause"):
            values["cause"] = OperationCause(cause)
        if size := values.get("size"):
            values["size"] = ResourceRequest(**size)
        if info := values.pop("offer", None):
            values["runtime_info"] = RuntimeInfo(
                info["runtime"], Isolation(info["isolation"]), info["environment"]
            )
        return cls(**values)

    def encode(self) -> dict[str, Any]:
        stored = {name: value for name, value in vars(self).items() if value}
        if self.queue_timeout_s == 0:
            stored["queue_timeout_s"] = 0
        if info := stored.pop("runtime_info", None):
            stored["offer"] = asdict(info)
        if self.size:
            stored["size"] = self.size.encode()
        return stored


@dataclass(frozen=True)
class OperationDetails:
    """What an operation that succeeded reports. The API shows it as `controller_response`."""

    start: StartPath | None = None
    disk: DiskSource | None = None
    snapshot_id: str | None = None
    warning: str | None = None

    @classmethod
    def decode(cls, stored: dict[str, str]) -> Self:
        return cls(
            StartPath(stored["start"]) if "start" in stored else None,
            DiskSource(stored["disk"]) if "disk" in stored else None,
            stored.get("snapshot_id"),
            stored.get("warning"),
        )

    def encode(self) -> dict[str, str]:
        return {name: value for name, value in vars(self).items() if value}


@dataclass(frozen=True)
class ResultRecord:
    state: State
    """The sandbox's state after the operation."""
    details: OperationDetails

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> Self:
        return cls(State(stored["state"]), OperationDetails.decode(stored["controller_response"]))

    def encode(self) -> dict[str, Any]:
        return {"state": self.state, "controller_response": self.details.encode()}


@dataclass(frozen=True)
class NewOperation:
    kind: OperationKind
    arguments: OperationArguments = field(default_factory=OperationArguments)
    snapshot_id: str | None = None
    """The snapshot to restore."""
    snapshot_name: str | None = None
    """For the snapshot that a checkpoint makes."""
    batch_id: str | None = None
    id: str = field(default_factory=IdKind.OPERATION.new)


@dataclass(frozen=True)
class OperationRecord:
    id: str
    position: int
    organization_id: UUID
    sandbox_id: str
    kind: OperationKind
    state: OperationState
    arguments: OperationArguments
    from_state: State | None
    """The sandbox's state when the operation first started."""
    snapshot_id: str | None
    batch_id: str | None
    result: ResultRecord | None
    error: ErrorRecord | None
    created_at: datetime
    started_at: datetime | None
    completed_at: datetime | None


def projected_state(sandbox: SandboxRecord, pending: list[OperationRecord]) -> State:
    """Returns the sandbox's state once the pending operations have succeeded."""
    if sandbox.desired_state == State.DELETED:
        return State.DELETING
    targets = [TRANSITIONS[operation.kind].target for operation in pending]
    return next(filter(None, reversed(targets)), sandbox.state)
