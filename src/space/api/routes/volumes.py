"""Routes for volumes."""

from datetime import datetime
from typing import Annotated, ClassVar, Self
from uuid import UUID

from fastapi import Path, Query, Request
from pydantic import BaseModel, Field

from space.api.dependencies import CurrentCaller, Idempotency, Subject, Volumes
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas.fields import Body, reject_misspelt_query
from space.api.schemas.responses import Ok, Page
from space.control.records.volumes import VolumeRecord
from space.model import limits
from space.model.errors import InvalidRequest
from space.model.ids import IdKind
from space.model.volumes import NAME_PATTERN

router = management_router("volumes")

IdOrName = Annotated[str, Path(pattern=NAME_PATTERN, description="Its id, or its name in the key's project.")]


class Size(Body):
    synonyms: ClassVar = {"size": "size_mib"}

    size_mib: int | None = Field(None, ge=limits.MIN_VOLUME_MIB, le=limits.MAX_DISK_MIB)
    size_gib: int | None = Field(None, ge=1, le=limits.MAX_DISK_MIB // 1024)

    def to_mib(self) -> int | None:
        if self.size_mib and self.size_gib:
            raise InvalidRequest("give size_mib or size_gib, not both", field="size_gib")
        return self.size_mib or (self.size_gib and self.size_gib * 1024)


class CreateVolume(Size):
    name: str = Field(pattern=NAME_PATTERN)


class Volume(BaseModel):
    id: str
    name: str
    project_id: UUID
    project: str | None = Field(description="The project's name.")
    size_mib: int
    writer_id: str | None = Field(description="The sandbox that writes to it.")
    writer_name: str | None
    stored_bytes: int | None = Field(description="Before compression and sharing; null until it is saved.")
    saved_at: datetime | None
    failure: str | None = Field(description="Why its writer's latest changes were not saved.")
    created_at: datetime

    @classmethod
    def of(cls, row: VolumeRecord) -> Self:
        return cls.model_validate(vars(row))


@router.post("/volumes", status_code=201, openapi_extra=INCUBATING)
async def create_volume(
    volumes: Volumes, caller: CurrentCaller, subject: Subject, body: CreateVolume, idempotency: Idempotency
) -> Volume:
    """Create an empty volume, by default of 10 GiB."""
    subject.set(body.name)
    return Volume.of(await volumes.create(caller, body.name, body.to_mib(), idempotency.key(body)))


@router.get("/volumes", openapi_extra=INCUBATING)
async def list_volumes(
    volumes: Volumes, caller: CurrentCaller, limit: Limit = 0, cursor: Cursor = None
) -> Page[Volume]:
    """List volumes, newest first."""
    paging = Paging("volumes", limit, cursor)
    rows = await volumes.list_page(caller, paging)
    return paging.page(list(map(Volume.of, rows)), lambda volume: volume.id)


@router.get("/volumes/{name}", openapi_extra=INCUBATING)
async def get_volume(volumes: Volumes, caller: CurrentCaller, name: IdOrName) -> Volume:
    return Volume.of(await volumes.get(caller, name))


@router.patch("/volumes/{name}", openapi_extra=INCUBATING)
async def grow_volume(volumes: Volumes, caller: CurrentCaller, name: IdOrName, body: Size) -> Volume:
    """Enlarge a volume. It must have no writer."""
    if not (size_mib := body.to_mib()):
        raise InvalidRequest("give size_mib or size_gib", field="size_mib")
    return Volume.of(await volumes.resize(caller, name, size_mib))


@router.post("/volumes/{name}:release", openapi_extra=INCUBATING)
async def release_volume(
    request: Request,
    volumes: Volumes,
    caller: CurrentCaller,
    name: IdOrName,
    writer_id: Annotated[str | None, Query(description="Fail with 409 if it has any other writer.")] = None,
) -> Volume:
    """Detach a volume from its writer without saving. The volume keeps its last save."""
    reject_misspelt_query(request, "writer_id")
    writer_id = None if writer_id is None else IdKind.SANDBOX.parse(writer_id, "writer_id")
    return Volume.of(await volumes.release(caller, name, writer_id))


@router.delete("/volumes/{name}", openapi_extra=INCUBATING)
async def delete_volume(volumes: Volumes, caller: CurrentCaller, subject: Subject, name: IdOrName) -> Ok:
    """Delete a volume that has no writer. Readers keep their copies."""
    volume = await volumes.get(caller, name)
    subject.set(volume.name)
    await volumes.delete(caller, volume.id)
    return Ok()
