"""The plain HTTP routes inside a sandbox: its health, and its files' contents."""

import posixpath
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from space.api.e2b.envd import entries, uploads
from space.api.e2b.envd.auth import EnvdRequest, Within, inside_router
from space.api.schemas.fields import guest_path
from space.dataplane import transfers
from space.guest.protocol import MAX_ATTRIBUTE_BYTES, MAX_LISTED_FILES
from space.model.errors import InvalidRequest

router = inside_router()

_METADATA_HEADER = "x-metadata-"
# Signed URLs are for other sites' pages, and no cookie opens anything here.
_FOR_ANY_PAGE = {"access-control-allow-origin": "*"}


@router.get("/health", status_code=204)
async def health() -> None:
    """To have come this far, the sandbox runs."""


@router.get("/files")
async def download(inside: Within, request: Request, path: str = "") -> Response:
    files, path = inside.files, _checked(inside, path)
    name = quote(entries.readable(posixpath.basename(path)), safe="")

    @asynccontextmanager
    async def source() -> AsyncIterator[transfers.Opened]:
        wanted, if_range = request.headers.get("range"), request.headers.get("if-range")
        async with transfers.file(files, path, wanted, if_range) as (status, headers, parts):
            named = {"content-disposition": f"attachment; filename*=UTF-8''{name}"}
            yield status, headers | named | _FOR_ANY_PAGE, parts

    return transfers.DownloadResponse(source(), inside.plane.activity.streaming(inside.sandbox.id))


@router.post("/files")
async def upload(inside: Within, request: Request, path: str = "") -> Response:
    metadata, written = _metadata(request), list[dict[str, object]]()
    async for name, parts in uploads.files_in(request):
        if written and path:
            raise InvalidRequest("with a path in the query, the body may hold only one file")
        if len(written) == MAX_LISTED_FILES:
            raise InvalidRequest(f"one upload may hold {MAX_LISTED_FILES} files")
        if not (target := path or name):
            raise InvalidRequest("give the file's path")
        entry = await inside.files.put(
            _checked(inside, target), parts, attribute_prefix=entries.ATTRIBUTE_PREFIX, attributes=metadata
        )
        whole = entries.path_of(entry)
        written.append({"name": posixpath.basename(whole), "type": "file", "path": whole})
        if metadata:  # The oldest SDK fails on any key that it does not know.
            written[-1]["metadata"] = entries.metadata_of(entry)
    if not written:
        raise InvalidRequest("the body has no part named file")
    return JSONResponse(written, headers=_FOR_ANY_PAGE)


def _checked(inside: EnvdRequest, path: str) -> str:
    try:
        return guest_path(inside.path(path))
    except ValueError as error:
        raise InvalidRequest(f"path {error}") from None


def _metadata(request: Request) -> dict[str, str]:
    given = {
        name.removeprefix(_METADATA_HEADER): value
        for name, value in request.headers.items()
        if name.startswith(_METADATA_HEADER)
    }
    if sum(len(f"{entries.ATTRIBUTE_PREFIX}{k}{v}".encode()) for k, v in given.items()) > MAX_ATTRIBUTE_BYTES:
        raise InvalidRequest(f"a file's metadata must be at most {MAX_ATTRIBUTE_BYTES} bytes")
    return given
