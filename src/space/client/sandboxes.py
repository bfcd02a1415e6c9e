"""The calls on sandboxes that take several requests."""

import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from space.client import build_log
from space.client.http import MAX_OUTAGE_S, Http, once
from space.client.options import Metadata, SandboxOptions, body_of
from space.client.urls import query_of, quoted
from space.model.errors import (
    WAITING_FOR_ROOM,
    CapacityUnavailable,
    Conflict,
    FailedPrecondition,
    NotFound,
    OperationFailed,
    ServiceUnavailable,
    SpaceError,
)
from space.model.limits import MAX_BATCH

_RESPOND_ASYNC = {"Prefer": "respond-async"}
_SOON = {"Prefer": "wait=1"}
ON_WARNING: ContextVar[Callable[[str], None] | None] = ContextVar("on_warning", default=None)
"""Takes the warnings of one task's operations. `warnings.catch_warnings` would take every task's."""
ON_QUEUED: ContextVar[Callable[[str], None] | None] = ContextVar("on_queued", default=None)
"""Is told once that an operation waits for room."""


def path_of(sandbox_id: str) -> str:
    return f"/v1/sandboxes/{quoted(sandbox_id or '-')}"


def snapshot_path(snapshot_id: str) -> str:
    return f"/v1/snapshots/{quoted(snapshot_id.strip('.') or '-')}"


async def find_id(http: Http, id_or_name: str) -> str:
    """Returns the id of a sandbox that exists."""
    from space.model.sandbox_names import NO_SUCH_NAME, as_id  # Here, since `space run` needs no ids.

    if sandbox_id := as_id(id_or_name):
        return str((await http.call("GET", path_of(sandbox_id)))["id"])
    try:
        return str((await http.call("GET", f"/v1/sandboxes:find?name={quoted(id_or_name)}"))["id"])
    except NotFound as error:
        if error.details.get("reason") != NO_SUCH_NAME:
            raise
        raise NotFound(f"no sandbox has the id or name {id_or_name!r}", **error.details) from None


async def rename(http: Http, sandbox_id: str, name: str | None) -> None:
    """The name changes with the request, so there is no need to wait for the operation's turn."""
    await http.call("PATCH", path_of(sandbox_id), {"name": name or ""}, once() | _RESPOND_ASYNC)


async def create(
    http: Http, template: str | None, options: SandboxOptions, live_mounts: Sequence[object] = ()
) -> str:
    """Returns the id of a running sandbox. If this fails or is interrupted, no sandbox is left behind."""
    body, key, accepted = body_of(template, options, live_mounts), once(), None
    try:
        accepted = await http.call("POST", "/v1/sandboxes", body, key | (_SOON if ON_QUEUED.get() else {}))
        await _show_build(http, accepted, options)
        await wait(http, accepted)
    except BaseException as error:
        if accepted or not isinstance(error, Exception):
            with http.transport.shield(), suppress(SpaceError):
                # Interrupted before the reply, so only a replay can tell which sandbox is ours.
                accepted = accepted or await http.call(
                    "POST", "/v1/sandboxes", body, key | _RESPOND_ASYNC, retry=False
                )
                await http.call(
                    "DELETE", path_of(accepted["sandbox_id"]), headers=_RESPOND_ASYNC, retry=False
                )
        raise
    return str(accepted["sandbox_id"])


async def create_many(
    http: Http,
    count: int,
    template: str | None,
    options: SandboxOptions,
    live_mounts: Sequence[object] = (),
    *,
    waiting: bool,
) -> list[dict[str, Any]]:
    """Returns the server's reply for each sandbox. If it waits and any fails, none is left behind."""
    body = body_of(template, options, live_mounts) | {"count": count}
    batch = await _request_sandboxes(http, "/v1/sandboxes:batch_create", body)
    try:
        if waiting:
            await _show_build(http, batch["data"][0], options)
        for accepted in batch["data"] if waiting else ():
            await wait(http, accepted)
    except BaseException:
        await _abandon(http, batch["sandbox_ids"])
        raise
    return list(batch["data"])


