"""Snapshots, and the lineage of sandboxes that forks and checkpoints relate."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any, Self
from uuid import UUID

from space.control.records.sandboxes import SandboxConfig
from space.model.lifecycle import OperationKind, State
from space.rpc.worker.messages import SnapshotRef

MAX_LINEAGE_CHECKPOINTS = 100


class SnapshotState(StrEnum):
    CREATING = "creating"
    READY = "ready"
    DELETED = "deleted"


@dataclass(frozen=True)
class SnapshotRecord(SandboxConfig):
    id: str
    organization_id: UUID
    project_id: UUID
    sandbox_id: str
    made_by: OperationKind
    name: str | None
    state: SnapshotState
    digest: str | None
    """Of its manifest in the object store. A fork's snapshot is never stored, and has none."""
    size_bytes: int | None
    created_at: datetime
    alias: str | None
    nodes: list[str]
    """The nodes that may have it in their caches."""

    @property
    def is_ready(self) -> bool:
        return self.state is SnapshotState.READY

    @property
    def ref(self) -> SnapshotRef:
        return SnapshotRef(self.id, self.spec, self.digest)


@dataclass(frozen=True)
class DescribedSnapshot(SnapshotRecord):
    """With what other tables say about where it came from."""

    project: str | None
    sandbox_name: str | None
    is_sandbox_deleted: bool
    is_build_cache: bool


@dataclass(frozen=True)
class CheckpointSummary:
    id: str
    name: str
    size_bytes: int | None
    created_at: datetime

    @classmethod
    def decode(cls, stored: dict[str, Any]) -> Self:
        return cls(
            stored["id"], stored["name"], stored["size_bytes"], datetime.fromisoformat(stored["created_at"])
        )


@dataclass(frozen=True)
class RelativeRecord:
    sandbox_id: str
    parent_id: str | None
    checkpoint_id: str | None
    name: str | None
    state: State
    created_at: datetime | None
    checkpoints: list[CheckpointSummary]
