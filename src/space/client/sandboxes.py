"""The SDK's logic for sandboxes."""

import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta
from typing import Any
from urllib.parse import quote, urlencode

from space.client import build_log
from space.client.http import MAX_OUTAGE_S, Http, once
from space.client.values import Duration, Metadata, ProcessInfo, SandboxInfo, SandboxOptions
from space.model.errors import (
    CapacityUnavailable,
    Conflict,
    FailedPrecondition,
    NotFound,
    OperationFailed,
    ServiceUnavailable,
    SpaceError,
)
from space.model.template import DEFAULT_TEMPLATE

RESPOND_ASYNC = {"Prefer": "respond-async"}
ON_WARNING: ContextVar[Callable[[str], None] | None] = ContextVar("on_warning", default=None)
"""Takes the warnings of one task's operations. `warnings.catch_warnings` would take every task's."""

_DURATIONS = ("idle_timeout", "max_lifetime", "queue_timeout")
RESOURCES = ("vcpu", "memory_mib", "disk_mib")


def path_of(sandbox_id: str) -> str:
    return f"/v1/sandboxes/{quote(sandbox_id or '-', safe='')}"


def given(options: Mapping[str, object], known: frozenset[str]) -> dict[str, Any]:
    """Returns the options that were set. A misspelt one raises TypeError, as a misspelt argument would."""
    if unknown := options.keys() - known:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; there are {', '.join(sorted(known))}")
    return {
        name: dict(value) if isinstance(value, Mapping) else value
        for name, value in options.items()
        if value is not None
    }


def duration(length: Duration) -> str:
    if isinstance(length, str):
        return length
    return f"{length.total_seconds() if isinstance(length, timedelta) else length:.6f}s"


def logins_of(logins: Mapping[str, tuple[str, str]]) -> list[dict[str, str]]:
    return [{"registry": host, "username": user, "password": key} for host, (user, key) in logins.items()]


def body_of(template: str | None, options: SandboxOptions) -> dict[str, Any]:
    body = given(options, SandboxOptions.__optional_keys__)
    if template is None and not body.keys() & {"snapshot", "image"}:
        template = DEFAULT_TEMPLATE
    if template is not None:
        body["template"] = template
    if logins := body.pop("logins", None):
        body["logins"] = logins_of(logins)
    body.pop("on_build_log", None)
    if volumes := body.pop("volumes", None):
        body["volume_mounts"] = [
            {"volume": name, "mount": path, "permissions": how or "rw"}
            for path, (name, _, how) in ((path, text.partition(":")) for path, text in volumes.items())
        ]
    body["resources"] = {name: body.pop(name) for name in RESOURCES if name in body}
    return body | {name: duration(body[name]) for name in _DURATIONS if name in body}


def filters_of(metadata: Metadata | None) -> list[tuple[str, str]]:
    return [
        ("metadata", f"{key}={str(value).lower() if isinstance(value, bool) else value}")
        for key, value in (metadata or {}).items()
    ]


async def create(http: Http, template: str | None, options: SandboxOptions) -> str:
    """Returns the id of a running sandbox. If this fails or is interrupted, no sandbox is left behind."""
    body, key, accepted = body_of(template, options), once(), None
    try:
        accepted = await http.call("POST", "/v1/sandboxes", body, key)
        await show_build(http, accepted, options)
        await wait(http, accepted)
    except BaseException as error:
        if accepted or not isinstance(error, Exception):
            with suppress(SpaceError):
                # Interrupted before the reply, so only a replay can tell which sandbox is ours.
                accepted = accepted or await http.call(
                    "POST", "/v1/sandboxes", body, key | RESPOND_ASYNC, retry=False
                )
                await http.call("DELETE", path_of(accepted["sandbox_id"]), headers=RESPOND_ASYNC, retry=False)
        raise
    return str(accepted["sandbox_id"])


async def show_build(http: Http, accepted: dict[str, Any], options: SandboxOptions) -> None:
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


async def delete(http: Http, sandbox_id: str, *, missing_ok: bool) -> None:
    try:
        await wait(http, await http.call("DELETE", path_of(sandbox_id), headers=once()))
    except NotFound:
        if not missing_ok:
            raise


async def info(http: Http, sandbox_id: str) -> SandboxInfo:
    return SandboxInfo.from_json(await http.call("GET", path_of(sandbox_id)))


async def matching(
    http: Http, state: str | Sequence[str] | None, metadata: Metadata | None
) -> list[SandboxInfo]:
    query = [("state", name) for name in ([state] if isinstance(state, str) else state or ())]
    query += filters_of(metadata)
    return [SandboxInfo.from_json(item) for item in await all_pages(http, "/v1/sandboxes", query)]


async def processes(http: Http, sandbox_id: str) -> list[ProcessInfo]:
    return [
        ProcessInfo.from_json(item) for item in await all_pages(http, f"{path_of(sandbox_id)}/processes", [])
    ]


async def all_pages(
    http: Http, path: str, query: list[tuple[str, str]], limit: int | None = None
) -> list[Any]:
    items: list[Any] = []
    cursor: list[tuple[str, str]] = []
    while True:
        page = await http.call(
            "GET", f"{path}?{urlencode([('limit', str(min(limit or 1000, 1000))), *query, *cursor])}"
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
            operation = await http.call(
                "GET", f"/v1/operations/{accepted['operation_id']}", headers={"Prefer": "wait=30"}
            )
            deadline = None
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
