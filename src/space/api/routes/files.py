"""Routes for a sandbox's files."""

import json
import posixpath
import secrets
from binascii import a2b_base64
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import replace
from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import parse_qsl

from fastapi import Header, Query, Response
from pydantic import BaseModel, Field

from space.api.context import IdempotencyHeader, Managing, RequestContext, management_router
from space.api.openapi import INCUBATING
from space.api.schemas.fields import PASSIVE, Body, GuestPath, UserName, guest_path, refuse_near_misses
from space.api.schemas.responses import Ok
from space.control.db import idempotency
from space.control.services import guest_access
from space.dataplane import transfers
from space.model import limits
from space.model.errors import Conflict, InvalidRequest
from space.model.tenancy import Role
from space.rpc.agent import replies
from space.rpc.agent.files import FilesClient

router = management_router("files", reads=Role.MEMBER, is_audited=False)

_FILES = "/sandboxes/{sandbox_id}/files"
_MAX_TIMESTAMP = 2**35
_RAW = {"schema": {"type": "string", "format": "binary"}}
_DOWNLOAD: dict[str, Any] = {
    "openapi_extra": INCUBATING,
    "response_class": Response,
    "responses": {200: {"content": {"application/octet-stream": _RAW, "application/x-tar": _RAW}}},
}
_UPLOAD = INCUBATING | {"requestBody": {"content": {"application/octet-stream": _RAW}}}

InQuery = Annotated[str, Query(description="Any bytes, percent-encoded.", examples=["notes.txt"])]
UserInQuery = Annotated[UserName | None, Query(description="By default, the template's.")]


class OnFiles(Body):
    synonyms: ClassVar = {"username": "user"}

    user: UserName | None = Field(None, description="By default, the template's.")


class Stat(OnFiles):
    path: GuestPath


class List(Stat):
    unsupported = ("recursive",)

    depth: int = Field(1, ge=1, le=limits.MAX_LIST_DEPTH)
    passive: bool = Field(False, description=PASSIVE)


class Read(Stat):
    offset: int = Field(0, ge=0, lt=2**63)
    length: int = Field(ge=0, le=limits.MAX_INLINE_FILE_BYTES)


class Content(Body):
    path: GuestPath
    data_base64: str = Field(repr=False, examples=["aGk="])
    append: bool = False

    def data(self, max_bytes: int, used_bytes: int = 0) -> bytes:
        try:
            data = a2b_base64("".join(self.data_base64.split()), strict_mode=True)
        except ValueError:
            raise InvalidRequest("data_base64 is not base64", field="data_base64") from None
        if used_bytes + len(data) > max_bytes:
            raise InvalidRequest(
                f"over {max_bytes} bytes is too much data for JSON; PUT each file instead",
                field="data_base64",
            )
        return data


class Write(Content, OnFiles):
    parents: bool = False


class WriteBatch(OnFiles):
    entries: list[Content] = Field(max_length=limits.MAX_BATCH_FILES)
    parents: bool = False


class MakeDirectory(Stat):
    parents: bool = Field(True, description="With it, one that exists is no error.")


class Remove(Stat):
    recursive: bool = False


class Rename(OnFiles):
    old_path: GuestPath
    new_path: GuestPath


class Entry(BaseModel):
    path: str = Field(description="A byte that is not UTF-8 shows as a lone surrogate, U+DC80 to U+DCFF.")
    name: str
    file_type: Literal["file", "directory", "symlink", "other"]
    size_bytes: int
    mode: int
    modified_at: datetime | None
    owner_uid: int
    owner_gid: int
    symlink_target: str | None
    link_count: int
    leads_to_directory: bool = Field(description="Whether it is a directory, or a link to one.")

    @classmethod
    def of(cls, found: replies.FileEntry) -> "Entry":
        at = (
            datetime.fromtimestamp(found.modified_at, UTC)
            if abs(found.modified_at) < _MAX_TIMESTAMP
            else None
        )
        known: dict[str, Any] = dict(found) | {"name": posixpath.basename(found.path), "modified_at": at}
        return cls.model_construct(**known)


class Described(BaseModel):
    entry: Entry


class Listed(BaseModel):
    entries: list[Entry]


class Written(BaseModel):
    bytes_written: int


