"""Routes for a sandbox's files."""

import json
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Header, Query, Request, Response

from space.api.dependencies import Guests, Idempotency, IdempotencyHeader, PathSandbox, construct
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.schemas import files as bodies
from space.api.schemas.fields import UserName, guest_path, reject_misspelt_query
from space.api.schemas.files import Entry
from space.api.schemas.responses import Ok
from space.dataplane import transfers
from space.guest.file_limits import MAX_PATTERNS
from space.guest.protocol import from_wire
from space.model import limits
from space.model.errors import InvalidRequest
from space.model.tenancy import Role
from space.rpc.agent.files import FilesClient

router = management_router("files", reads=Role.MEMBER, is_audited=False, reads_sandbox=True)

_FILES = "/sandboxes/{sandbox_id}/files"
_RAW = {"schema": {"type": "string", "format": "binary"}}
_DOWNLOAD: dict[str, Any] = {
    "openapi_extra": INCUBATING,
    "response_class": Response,
    "responses": {200: {"content": {"application/octet-stream": _RAW, "application/x-tar": _RAW}}},
}
_UPLOAD = INCUBATING | {"requestBody": {"content": {"application/octet-stream": _RAW}}}

PathInQuery = Annotated[str, Query(description="Any bytes, percent-encoded.", examples=["notes.txt"])]
UserInQuery = Annotated[UserName | None, Query(description="By default, the template's.")]


@dataclass
class SandboxFiles:
    """The files of the sandbox in the request's path."""

    sandboxes: PathSandbox
    guests: Guests
    sandbox_id: str

    async def open(self, user: str | None, *, is_passive: bool = False) -> FilesClient:
        sandbox = await self.sandboxes.get(self.sandbox_id)
        return await self.guests.files(sandbox, user, is_passive=is_passive)

    def streaming(self) -> AbstractContextManager[None]:
        return self.guests.streaming(self.sandbox_id.lower())

    def download(self, source: AbstractAsyncContextManager[transfers.Opened]) -> Response:
        return transfers.DownloadResponse(source, self.streaming())

    async def change(
        self,
        idempotency: IdempotencyHeader,
        body: bodies.FileRequest,
        change: Callable[[FilesClient], Awaitable[object]],
        *,
        is_idempotent: bool = False,
    ) -> None:
        files = await self.open(body.user)
        await self.guests.run_once(
            self.sandbox_id, idempotency.key(body), partial(change, files), is_idempotent=is_idempotent
        )


Files = Annotated[SandboxFiles, construct(SandboxFiles)]


@router.post(f"{_FILES}:stat", response_model=bodies.Described, openapi_extra=INCUBATING)
async def stat_file(sandbox: Files, body: bodies.Stat) -> Response:
    """Get the attributes of a path. A symbolic link is not followed."""
    return json_response(entry=Entry.of(await (await sandbox.open(body.user)).stat(body.path)))


@router.post(f"{_FILES}:list", response_model=bodies.Listed, openapi_extra=INCUBATING)
async def list_files(sandbox: Files, body: bodies.List) -> Response:
    """List a directory by name, in pages. Each subdirectory is followed by its entries, down to `depth`."""
    files = await sandbox.open(body.user, is_passive=body.passive)
    page = await files.list_directory(body.path, body.depth, body.after(), body.limit)
    return json_response(entries=list(map(Entry.of, page.entries)), next_cursor=bodies.cursor_of(page.after))


@router.post(f"{_FILES}:read", **_DOWNLOAD)
async def read_file(sandbox: Files, body: bodies.Read) -> Response:
    files = await sandbox.open(body.user)
    return sandbox.download(transfers.part_of_file(files, body.path, body.offset, body.length))


@router.post(f"{_FILES}:write", openapi_extra=INCUBATING)
async def write_file(sandbox: Files, body: bodies.Write, idempotency: Idempotency) -> bodies.Written:
    data = body.data(limits.MAX_INLINE_FILE_BYTES)

    async def write(files: FilesClient) -> None:
        await files.write(body.path, data, append=body.append, parents=body.parents)

    await sandbox.change(idempotency, body, write, is_idempotent=not body.append)
    return bodies.Written(bytes_written=len(data))


@router.post(f"{_FILES}:write_batch", openapi_extra=INCUBATING)
async def write_files(
    sandbox: Files, body: bodies.WriteBatch, idempotency: Idempotency
) -> bodies.BatchWritten:
    """Write small files in order. It stops at the first that fails."""
    contents: list[bytes] = []
    for entry in body.entries:
        contents.append(entry.data(limits.MAX_BATCH_FILE_BYTES, sum(map(len, contents))))

    async def write(files: FilesClient) -> None:
        for entry, data in zip(body.entries, contents, strict=True):
            await files.write(entry.path, data, append=entry.append, parents=body.parents)

    appends = any(entry.append for entry in body.entries)
    await sandbox.change(idempotency, body, write, is_idempotent=not appends)
    return bodies.BatchWritten(files_written=len(contents))


