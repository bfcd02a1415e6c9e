"""Routes for volumes."""

from datetime import datetime
from typing import Annotated, ClassVar, Self
from uuid import UUID

from fastapi import Path
from pydantic import BaseModel, Field

from space.api.context import IdempotencyHeader, Managing, management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas.fields import Body
from space.api.schemas.responses import Ok, Page
from space.control.db import idempotency, volumes
from space.control.records.volumes import VolumeRecord
from space.model import limits
from space.model.errors import InvalidRequest
from space.model.ids import IdKind
from space.model.volumes import NAME_PATTERN

router = management_router("volumes")

Named = Annotated[str, Path(pattern=NAME_PATTERN, description="Its id, or its name in the key's project.")]

_DEFAULT_MIB = 10_240


class Size(Body):
    synonyms: ClassVar = {"size": "size_mib"}

    size_mib: int | None = Field(None, ge=limits.MIN_VOLUME_MIB, le=limits.MAX_DISK_MIB)
    size_gib: int | None = Field(None, ge=1, le=limits.MAX_DISK_MIB // 1024)

    def mebibytes(self) -> int | None:
        if self.size_mib and self.size_gib:
            raise InvalidRequest("give size_mib or size_gib, not both", field="size_gib")
        return self.size_mib or (self.size_gib and self.size_gib * 1024)


class CreateVolume(Size):
    name: str = Field(pattern=NAME_PATTERN)


class Volume(BaseModel):
    id: str
    name: str
    project_id: UUID
    size_mib: int
    writer_id: str | None = Field(description="The sandbox that writes to it.")
    stored_bytes: int | None = Field(description="Before compression and sharing; null until it is saved.")
    saved_at: datetime | None
    failure: str | None = Field(description="Why its writer's latest changes were not saved.")
    created_at: datetime

    @classmethod
    def of(cls, row: VolumeRecord) -> Self:
        return cls.model_validate(vars(row))


@router.post("/volumes", status_code=201, openapi_extra=INCUBATING)
async def create_volume(
    context: Managing, body: CreateVolume, idempotency_key: IdempotencyHeader = None
) -> Volume:
    """Create an empty volume, by default of 10 GiB."""
    if body.name.lower().startswith(f"{IdKind.VOLUME}_"):
        raise InvalidRequest(f"name must not begin with {IdKind.VOLUME}_", field="name")
    caller, volume_id, size_mib = context.caller, IdKind.VOLUME.new(), body.mebibytes()
    async with context.plane.database.transaction() as connection:
        if first_id := await idempotency.claim(connection, context.key(idempotency_key, body), volume_id):
            return Volume.of(await volumes.get(connection, caller, first_id))
        return Volume.of(
            await volumes.insert(connection, caller, volume_id, body.name, size_mib or _DEFAULT_MIB)
        )


@router.get("/volumes", openapi_extra=INCUBATING)
async def list_volumes(context: Managing, limit: Limit = 0, cursor: Cursor = None) -> Page[Volume]:
    """List volumes, newest first."""
    paging = Paging("volumes", limit, cursor)
    async with context.plane.database.connection() as connection:
        rows = await volumes.list_page(connection, context.caller, paging.last_id, paging.to_fetch)
    return paging.page(list(map(Volume.of, rows)), lambda volume: volume.id)


@router.get("/volumes/{name}", openapi_extra=INCUBATING)
async def get_volume(context: Managing, name: Named) -> Volume:
    async with context.plane.database.connection() as connection:
        return Volume.of(await volumes.get(connection, context.caller, name))


@router.patch("/volumes/{name}", openapi_extra=INCUBATING)
async def grow_volume(context: Managing, name: Named, body: Size) -> Volume:
    """Make a volume larger, while it has no writer."""
    if not (size_mib := body.mebibytes()):
        raise InvalidRequest("give size_mib or size_gib", field="size_mib")
    async with context.plane.database.transaction() as connection:
        return Volume.of(await volumes.update_size(connection, context.caller, name, size_mib))


@router.post("/volumes/{name}:release", openapi_extra=INCUBATING)
async def release_volume(context: Managing, name: Named) -> Volume:
    """Take a volume from its writer without saving again. It keeps its last save."""
    async with context.plane.database.transaction() as connection:
        return Volume.of(await volumes.detach_writer(connection, context.caller, name))


@router.delete("/volumes/{name}", openapi_extra=INCUBATING)
async def delete_volume(context: Managing, name: Named) -> Ok:
    """Delete a volume that has no writer. Readers keep their copies."""
    async with context.plane.database.transaction() as connection:
        await volumes.delete(connection, context.caller, name)
    context.plane.notifications.publish()
    return Ok()
