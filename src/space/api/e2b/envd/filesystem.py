"""The service `filesystem.Filesystem`."""

import secrets
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Annotated

from fastapi import Request, Response
from pydantic import Field

from space.api.e2b.envd import connect, entries
from space.api.e2b.envd.auth import EnvdRequest, Within, inside_router
from space.api.e2b.envd.connect import Message
from space.api.e2b.management.routing import Json
from space.api.schemas.fields import text_up_to
from space.model import limits
from space.model.errors import InvalidRequest, NotFound, OperationFailed
from space.rpc.agent.replies import FileChange

router = inside_router("/filesystem.Filesystem")

_EVENT_TYPES = {
    "created": "CREATE",
    "modified": "WRITE",
    "removed": "REMOVE",
    "renamed": "RENAME",
    "chmod": "CHMOD",
}

Path = Annotated[str, text_up_to(limits.MAX_PATH_BYTES - 1)]


class Located(Message):
    path: Path = ""


class ListDir(Located):
    depth: int = Field(0, ge=0)


class Move(Message):
    source: Path = Field(min_length=1)
    destination: Path = Field(min_length=1)


class WatchRequest(Located):
    recursive: bool = False
    include_entry: bool = False
    allow_network_mounts: bool = False
    """A sandbox has none."""


class Watcher(Message):
    watcher_id: Annotated[str, text_up_to(limits.MAX_NAME_BYTES)] = ""


@router.post("/Stat")
async def stat(inside: Within, body: Located) -> Json:
    try:
        return {"entry": entries.view(await inside.files.inspect(inside.path(body.path)))}
    except InvalidRequest as error:
        raise NotFound(error.message) if error.details.get("reason") == "ENOTDIR" else error from None


@router.post("/ListDir")
async def list_directory(inside: Within, body: ListDir) -> Json:
    depth = min(body.depth or 1, limits.MAX_LIST_DEPTH)
    return {"entries": list(map(entries.view, await inside.files.inspect_all(inside.path(body.path), depth)))}


@router.post("/MakeDir")
async def make_directory(inside: Within, body: Located) -> Json:
    return {"entry": entries.view(await inside.files.put_directory(inside.path(body.path)))}


@router.post("/Move")
async def move(inside: Within, body: Move) -> Json:
    return {
        "entry": entries.view(
            await inside.files.move(inside.path(body.source), inside.path(body.destination))
        )
    }


@router.post("/Remove")
async def remove(inside: Within, body: Located) -> Json:
    if not body.path:  # It would stand for the working directory.
        raise InvalidRequest("path must not be empty")
    with suppress(NotFound):
        await inside.files.remove(inside.path(body.path), recursive=True)
    return {}


@router.post("/WatchDir")
async def watch(inside: Within, request: Request) -> Response:
    return connect.ConnectStream(request, _watch(inside, await connect.only_message(request, WatchRequest)))


@router.post("/CreateWatcher")
async def create_watcher(inside: Within, body: WatchRequest) -> Json:
    name = secrets.token_hex(8)
    await inside.files.open_collector(name, inside.path(body.path), body.recursive, body.include_entry)
    return {"watcherId": name}


@router.post("/GetWatcherEvents")
async def get_watcher_events(inside: Within, body: Watcher) -> Json:
    return {"events": list(map(_event, await inside.files.take_collected(body.watcher_id)))}


@router.post("/RemoveWatcher")
async def remove_watcher(inside: Within, body: Watcher) -> Json:
    await inside.files.close_collector(body.watcher_id)
    return {}


async def _watch(inside: EnvdRequest, asked: WatchRequest) -> AsyncGenerator[Json]:
    with inside.plane.activity.streaming(inside.sandbox.id):
        async with inside.files.watching(
            inside.path(asked.path), asked.recursive, asked.include_entry
        ) as changes:
            yield {"start": {}}
            async for change in changes:
                yield {"filesystem": _event(change)} if isinstance(change, FileChange) else {"keepalive": {}}


def _event(change: FileChange) -> Json:
    if change.kind == "overflow":
        raise OperationFailed("changes came faster than they were read, and some were lost")
    event = {"name": entries.readable(change.name), "type": f"EVENT_TYPE_{_EVENT_TYPES[change.kind]}"}
    return event | ({"entry": entries.view(change.entry)} if change.entry else {})