async def fork(
    http: Http, sandbox_id: str, count: int, metadata: Metadata | None, name: str | None
) -> list[str]:
    """If this is interrupted, no child is left behind."""
    body = {"count": count, "metadata": dict(metadata or {}), "name": name}
    accepted = await _request_sandboxes(http, f"{path_of(sandbox_id)}:fork", body)
    try:
        await wait(http, accepted)
    except BaseException:
        await _abandon(http, accepted["sandbox_ids"])
        raise
    return list(accepted["sandbox_ids"])


async def delete(http: Http, sandbox_id: str) -> None:
    await wait(http, await http.call("DELETE", path_of(sandbox_id), headers=once()))


async def delete_many(http: Http, metadata: Metadata) -> list[str]:
    deleted: list[str] = []
    while True:
        batch = await http.call("POST", "/v1/sandboxes:batch_delete", {"metadata": dict(metadata)}, once())
        for accepted in batch["data"]:
            await wait(http, accepted)
        deleted += batch["sandbox_ids"]
        if len(batch["data"]) < MAX_BATCH:
            return deleted


async def _request_sandboxes(http: Http, path: str, body: object) -> Any:
    request = http.call("POST", path, body, once() | _RESPOND_ASYNC)
    return await http.transport.acquire(request, lambda accepted: _abandon(http, accepted["sandbox_ids"]))


async def _abandon(http: Http, sandbox_ids: list[str]) -> None:
    for sandbox_id in sandbox_ids:
        with http.transport.shield(), suppress(SpaceError):
            await http.call("DELETE", path_of(sandbox_id), headers=_RESPOND_ASYNC, retry=False)


async def _show_build(http: Http, accepted: dict[str, Any], options: SandboxOptions) -> None:
    if build_id := accepted.get("build_id"):
        on_log = options.get("on_build_log") or build_log.to_stderr
        if image := options.get("image"):
            on_log(f"Importing {image}. Later sandboxes start from this import.")
        else:
            on_log("This template is being built, which happens once.")
        if (build := await build_log.follow(http, build_id, on_log))["error"]:
            try:
                await http.call("GET", f"/v1/operations/{accepted['operation_id']}", retry=False)
            except ServiceUnavailable:  # The server is going down, and `wait` would wait for its return.
                raise FailedPrecondition(build["error"]["message"], build_id=build_id) from None


async def all_pages(
    http: Http, path: str, query: Sequence[tuple[str, str]] = (), limit: int | None = None
) -> list[Any]:
    items: list[Any] = []
    cursor: list[tuple[str, str]] = []
    while True:
        page = await http.call(
            "GET", f"{path}?{query_of([('limit', str(min(limit or 1000, 1000))), *query, *cursor])}"
        )
        items += page["data"]
        if not page["next_cursor"] or (limit is not None and len(items) >= limit):
            return items[:limit]
        cursor = [("cursor", page["next_cursor"])]


async def wait(http: Http, accepted: dict[str, Any]) -> dict[str, Any]:
    """Returns an operation's result. Like the operation, it goes on through a restart of the server."""
    operation, deadline = accepted.get("operation"), None
    while not operation or not operation["completed_at"]:
        try:
            prefer = _SOON if (on_queued := ON_QUEUED.get()) else {"Prefer": "wait=30"}
            operation = await http.call("GET", f"/v1/operations/{accepted['operation_id']}", headers=prefer)
            deadline = None
            if on_queued and operation["progress_message"].startswith(WAITING_FOR_ROOM):
                ON_QUEUED.set(None)
                on_queued(operation["progress_message"])
        except ServiceUnavailable:
            deadline = deadline or time.monotonic() + MAX_OUTAGE_S
            if time.monotonic() > deadline:
                raise
    if not operation["terminal_error"]:
        if warning := operation["result"].get("controller_response", {}).get("warning"):
            if on_warning := ON_WARNING.get():
                on_warning(warning)
            else:
                warnings.warn(warning, RuntimeWarning, stacklevel=1)
        return dict(operation["result"])
    error = SpaceError.from_json(operation["terminal_error"])
    if isinstance(error, CapacityUnavailable | Conflict | FailedPrecondition):
        raise error
    raise OperationFailed(error.message, **error.details)
