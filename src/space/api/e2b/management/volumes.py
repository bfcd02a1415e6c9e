"""Routes for volumes."""

from pydantic import Field

from space.api.dependencies import CurrentCaller, Tokens, VolumeFiles, Volumes
from space.api.e2b.addresses import native_id
from space.api.e2b.management.routing import Json, management_router
from space.api.e2b.requests import E2bBody
from space.api.middleware.auth import FOR_MEMBERS
from space.control.records.callers import Caller, PageRequest
from space.control.records.volumes import VolumeRecord
from space.control.services.tokens import TokenService
from space.model import limits
from space.model.credentials import Credential
from space.model.ids import IdKind, uuid_of
from space.model.volumes import NAME_PATTERN

router = management_router()


class NewVolume(E2bBody):
    name: str = Field(pattern=NAME_PATTERN)


@router.post("/volumes", status_code=201)
async def create_volume(volumes: Volumes, tokens: Tokens, caller: CurrentCaller, body: NewVolume) -> Json:
    return _with_token(tokens, caller, await volumes.create(caller, body.name))


@router.get("/volumes")
async def list_volumes(volumes: Volumes, caller: CurrentCaller) -> list[Json]:
    rows = await volumes.list_page(caller, PageRequest(limits.MAX_VOLUMES))
    return [{"volumeID": str(uuid_of(row.id)), "name": row.name} for row in rows]


@router.get("/volumes/{volume_id}", openapi_extra=FOR_MEMBERS)
async def get_volume(volumes: Volumes, tokens: Tokens, caller: CurrentCaller, volume_id: str) -> Json:
    return _with_token(tokens, caller, await volumes.get(caller, native_id(IdKind.VOLUME, volume_id)))


@router.delete("/volumes/{volume_id}", status_code=204)
async def delete_volume(
    volumes: Volumes, volume_files: VolumeFiles, caller: CurrentCaller, volume_id: str
) -> None:
    volume_id = native_id(IdKind.VOLUME, volume_id)
    await volume_files.delete_helper(caller, volume_id)
    await volumes.delete(caller, volume_id)


def _with_token(tokens: TokenService, caller: Caller, volume: VolumeRecord) -> Json:
    token = tokens.issue(caller, Credential.VOLUME_TOKEN, uuid_of(volume.id))
    return {"volumeID": str(uuid_of(volume.id)), "name": volume.name, "token": token}