@router.post(f"{_FILES}:mkdir", openapi_extra=INCUBATING)
async def make_directory(sandbox: Files, body: bodies.MakeDirectory, idempotency: Idempotency) -> Ok:
    await sandbox.change(
        idempotency,
        body,
        lambda files: files.make_directory(body.path, body.parents),
        is_idempotent=body.parents,
    )
    return Ok()


@router.post(f"{_FILES}:remove", openapi_extra=INCUBATING)
async def remove_file(sandbox: Files, body: bodies.Remove, idempotency: Idempotency) -> Ok:
    await sandbox.change(idempotency, body, lambda files: files.remove(body.path, body.recursive))
    return Ok()


@router.post(f"{_FILES}:rename", openapi_extra=INCUBATING)
@router.post(f"{_FILES}:move", include_in_schema=False)
async def rename_file(sandbox: Files, body: bodies.Rename, idempotency: Idempotency) -> Ok:
    await sandbox.change(
        idempotency,
        body,
        lambda files: files.rename(body.old_path, body.new_path, only_new=not body.replace),
    )
    return Ok()


@router.get(_FILES, **_DOWNLOAD)
async def download_file(
    request: Request,
    sandbox: Files,
    path: PathInQuery,
    user: UserInQuery = None,
    byte_range: Annotated[str | None, Header(alias="Range")] = None,
    if_range: Annotated[str | None, Header()] = None,
) -> Response:
    """Download a file of any size, or one range of it."""
    path = _exact_path(request)
    files = await sandbox.open(user)
    return sandbox.download(transfers.file(files, path, byte_range, if_range))


@router.put(_FILES, response_model=bodies.Described, openapi_extra=_UPLOAD)
async def upload_file(
    request: Request,
    sandbox: Files,
    path: PathInQuery,
    user: UserInQuery = None,
    mode: Annotated[str | None, Query(pattern="^0?[0-7]{3,4}$", description="In octal.")] = None,
    parents: bool = True,
    append: bool = False,
    replace: Annotated[
        bool, Query(description="If false, it fails with 409 when the path exists, or appears meanwhile.")
    ] = True,
) -> Response:
    """Upload a file of any size. It replaces an existing file atomically."""
    path = _exact_path(request, "mode", "parents", "append", "replace")
    if append and not replace:
        raise InvalidRequest("append cannot go with replace=false", field="replace")
    files, bits = await sandbox.open(user), None if mode is None else int(mode, 8)
    with sandbox.streaming():
        content = await transfers.whole_if_small(request.stream(), request.headers)
        written = await files.write(
            path, content, append=append, parents=parents, only_new=not replace, mode=bits
        )
    return json_response(entry=Entry.of(written))


@router.get(f"{_FILES}/archive", **_DOWNLOAD)
async def download_archive(
    request: Request,
    sandbox: Files,
    path: PathInQuery,
    user: UserInQuery = None,
    exclude: Annotated[
        list[str] | None,
        Query(max_length=MAX_PATTERNS, description="Patterns as in `.gitignore`, relative to `path`."),
    ] = None,
    gitignore: Annotated[bool, Query(description="Leave out what git's ignore files name.")] = False,
) -> Response:
    """Download a directory as a tar. The guest creates it, so treat it as untrusted."""
    path, exclude = _exact_path(request, "exclude", "gitignore"), _exact_values(request, "exclude")
    return sandbox.download(transfers.archive(await sandbox.open(user), path, exclude, gitignore))


@router.put(f"{_FILES}/archive", openapi_extra=_UPLOAD)
async def upload_archive(request: Request, sandbox: Files, path: PathInQuery, user: UserInQuery = None) -> Ok:
    """Unpack a tar, plain or gzip, into a directory. The user owns the new files."""
    path = _exact_path(request)
    files = await sandbox.open(user)
    with sandbox.streaming():
        await files.unpack(path, request.stream())
    return Ok()


def _exact_path(request: Request, *others: str) -> str:
    reject_misspelt_query(request, "path", "user", *others, username="user")
    return _exact_values(request, "path")[-1]


def _exact_values(request: Request, name: str) -> list[str]:
    """Reads paths from the raw query, since Starlette would replace bytes that are not UTF-8."""
    query = parse_qsl(request.scope["query_string"].decode("latin-1"), True, encoding="latin-1")
    try:
        return [guest_path(from_wire(value)) for key, value in query if key == name]
    except ValueError as error:
        raise InvalidRequest(f"{name}: {error}", field=name) from None


def json_response(**fields: object) -> Response:
    """Encodes the response by hand, since pydantic refuses the lone surrogates in some file names."""

    def encode(value: Entry | datetime) -> object:
        if isinstance(value, datetime):
            return value.isoformat()
        return {name: getattr(value, name) for name in Entry.model_fields}

    return Response(json.dumps(fields, default=encode), media_type="application/json")