class BatchWritten(BaseModel):
    files_written: int


@router.post(f"{_FILES}:stat", response_model=Described, openapi_extra=INCUBATING)
async def stat_file(context: Managing, sandbox_id: str, body: Stat) -> Response:
    """Describe a path. A link is described, not followed."""
    return _with_any_names(
        entry=Entry.of(await (await _files(context, sandbox_id, body.user)).stat(body.path))
    )


@router.post(f"{_FILES}:list", response_model=Listed, openapi_extra=INCUBATING)
async def list_files(context: Managing, sandbox_id: str, body: List) -> Response:
    """List a directory in order of names, each subdirectory followed by what it holds."""
    files = await guest_access.files(
        context.plane, await context.sandbox(sandbox_id), body.user, is_passive=body.passive
    )
    found = await files.list_directory(body.path, body.depth)
    return _with_any_names(entries=list(map(Entry.of, found)))


@router.post(f"{_FILES}:read", **_DOWNLOAD)
async def read_file(context: Managing, sandbox_id: str, body: Read) -> Response:
    files = await _files(context, sandbox_id, body.user)
    return _download(context, sandbox_id, transfers.part_of_file(files, body.path, body.offset, body.length))


@router.post(f"{_FILES}:write", openapi_extra=INCUBATING)
async def write_file(
    context: Managing, sandbox_id: str, body: Write, idempotency_key: IdempotencyHeader = None
) -> Written:
    data = body.data(limits.MAX_INLINE_FILE_BYTES)

    async def write(files: FilesClient) -> None:
        await files.write(body.path, _just(data), append=body.append, parents=body.parents)

    await _once(context, sandbox_id, idempotency_key, body, write)
    return Written(bytes_written=len(data))


@router.post(f"{_FILES}:write_batch", openapi_extra=INCUBATING)
async def write_files(
    context: Managing, sandbox_id: str, body: WriteBatch, idempotency_key: IdempotencyHeader = None
) -> BatchWritten:
    """Write small files in order. It stops at the first that fails."""
    contents: list[bytes] = []
    for entry in body.entries:
        contents.append(entry.data(limits.MAX_BATCH_FILE_BYTES, sum(map(len, contents))))

    async def write(files: FilesClient) -> None:
        for entry, data in zip(body.entries, contents, strict=True):
            await files.write(entry.path, _just(data), append=entry.append, parents=body.parents)

    await _once(context, sandbox_id, idempotency_key, body, write)
    return BatchWritten(files_written=len(contents))


@router.post(f"{_FILES}:mkdir", openapi_extra=INCUBATING)
async def make_directory(
    context: Managing, sandbox_id: str, body: MakeDirectory, idempotency_key: IdempotencyHeader = None
) -> Ok:
    await _once(
        context,
        sandbox_id,
        idempotency_key,
        body,
        lambda files: files.make_directory(body.path, body.parents),
    )
    return Ok()


@router.post(f"{_FILES}:remove", openapi_extra=INCUBATING)
async def remove_file(
    context: Managing, sandbox_id: str, body: Remove, idempotency_key: IdempotencyHeader = None
) -> Ok:
    await _once(
        context, sandbox_id, idempotency_key, body, lambda files: files.remove(body.path, body.recursive)
    )
    return Ok()


@router.post(f"{_FILES}:rename", openapi_extra=INCUBATING)
@router.post(f"{_FILES}:move", include_in_schema=False)
async def rename_file(
    context: Managing, sandbox_id: str, body: Rename, idempotency_key: IdempotencyHeader = None
) -> Ok:
    await _once(
        context, sandbox_id, idempotency_key, body, lambda files: files.rename(body.old_path, body.new_path)
    )
    return Ok()


@router.get(_FILES, **_DOWNLOAD)
async def download_file(
    context: Managing,
    sandbox_id: str,
    path: InQuery,
    user: UserInQuery = None,
    wanted: Annotated[str | None, Header(alias="Range")] = None,
    if_range: Annotated[str | None, Header()] = None,
) -> Response:
    """Stream a file of any size, or one range of it."""
    path = _exact_path(context)
    files = await _files(context, sandbox_id, user)
    return _download(context, sandbox_id, transfers.file(files, path, wanted, if_range))


