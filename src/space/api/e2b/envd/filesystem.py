"""The service `filesystem.Filesystem`."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Annotated

from fastapi import Request, Response
from pydantic import Field

from space.api.e2b.envd import connect, entries
from space.api.e2b.envd.auth import Envd, EnvdRequest, envd_router
from space.api.e2b.envd.connect import Message
from space.api.e2b.management.routing import Json
from space.api.schemas.fields import text_up_to
from space.dataplane import transfers
from space.model import limits
from space.model.errors import InvalidRequest, NotFound, OperationFailed
from space.rpc.agent.replies import FileChange

router = envd_router("/filesystem.Filesystem")

_EVENT_TYPES = {
    "created": "CREATE",
    "modified": "WRITE",
    "removed": "REMOVE",
    "renamed": "RENAME",
    "chmod": "CHMOD",
}

Path = Annotated[str, text_up_to(limits.MAX_PATH_BYTES - 1)]


class PathRequest(Message):
    path: Path = ""


class ListDirRequest(PathRequest):
    depth: int = Field(0, ge=0)


class MoveRequest(Message):
    source: Path = Field(min_length=1)
    destination: Path = Field(min_length=1)


class WatchRequest(PathRequest):
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False
    """Ignored: a sandbox has no network mounts."""


class WatcherRequest(Message):
    watcher_id: Annotated[str, text_up_to(limits.MAX_NAME_BYTES)] = ""


@router.post("/Stat")
async def stat(envd: Envd, body: PathRequest) -> Json:
    try:
        return {"entry": entries.to_json(await envd.files.stat(envd.path(body.path)))}
    except InvalidRequest as error:
        raise NotFound(error.message) if error.details.get("reason") == "ENOTDIR" else error from None


@router.post("/ListDir")
async def list_directory(envd: Envd, body: ListDirRequest) -> Response:
    depth = min(body.depth or 1, limits.MAX_LIST_DEPTH)
    listing = transfers.whole_listing(envd.files, envd.path(body.path), depth, entries.to_json, "entries")
    return transfers.DownloadResponse(listing, envd.guests.streaming(envd.sandbox.id), {})


@router.post("/MakeDir")
async def make_directory(envd: Envd, body: PathRequest) -> Json:
    return {"entry": entries.to_json(await envd.files.make_directory(envd.path(body.path)))}


@router.post("/Move")
async def move(envd: Envd, body: MoveRequest) -> Json:
    entry = await envd.files.rename(envd.path(body.source), envd.path(body.destination))
    return {"entry": entries.to_json(entry)}


@router.post("/Remove")
async def remove(envd: Envd, body: PathRequest) -> Json:
    if not body.path:  # It would stand for the working directory.
        raise InvalidRequest("path must not be empty")
    with suppress(NotFound):
        await envd.files.remove(envd.path(body.path), recursive=True)
    return {}


@router.post("/WatchDir")
async def watch(envd: Envd, request: Request) -> Response:
    return connect.ConnectStream(envd, _watch(envd, await connect.read_one_message(request, WatchRequest)))


@router.post("/CreateWatcher")
async def create_watcher(envd: Envd, body: WatchRequest) -> Json:
    name = secrets.token_hex(8)
    await envd.files.create_watcher(name, envd.path(body.path), body.recursive, body.include_entry)
    return {"watcherId": name}


@router.post("/GetWatcherEvents")
async def get_watcher_events(envd: Envd, body: WatcherRequest) -> Json:
    return {"events": list(map(_event, await envd.files.poll_watcher(body.watcher_id)))}


@router.post("/RemoveWatcher")
async def remove_watcher(envd: Envd, body: WatcherRequest) -> Json:
    await envd.files.remove_watcher(body.watcher_id)
    return {}


async def _watch(envd: EnvdRequest, body: WatchRequest) -> AsyncGenerator[Json]:
    with envd.guests.streaming(envd.sandbox.id):
        async with envd.files.watch(envd.path(body.path), body.recursive, body.include_entry) as changes:
            yield {"start": {}}
            async for change in changes:
                yield {"filesystem": _event(change)} if isinstance(change, FileChange) else {"keepalive": {}}


def _event(change: FileChange) -> Json:
    if change.kind == "overflow":
        raise OperationFailed("changes came faster than they were read, and some were lost")
    event = {"name": entries.to_unicode(change.name), "type": f"EVENT_TYPE_{_EVENT_TYPES[change.kind]}"}
    return event | ({"entry": entries.to_json(change.entry)} if change.entry else {})
