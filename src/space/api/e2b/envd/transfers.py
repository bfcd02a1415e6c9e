"""envd's plain HTTP routes: the health check, downloads and uploads."""

import posixpath
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import quote

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from space.api.e2b.envd import entries, uploads
from space.api.e2b.envd.auth import Envd, EnvdRequest, envd_router
from space.api.schemas.fields import guest_path
from space.dataplane import transfers
from space.guest.protocol import MAX_ATTRIBUTE_BYTES, MAX_LISTED_FILES
from space.model.errors import InvalidRequest

router = envd_router()

_METADATA_HEADER = "x-metadata-"
# Signed URLs are for other sites' pages, and no cookie opens anything here.
_CORS_HEADERS = {"access-control-allow-origin": "*"}


@router.get("/health", status_code=204)
async def health() -> None:
    """Authentication has already checked that the sandbox runs."""


@router.get("/files")
async def download(envd: Envd, request: Request, path: str = "") -> Response:
    files, path = envd.files, _resolve_path(envd, path)
    name = quote(entries.to_unicode(posixpath.basename(path)), safe="")

    @asynccontextmanager
    async def source() -> AsyncIterator[transfers.Opened]:
        byte_range, if_range = request.headers.get("range"), request.headers.get("if-range")
        async with transfers.file(files, path, byte_range, if_range) as (status, headers, parts):
            disposition = {"content-disposition": f"attachment; filename*=UTF-8''{name}"}
            yield status, headers | disposition | _CORS_HEADERS, parts

    return transfers.DownloadResponse(source(), envd.guests.streaming(envd.sandbox.id))


@router.post("/files")
async def upload(envd: Envd, request: Request, path: str = "") -> Response:
    metadata, written = _metadata(request), list[dict[str, object]]()
    async for name, parts in uploads.files_in(request):
        if written and path:
            raise InvalidRequest("with a path in the query, the body may hold only one file")
        if len(written) == MAX_LISTED_FILES:
            raise InvalidRequest(f"one upload may hold {MAX_LISTED_FILES} files")
        if not (target := path or name):
            raise InvalidRequest("give the file's path")
        entry = await envd.files.write(
            _resolve_path(envd, target),
            await transfers.whole_if_small(parts, request.headers),
            parents=True,
            attribute_prefix=entries.ATTRIBUTE_PREFIX,
            attributes=metadata,
        )
        full_path = entries.path_of(entry)
        written.append({"name": posixpath.basename(full_path), "type": "file", "path": full_path})
        if metadata:  # The oldest SDK fails on any key that it does not know.
            written[-1]["metadata"] = entries.metadata_of(entry)
    if not written:
        raise InvalidRequest("the body has no part named file")
    return JSONResponse(written, headers=_CORS_HEADERS)


def _resolve_path(envd: EnvdRequest, path: str) -> str:
    try:
        return guest_path(envd.path(path))
    except ValueError as error:
        raise InvalidRequest(f"path {error}") from None


def _metadata(request: Request) -> dict[str, str]:
    metadata = {
        name.removeprefix(_METADATA_HEADER): value
        for name, value in request.headers.items()
        if name.startswith(_METADATA_HEADER)
    }
    if (
        sum(len(f"{entries.ATTRIBUTE_PREFIX}{k}{v}".encode()) for k, v in metadata.items())
        > MAX_ATTRIBUTE_BYTES
    ):
        raise InvalidRequest(f"a file's metadata must be at most {MAX_ATTRIBUTE_BYTES} bytes")
    return metadata
