"""Routes with which a client syncs a directory of its own with one in a sandbox."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Annotated, Any, Literal

from fastapi import Query, Request, Response
from pydantic import AfterValidator, BaseModel, Field

from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.routes.files import Files, SandboxFiles, UserInQuery
from space.api.schemas.fields import Body, GuestPath, text_up_to
from space.api.schemas.files import FileRequest
from space.api.schemas.responses import Ok
from space.dataplane.transfers import Opened
from space.guest.sync import copies
from space.model.errors import InvalidRequest
from space.model.host_mounts import normalize_points
from space.model.tenancy import Role
from space.rpc.agent.sharing import SharingClient

router = management_router("sync", reads=Role.MEMBER, is_audited=False, reads_sandbox=True)

_SYNC = "/sandboxes/{sandbox_id}/files/sync"
_STREAM = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
_DOWNLOAD: dict[str, Any] = {
    "openapi_extra": INCUBATING,
    "response_class": Response,
    "responses": {200: {"content": _STREAM}},
}


def _mount_point(path: str) -> str:
    try:
        return normalize_points([path], [])[0]
    except InvalidRequest as error:
        raise ValueError(error.message.partition("mount ")[2]) from None


def _relative(path: str) -> str:
    if not copies.is_relative(path):
        raise ValueError("must be a path below the directory, with no . or ..")
    return path


MountPoint = Annotated[GuestPath, AfterValidator(_mount_point)]
ScanId = Annotated[str, text_up_to(64)]


class SyncRequest(FileRequest):
    path: MountPoint


class SyncScan(SyncRequest):
    scan_id: ScanId = Field("", description="A new random text, which the commit repeats.")
    begin: bool = Field(False, description="Make the directory, and move aside whatever it holds.")
    thorough: bool = Field(False, description="Read every file that was modified since the sync began.")


class SyncEntry(Body):
    path: Annotated[GuestPath, AfterValidator(_relative)] = Field(examples=["notes.txt"])
    kind: Literal["f", "x", "d", "l", ""] = Field("f", description="The first character of its state.")


class SyncRead(SyncRequest):
    wanted: list[SyncEntry] = Field([], max_length=copies.MAX_COPIES)


class SyncCommit(SyncRequest):
    scan_id: ScanId = Field("", description="The last scan's. After a rollback or a boot, the reply is 409.")
    count: int = Field(ge=0, lt=2**62)


class SyncFailure(BaseModel):
    index: int
    errno: int = Field(description="As on Linux. `EBUSY` means that it is no longer in the expected state.")


class SyncWritten(BaseModel):
    failed: list[SyncFailure]


@router.post(f"{_SYNC}:scan", **_DOWNLOAD)
async def scan_synced_directory(sandbox: Files, body: SyncScan) -> Response:
    """List the state of every path, as lines of JSON. The guest writes them, so treat them as untrusted."""
    guest = await _open(sandbox, body.user)
    scan = guest.scan(body.path, body.scan_id, begins=body.begin, is_thorough=body.thorough)
    return sandbox.download(_as_reply(scan))


@router.post(f"{_SYNC}:read", **_DOWNLOAD)
async def read_synced_files(sandbox: Files, body: SyncRead) -> Response:
    """Download these entries as one stream. No symbolic link is followed."""
    guest = await _open(sandbox, body.user)
    return sandbox.download(
        _as_reply(guest.send(body.path, [(each.path, each.kind) for each in body.wanted]))
    )


@router.put(_SYNC, openapi_extra=INCUBATING | {"requestBody": {"content": _STREAM}})
async def write_synced_files(
    request: Request,
    sandbox: Files,
    path: Annotated[MountPoint, Query(examples=["/src"])],
    user: UserInQuery = None,
) -> SyncWritten:
    """Upload a stream of changes. Each is made only if its path is in the state that it expects."""
    guest = await _open(sandbox, user)
    with sandbox.streaming():
        copied = await guest.receive(path, request.stream())
    return SyncWritten(failed=[SyncFailure(index=index, errno=number) for index, number in copied.failed])


@router.post(f"{_SYNC}:commit", openapi_extra=INCUBATING)
async def commit_sync(sandbox: Files, body: SyncCommit) -> Ok:
    """Make the files durable, and store the number that the next scan begins with."""
    await (await _open(sandbox, body.user)).commit(body.path, body.scan_id, body.count)
    return Ok()


async def _open(sandbox: SandboxFiles, user: str | None) -> SharingClient:
    files = await sandbox.open(user)
    return SharingClient(files.agent, files.user)


@asynccontextmanager
async def _as_reply(source: AbstractAsyncContextManager[AsyncIterator[bytes]]) -> AsyncIterator[Opened]:
    async with source as parts:
        yield 200, {"content-type": "application/octet-stream"}, parts
