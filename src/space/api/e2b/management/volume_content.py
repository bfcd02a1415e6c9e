"""Routes for a volume's files, authenticated by the volume's own token."""

import posixpath
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Query, Request, Response
from pydantic import Field

from space.api.dependencies import Tokens, VolumeFiles
from space.api.e2b.addresses import find_id
from space.api.e2b.envd.entries import to_timestamp, to_unicode
from space.api.e2b.management.routing import Json
from space.api.e2b.requests import E2bBody
from space.api.middleware import revocation
from space.api.schemas.fields import GuestPath
from space.control.records.callers import Caller
from space.control.services.volume_files import VolumeFileService
from space.dataplane import transfers
from space.dataplane.tokens import bearer
from space.model import limits
from space.model.credentials import Credential
from space.model.errors import Conflict, Unauthorized
from space.model.ids import IdKind
from space.rpc.agent.calls import require_details
from space.rpc.agent.files import FilesClient
from space.rpc.agent.replies import FileEntry

# The uid and gid of `user`, so that a sandbox can change what is uploaded.
_DEFAULT_ID = 1000

Id = Annotated[int, Field(ge=0, lt=2**31)]
Mode = Annotated[int, Field(ge=0, le=0o7777)]


@dataclass(frozen=True)
class _Volume:
    files: VolumeFileService
    owner: Caller
    id: str

    def open_to_read(self) -> AbstractAsyncContextManager[FilesClient]:
        return self.files.open(self.owner, self.id, "root", to_write=False)

    def open_to_write(self, owner: str = "root") -> AbstractAsyncContextManager[FilesClient]:
        return self.files.open(self.owner, self.id, owner, to_write=True)


async def _authenticate(request: Request, tokens: Tokens, files: VolumeFiles, volume_id: str) -> _Volume:
    claims = await tokens.verify(Credential.VOLUME_TOKEN, bearer(request))
    if not claims or (subject_id := f"{IdKind.VOLUME}_{claims.subject}") != find_id(IdKind.VOLUME, volume_id):
        raise Unauthorized("send this volume's token as `Authorization: Bearer TOKEN`")
    revocation.bind_to_key(request, claims.key_id)
    return _Volume(files, await files.get_owner(subject_id), subject_id)


router = APIRouter(prefix="/volumecontent/{volume_id}", dependencies=[Depends(_authenticate)])

Volume = Annotated[_Volume, Depends(_authenticate)]


@dataclass(frozen=True)
class _CreateQuery:
    path: GuestPath
    uid: Id = _DEFAULT_ID
    gid: Id = _DEFAULT_ID
    mode: Mode | None = None
    force: bool | None = None


CreateQuery = Annotated[_CreateQuery, Depends()]


class Permissions(E2bBody):
    uid: Id | None = None
    gid: Id | None = None
    mode: Mode | None = None


@router.get("/path")
async def stat(volume: Volume, path: GuestPath) -> Json:
    async with volume.open_to_read() as files:
        return _to_json(await files.stat(path))


@router.patch("/path")
async def set_permissions(volume: Volume, path: GuestPath, body: Permissions) -> Json:
    async with volume.open_to_write() as files:
        return _to_json(await files.set_permissions(path, body.uid, body.gid, body.mode))


@router.delete("/path", status_code=204)
async def remove(volume: Volume, path: GuestPath) -> None:
    async with volume.open_to_write() as files:
        await files.remove(path, recursive=True)


@router.get("/dir")
async def list_directory(
    volume: Volume, path: GuestPath, depth: Annotated[int, Query(ge=1, le=limits.MAX_LIST_DEPTH)] = 1
) -> Response:
    @asynccontextmanager
    async def source() -> AsyncIterator[transfers.Opened]:
        async with (
            volume.open_to_read() as files,
            transfers.whole_listing(files, path, depth, _to_json) as opened,
        ):
            yield opened

    return transfers.DownloadResponse(source(), nullcontext(), {})


@router.post("/dir", status_code=201)
async def make_directory(volume: Volume, query: CreateQuery) -> Json:
    async with volume.open_to_write(f"{query.uid}:{query.gid}") as files:
        try:
            return _to_json(await files.make_directory(query.path, bool(query.force), mode=query.mode))
        except Conflict:
            if not query.force:
                raise
            return _to_json(await files.stat(query.path))


@router.get("/file")
async def read_file(volume: Volume, path: GuestPath, request: Request) -> Response:
    @asynccontextmanager
    async def source() -> AsyncIterator[transfers.Opened]:
        byte_range, if_range = request.headers.get("range"), request.headers.get("if-range")
        async with (
            volume.open_to_read() as files,
            transfers.file(files, path, byte_range, if_range) as opened,
        ):
            yield opened

    return transfers.DownloadResponse(source(), nullcontext())


@router.put("/file", status_code=201)
async def write_file(volume: Volume, query: CreateQuery, request: Request) -> Json:
    async with volume.open_to_write(f"{query.uid}:{query.gid}") as files:
        only_new = query.force is False
        entry = await files.write(
            query.path, request.stream(), parents=True, only_new=only_new, mode=query.mode
        )
        return _to_json(entry)


def _to_json(entry: FileEntry | None) -> Json:
    entry = require_details(entry)
    path = to_unicode(posixpath.normpath(entry.path))
    return {
        "name": posixpath.basename(path) or "/",
        "type": "unknown" if entry.file_type == "other" else entry.file_type,
        "path": path,
        "size": entry.size_bytes,
        "mode": entry.mode,
        "uid": entry.owner_uid,
        "gid": entry.owner_gid,
        "atime": to_timestamp(entry.details.accessed_at),
        "mtime": to_timestamp(entry.modified_at),
        "ctime": to_timestamp(entry.details.changed_at),
    } | ({"target": to_unicode(entry.symlink_target)} if entry.symlink_target else {})
