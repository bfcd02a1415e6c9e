"""Template builds, their cache, and the builds and uploads that a client announces before it sends them."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from uuid import UUID

from space.control.records.errors import ErrorRecord
from space.model.template import names_image


class BuildState(StrEnum):
    BUILDING = "building"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELED = "canceled"


@dataclass(frozen=True)
class BuildRecord:
    id: str
    organization_id: UUID
    template: str
    is_stock: bool
    state: BuildState
    digest: str | None
    error: ErrorRecord | None
    created_at: datetime
    completed_at: datetime | None

    @property
    def is_import(self) -> bool:
        """Whether it imports an image for its first use. `template` is then the image's full name."""
        return names_image(self.template)

    @property
    def failure(self) -> str | None:
        """The error message for a caller who waited for the build. It names the template or the image."""
        if not self.error:
            return None
        why = self.error.message
        if self.is_import:
            return why if self.template in why else f"{self.template} could not be imported: {why}"
        return f"{self.template} could not be built: {why}"


@dataclass(frozen=True)
class SavedDockerfile:
    """What a build keeps of its request, so that it can be edited and built again."""

    text: str
    other_fields: list[str]
    """The names of the request's fields that were not kept."""


@dataclass(frozen=True)
class ImportStatus:
    """The template of an image that has been imported, or else the build that imports it."""

    digest: str | None = None
    build_id: str | None = None
    is_shared: bool = False
    """Another request started the build."""


@dataclass(frozen=True)
class CachedStep:
    """The result of a build step: a snapshot of the build's sandbox, or a template."""

    snapshot_id: str | None = None
    digest: str | None = None


@dataclass(frozen=True)
class PendingBuild:
    id: str
    """The build gets the same id when it starts."""
    organization_id: UUID
    name: str
    tags: list[str]
    resources: dict[str, int]
    created_at: datetime


@dataclass(frozen=True)
class PendingUpload:
    id: UUID
    organization_id: UUID
    key: str
    digest: str | None
