"""Routes for volumes."""

from pydantic import Field

from space.api.context import FOR_MEMBERS, Managing, RequestContext
from space.api.e2b.addresses import own_id, uuid_of
from space.api.e2b.management import volume_helpers
from space.api.e2b.management.routing import Json, management_router
from space.api.e2b.requests import E2bBody
from space.api.routes import volumes as native
from space.control.db import volumes
from space.control.tenancy import tokens
from space.model import limits
from space.model.credentials import Credential
from space.model.ids import IdKind
from space.model.volumes import NAME_PATTERN

router = management_router()


class NewVolume(E2bBody):
    name: str = Field(pattern=NAME_PATTERN)


@router.post("/volumes", status_code=201)
async def create_volume(context: Managing, body: NewVolume) -> Json:
    return _with_token(context, await native.create_volume(context, native.CreateVolume(name=body.name)))


@router.get("/volumes")
async def list_volumes(context: Managing) -> list[Json]:
    async with context.plane.database.connection() as connection:
        rows = await volumes.list_page(connection, context.caller, None, limits.MAX_VOLUMES)
    return [{"volumeID": str(uuid_of(row.id)), "name": row.name} for row in rows]


@router.get("/volumes/{volume_id}", openapi_extra=FOR_MEMBERS)
async def get_volume(context: Managing, volume_id: str) -> Json:
    return _with_token(context, await native.get_volume(context, own_id(IdKind.VOLUME, volume_id)))


@router.delete("/volumes/{volume_id}", status_code=204)
async def delete_volume(context: Managing, volume_id: str) -> None:
    await volume_helpers.dismiss(context.plane, context.caller, volume_id := own_id(IdKind.VOLUME, volume_id))
    await native.delete_volume(context, volume_id)


def _with_token(context: RequestContext, volume: native.Volume) -> Json:
    token = tokens.issue(context.plane, context.caller, Credential.VOLUME_TOKEN, uuid_of(volume.id))
    return {"volumeID": str(uuid_of(volume.id)), "name": volume.name, "token": token}
