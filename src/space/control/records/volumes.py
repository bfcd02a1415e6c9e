"""Volumes."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from space.model.errors import FailedPrecondition


@dataclass(frozen=True)
class VolumeRecord:
    id: str
    organization_id: UUID
    project_id: UUID
    project: str | None
    name: str
    size_mib: int
    writer_id: str | None
    writer_name: str | None
    stored_bytes: int | None
    saved_at: datetime | None
    failure: str | None
    mark: str
    """The worker's fingerprint of what the writer's copy held at the last save."""
    last_save: int
    """The number of the last save. An earlier one in the object store is refused."""
    created_at: datetime


class VolumeUnsaved(FailedPrecondition):
    """A sandbox was not deleted, since that would have lost its changes to a volume."""
