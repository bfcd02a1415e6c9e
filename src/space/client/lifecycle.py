"""The SDK's logic for pausing, saving and copying sandboxes, and for handling many at once."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self
from urllib.parse import quote

from space.client.http import Http, once
from space.client.sandboxes import RESPOND_ASYNC, all_pages, body_of, duration, path_of, show_build, wait
from space.client.values import Duration, Metadata, SandboxOptions
from space.model.errors import SpaceError
from space.model.limits import MAX_BATCH


@dataclass(frozen=True)
class SnapshotInfo:
    id: str
    name: str | None
    """None for the snapshot that its sandbox was last suspended in."""
    sandbox_id: str
    template: str
    runtime: str
    size_bytes: int
    created_at: datetime

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        same = {name: body[name] for name in ("id", "sandbox_id", "template", "runtime", "size_bytes")}
        return cls(**same, name=body["label"], created_at=datetime.fromisoformat(body["created_at"]))


async def act(http: Http, sandbox_id: str, action: str, body: object = None) -> dict[str, Any]:
    """Runs a lifecycle action, and returns the operation's result."""
    return await wait(http, await http.call("POST", f"{path_of(sandbox_id)}:{action}", body, once()))


async def start_from_disk(http: Http, sandbox_id: str, runtime: str | None) -> str:
    result = await act(http, sandbox_id, "start", {"runtime": runtime})
    return str(result["controller_response"].get("disk", "own"))


async def fork(http: Http, sandbox_id: str, count: int, metadata: Metadata | None) -> list[str]:
    """If this is interrupted, no child is left behind."""
    body = {"count": count, "metadata": dict(metadata or {})}
    accepted = await http.call("POST", f"{path_of(sandbox_id)}:fork", body, once() | RESPOND_ASYNC)
    try:
        await wait(http, accepted)
    except BaseException:
        await _abandon(http, accepted["sandbox_ids"])
        raise
    return list(accepted["sandbox_ids"])


async def checkpoint(http: Http, sandbox_id: str, name: str | None, temporary: bool) -> SnapshotInfo:
    result = await act(http, sandbox_id, "checkpoint", {"name": name, "temporary": temporary})
    return SnapshotInfo.from_json(
        await http.call("GET", _path_of(result["controller_response"]["snapshot_id"]))
    )


async def rollback(http: Http, sandbox_id: str, snapshot: str | SnapshotInfo) -> None:
    name = snapshot if isinstance(snapshot, str) else snapshot.id
    await act(http, sandbox_id, "rollback", {"snapshot_name": name})


async def set_timeout(http: Http, sandbox_id: str, idle_timeout: Duration) -> None:
    await http.call("POST", f"{path_of(sandbox_id)}:set_timeout", {"timeout": duration(idle_timeout)}, once())


async def snapshots(http: Http, sandbox_id: str | None) -> list[SnapshotInfo]:
    query = [] if sandbox_id is None else [("sandbox_id", sandbox_id)]
    return [SnapshotInfo.from_json(item) for item in await all_pages(http, "/v1/snapshots", query)]


async def delete_snapshot(http: Http, snapshot: str | SnapshotInfo) -> None:
    await http.delete(_path_of(snapshot if isinstance(snapshot, str) else snapshot.id))


async def create_many(
    http: Http, count: int, template: str | None, options: SandboxOptions, *, waiting: bool
) -> list[dict[str, Any]]:
    """Returns the server's reply for each sandbox. If it waits and any fails, none is left behind."""
    body = body_of(template, options) | {"count": count}
    batch = await http.call("POST", "/v1/sandboxes:batch_create", body, once() | RESPOND_ASYNC)
    try:
        if waiting:
            await show_build(http, batch["data"][0], options)
        for accepted in batch["data"] if waiting else ():
            await wait(http, accepted)
    except BaseException:
        await _abandon(http, batch["sandbox_ids"])
        raise
    return list(batch["data"])


async def delete_many(http: Http, metadata: Metadata) -> list[str]:
    deleted: list[str] = []
    while True:
        batch = await http.call("POST", "/v1/sandboxes:batch_delete", {"metadata": dict(metadata)}, once())
        for accepted in batch["data"]:
            await wait(http, accepted)
        deleted += batch["sandbox_ids"]
        if len(batch["data"]) < MAX_BATCH:
            return deleted


async def store_template(http: Http, template: str) -> str:
    return str((await http.call("POST", "/v1/templates:store", {"template": template}))["digest"])


async def register_template(http: Http, template: str, digest: str, bucket: str) -> None:
    await http.call(
        "POST", "/v1/templates:register", {"template": template, "digest": digest, "bucket": bucket}
    )


async def _abandon(http: Http, sandbox_ids: list[str]) -> None:
    for sandbox_id in sandbox_ids:
        with suppress(SpaceError):
            await http.call("DELETE", path_of(sandbox_id), headers=RESPOND_ASYNC, retry=False)


def _path_of(snapshot_id: str) -> str:
    return f"/v1/snapshots/{quote(snapshot_id.strip('.') or '-', safe='')}"
