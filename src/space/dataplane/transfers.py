"""Files and archives as HTTP replies. They go at the client's pace, so they cost the server no memory."""

import json
import re
from collections.abc import AsyncIterable, AsyncIterator, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, asynccontextmanager, suppress

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from space.dataplane.disconnect import abort_response, while_connected
from space.guest.protocol import MAX_INLINE_BYTES
from space.model.errors import InvalidRequest, SpaceError
from space.rpc.agent.files import FilesClient
from space.rpc.agent.replies import FileEntry

Opened = tuple[int, dict[str, str], AsyncIterator[bytes]]
"""A status, headers and a body."""

# A guest wrote it, so a browser must never show it as a page of this origin.
_DOWNLOAD_HEADERS = {
    "content-disposition": "attachment",
    "content-security-policy": "sandbox",
    "cache-control": "no-store",
}
_BYTES = {"content-type": "application/octet-stream"}


class Unsatisfiable(InvalidRequest):
    status = 416


class DownloadResponse(Response):
    """Opens its source before it sends a status, so that a missing file is an ordinary HTTP error."""

    def __init__(
        self,
        source: AbstractAsyncContextManager[Opened],
        activity: AbstractContextManager[None],
        default_headers: Mapping[str, str] = _DOWNLOAD_HEADERS,
    ) -> None:
        super().__init__()
        self._default_headers = dict(default_headers)
        self._source = source
        self._activity = activity
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect), self._activity:
            try:
                await while_connected(receive, self._stream(send))
                await send({"type": "http.response.body"})
            except SpaceError:
                if not self._has_started:
                    raise
                await abort_response(scope, receive)

    async def _stream(self, send: Send) -> None:
        async with self._source as (status, headers, parts):
            encoded = [
                (name.encode(), value.encode()) for name, value in (self._default_headers | headers).items()
            ]
            self._has_started = True
            await send({"type": "http.response.start", "status": status, "headers": encoded})
            async for part in parts:
                await send({"type": "http.response.body", "body": part, "more_body": True})


@asynccontextmanager
async def part_of_file(files: FilesClient, path: str, offset: int, length: int) -> AsyncIterator[Opened]:
    async with files.read(path, offset, length) as (content, parts):
        yield 200, _BYTES | {"content-length": str(content.length)}, parts


@asynccontextmanager
async def file(
    files: FilesClient, path: str, byte_range: str | None, if_range: str | None
) -> AsyncIterator[Opened]:
    """Opens a file, or a range of it. By RFC 9110, a Range header that is not understood is ignored."""
    span = _span(byte_range)
    async with files.read(path, *(span or (0, None))) as (content, parts):
        tag = f'"{content.version}"'
        headers = _BYTES | {"content-length": str(content.length), "etag": tag, "accept-ranges": "bytes"}
        if not span:
            yield 200, headers, parts
            return
        if if_range in (None, tag):
            if not content.length:
                raise Unsatisfiable(
                    f"the range lies outside the file's {content.size} bytes", size=str(content.size)
                )
            last = content.offset + content.length - 1
            yield 206, headers | {"content-range": f"bytes {content.offset}-{last}/{content.size}"}, parts
            return
    async with file(files, path, None, None) as whole:
        yield whole


@asynccontextmanager
async def archive(
    files: FilesClient, path: str, exclude: Sequence[str] = (), gitignore: bool = False
) -> AsyncIterator[Opened]:
    async with files.pack(path, exclude=exclude, gitignore=gitignore) as parts:
        yield 200, {"content-type": "application/x-tar"}, parts


@asynccontextmanager
async def whole_listing(
    files: FilesClient, path: str, depth: int, to_json: Callable[[FileEntry], object], key: str | None = None
) -> AsyncIterator[Opened]:
    """Opens every page of a listing as one JSON array, or as an object that has the array under `key`."""
    start, end = (f'{{"{key}":[', "]}") if key else ("[", "]")
    first = await files.list_directory(path, depth)

    def encode(entries: list[FileEntry]) -> str:
        return json.dumps(list(map(to_json, entries)))[1:-1]

    async def parts() -> AsyncIterator[bytes]:
        page = first
        yield (start + encode(page.entries)).encode()
        while page.after:
            if (page := await files.list_directory(path, depth, page.after)).entries:
                yield f",{encode(page.entries)}".encode()
        yield end.encode()

    yield 200, {"content-type": "application/json"}, parts()


async def whole_if_small(
    parts: AsyncIterable[bytes], headers: Mapping[str, str]
) -> bytes | AsyncIterable[bytes]:
    """Reads an upload now if its request is small enough to take one round trip to the guest."""
    length = re.fullmatch("[0-9]{1,9}", headers.get("content-length", ""))
    # Either encoding could make the data larger than that length.
    if (
        not length
        or int(length[0]) > MAX_INLINE_BYTES
        or {"content-encoding", "transfer-encoding"} & {*headers}
    ):
        return parts
    return b"".join([part async for part in parts])


def _span(header: str | None) -> tuple[int, int | None] | None:
    match = re.fullmatch(r"(?i)bytes=\s*([0-9]{0,18})-([0-9]{0,18})\s*", header or "")
    if not match or not (match[1] or match[2]):
        return None
    if not match[1]:
        return -int(match[2]), int(match[2])
    first = int(match[1])
    if not match[2]:
        return first, None
    return (first, int(match[2]) - first + 1) if int(match[2]) >= first else None
