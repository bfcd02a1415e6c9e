"""Routes for a volume's files, which its own token opens."""

import posixpath
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import Field

from space.api.e2b.addresses import find_id
from space.api.e2b.envd.entries import moment, readable
from space.api.e2b.management import volume_helpers
from space.api.e2b.management.routing import Json
from space.api.e2b.requests import E2bBody
from space.api.middleware import revocation
from space.api.schemas.fields import GuestPath
from space.control.db import volumes
from space.control.plane import ControlPlane
from space.control.tenancy import tokens
from space.control.tenancy.callers import Caller
from space.dataplane import transfers
from space.dataplane.tokens import bearer
from space.model import limits
from space.model.credentials import Credential
from space.model.errors import Conflict, Unauthorized
from space.model.ids import IdKind
from space.rpc.agent.privileged import PrivilegedFiles
from space.rpc.agent.replies import DetailedEntry

# That of `user`, so that a sandbox can change what was put here.
_DEFAULT_ID = 1000

Id = Annotated[int, Field(ge=0, lt=2**31)]
Mode = Annotated[int, Field(ge=0, le=0o7777)]


@dataclass(frozen=True)
class _Volume:
    plane: ControlPlane
    owner: Caller
    id: str

    def reading(self) -> AbstractAsyncContextManager[PrivilegedFiles]:
        return volume_helpers.opened(self.plane, self.owner, self.id, "root", to_change=False)

    def changing(self, owner: str = "root") -> AbstractAsyncContextManager[PrivilegedFiles]:
        return volume_helpers.opened(self.plane, self.owner, self.id, owner, to_change=True)


async def _admit(request: Request, volume_id: str) -> _Volume:
    plane: ControlPlane = request.app.state.plane
    grant = await tokens.grant_of(plane, Credential.VOLUME_TOKEN, bearer(request))
    if not grant or (own := f"{IdKind.VOLUME}_{grant.subject}") != find_id(IdKind.VOLUME, volume_id):
        raise Unauthorized("send this volume's token as `Authorization: Bearer TOKEN`")
    revocation.tie(request, grant.key_id)
    async with plane.database.connection() as connection:
        return _Volume(plane, await volumes.owner_of(connection, own), own)


router = APIRouter(prefix="/volumecontent/{volume_id}", dependencies=[Depends(_admit)])

Volume = Annotated[_Volume, Depends(_admit)]


@dataclass(frozen=True)
class _Making:
    path: GuestPath
    uid: Id = _DEFAULT_ID
    gid: Id = _DEFAULT_ID
    mode: Mode | None = None
    force: bool | None = None


Making = Annotated[_Making, Depends()]


class Permissions(E2bBody):
    uid: Id | None = None
    gid: Id | None = None
    mode: Mode | None = None


@router.get("/path")
async def stat(volume: Volume, path: GuestPath) -> Json:
    async with volume.reading() as files:
        return _view(await files.inspect(path))


@router.patch("/path")
async def permit(volume: Volume, path: GuestPath, body: Permissions) -> Json:
    async with volume.changing() as files:
        return _view(await files.permit(path, body.uid, body.gid, body.mode))


@router.delete("/path", status_code=204)
async def remove(volume: Volume, path: GuestPath) -> None:
    async with volume.changing() as files:
        await files.remove(path, recursive=True)


@router.get("/dir")
async def list_directory(
    volume: Volume, path: GuestPath, depth: Annotated[int, Query(ge=1, le=limits.MAX_LIST_DEPTH)] = 1
) -> list[Json]:
    async with volume.reading() as files:
        return list(map(_view, await files.inspect_all(path, depth)))


@router.post("/dir", status_code=201)
async def make_directory(volume: Volume, asked: Making) -> Json:
    async with volume.changing(f"{asked.uid}:{asked.gid}") as files:
        try:
            return _view(await files.put_directory(asked.path, bool(asked.force), asked.mode))
        except Conflict:
            if not asked.force:
                raise
            return _view(await files.inspect(asked.path))


@router.get("/file")
async def read_file(volume: Volume, path: GuestPath, request: Request) -> Response:
    @asynccontextmanager
    async def source() -> AsyncIterator[transfers.Opened]:
        wanted, if_range = request.headers.get("range"), request.headers.get("if-range")
        async with volume.reading() as files, transfers.file(files, path, wanted, if_range) as opened:
            yield opened

    return transfers.DownloadResponse(source(), nullcontext())


@router.put("/file", status_code=201)
async def write_file(volume: Volume, asked: Making, request: Request) -> Json:
    async with volume.changing(f"{asked.uid}:{asked.gid}") as files:
        return _view(
            await files.put(asked.path, request.stream(), only_new=asked.force is False, mode=asked.mode)
        )


def _view(entry: DetailedEntry) -> Json:
    path = readable(posixpath.normpath(entry.path))
    return {
        "name": posixpath.basename(path) or "/",
        "type": "unknown" if entry.file_type == "other" else entry.file_type,
        "path": path,
        "size": entry.size_bytes,
        "mode": entry.mode,
        "uid": entry.owner_uid,
        "gid": entry.owner_gid,
        "atime": moment(entry.details.accessed_at),
        "mtime": moment(entry.modified_at),
        "ctime": moment(entry.details.changed_at),
    } | ({"target": readable(entry.symlink_target)} if entry.symlink_target else {})