@router.put(_FILES, response_model=Described, openapi_extra=_UPLOAD)
async def upload_file(
    context: Managing,
    sandbox_id: str,
    path: InQuery,
    user: UserInQuery = None,
    mode: Annotated[str | None, Query(pattern="^0?[0-7]{3,4}$", description="In octal.")] = None,
    parents: bool = True,
    append: bool = False,
) -> Response:
    """Stream a file of any size in. It replaces the old one whole, or not at all."""
    path = _exact_path(context, "mode", "parents", "append")
    files, bits = await _files(context, sandbox_id, user), None if mode is None else int(mode, 8)
    with _busy(context, sandbox_id):
        written = await files.write(path, context.request.stream(), append=append, parents=parents, mode=bits)
    return _with_any_names(entry=Entry.of(written))


@router.get(f"{_FILES}/archive", **_DOWNLOAD)
async def download_archive(
    context: Managing, sandbox_id: str, path: InQuery, user: UserInQuery = None
) -> Response:
    """Stream a directory as a tar. The guest makes it, so unpack it as you would a stranger's."""
    path = _exact_path(context)
    return _download(context, sandbox_id, transfers.archive(await _files(context, sandbox_id, user), path))


@router.put(f"{_FILES}/archive", openapi_extra=_UPLOAD)
async def upload_archive(context: Managing, sandbox_id: str, path: InQuery, user: UserInQuery = None) -> Ok:
    """Unpack a tar, plain or gzip, into a directory. Its files become the user's."""
    path = _exact_path(context)
    files = await _files(context, sandbox_id, user)
    with _busy(context, sandbox_id):
        await files.unpack(path, context.request.stream())
    return Ok()


async def _files(context: RequestContext, sandbox_id: str, user: str | None) -> FilesClient:
    return await guest_access.files(context.plane, await context.sandbox(sandbox_id), user)


def _busy(context: RequestContext, sandbox_id: str) -> AbstractContextManager[None]:
    return context.plane.activity.streaming(sandbox_id.lower())


def _download(
    context: RequestContext, sandbox_id: str, source: AbstractAsyncContextManager[transfers.Opened]
) -> Response:
    return transfers.DownloadResponse(source, _busy(context, sandbox_id))


def _exact_path(context: RequestContext, *others: str) -> str:
    """The framework would replace the bytes that are not UTF-8."""
    refuse_near_misses(context.request.query_params, ("path", "user", *others), {"username": "user"})
    query = dict(parse_qsl(context.request.scope["query_string"].decode("latin-1"), True, encoding="latin-1"))
    try:
        return guest_path(query.get("path", "").encode("latin-1").decode(errors="surrogateescape"))
    except ValueError as error:
        raise InvalidRequest(f"path: {error}", field="path") from None


async def _once(
    context: RequestContext,
    sandbox_id: str,
    text: str | None,
    body: OnFiles,
    change: Callable[[FilesClient], Awaitable[object]],
) -> None:
    """A repeat within a minute does nothing. No transaction is held while the guest works."""
    files, database = await _files(context, sandbox_id, body.user), context.plane.database
    if not (key := context.key(text, body)):
        await change(files)
        return
    async with database.transaction() as connection:
        attempt = secrets.token_hex(16)
        earlier = await idempotency.claim(
            connection, replace(key, route=f"{key.route} {sandbox_id}"), attempt
        )
        await idempotency.update_outcome(connection, attempt, attempt)
    if earlier not in (None, "done"):
        raise Conflict("the first request with this Idempotency-Key has not finished")
    is_done = False
    try:
        if not earlier:
            await change(files)
            is_done = True
    finally:
        async with database.connection() as connection:
            await (
                idempotency.update_outcome(connection, attempt, "done")
                if is_done
                else idempotency.delete(connection, attempt)
            )


async def _just(data: bytes) -> AsyncIterator[bytes]:
    yield data


def _with_any_names(**fields: object) -> Response:
    """pydantic will not write a lone surrogate."""

    def plain(value: Entry | datetime) -> object:
        return (
            value.isoformat()
            if isinstance(value, datetime)
            else {name: getattr(value, name) for name in Entry.model_fields}
        )

    return Response(json.dumps(fields, default=plain), media_type="application/json")
