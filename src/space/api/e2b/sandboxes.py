"""Routes that read, change and end sandboxes."""

import secrets
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import Query, Response
from pydantic import AwareDatetime, Field

from space.api.context import Context, Managing
from space.api.e2b import caretakers, names, network, views
from space.api.e2b.addresses import own_id
from space.api.e2b.bodies import Body, Seconds, unsupported
from space.api.e2b.creation import DEFAULT_TIMEOUT_S, Retention
from space.api.e2b.management import Json, Paged, management_router, succeeded
from space.api.fields import size_of, text_up_to
from space.builds.site import METADATA_KEY as BUILD_KEY
from space.control import changes, operations, sandboxes
from space.control.sandboxes import Sandbox
from space.model import limits
from space.model.errors import Conflict, InvalidRequest, SpaceError
from space.model.ids import Kind
from space.model.lifecycle import DORMANT, OperationKind, State
from space.rpc.calls import Interrupted

router = management_router()

_SANDBOX = "/sandboxes/{sandbox_id}"
_PRESENT = [state for states in views.STATES.values() for state in states]


class Timeout(Body):
    timeout: Seconds


class Connect(Body):
    timeout: Seconds = DEFAULT_TIMEOUT_S
    memory: bool = True
    cpu_count: int | None = None
    memory_mb: int | None = None


class Pause(Body):
    memory: bool = True
    require_healthy_guest: bool = False
    """A suspension always does."""


class PausedRetention(Body):
    paused_retention_seconds: Retention | None = None


class NetworkUpdate(network.Outward):
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")


@router.get("/v2/sandboxes")
async def list_sandboxes(
    context: Managing,
    pages: Paged,
    state: Annotated[list[str] | None, Query()] = None,
    metadata: str = "",
    order: Literal["asc", "desc"] = "desc",
    since: Annotated[AwareDatetime | None, Query(alias="startedAfter")] = None,
    template: Annotated[Annotated[str, text_up_to(512)] | None, Query()] = None,
) -> Response:
    wanted = [name for listed in state or views.STATES for name in listed.split(",")]
    if set(wanted) - views.STATES.keys():
        raise InvalidRequest("state must be running or paused")
    name, _, tag = (template or "").partition(":")
    async with context.plane.database.connection() as connection:
        rows = await sandboxes.wanted(
            connection,
            context.caller.organization_id,
            beyond=pages.last_id,
            limit=pages.to_fetch,
            oldest_first=order == "asc",
            states=[each for name in wanted for each in views.STATES[name]],
            metadata=_pairs(metadata),
            without_metadata=(BUILD_KEY, caretakers.METADATA_KEY),
            since=since,
            template=f"{name}:{names.swapped(tag)}" if tag else name or None,
        )
    return pages.reply(rows, lambda sandbox: sandbox.id, views.listed)


@router.get(_SANDBOX)
async def get_sandbox(context: Managing, sandbox_id: str) -> Json:
    return views.detail(context, await present(context, sandbox_id))


@router.delete(_SANDBOX, status_code=204)
async def kill_sandbox(context: Managing, sandbox_id: str) -> None:
    asking = context.asking(own_id(Kind.SANDBOX, sandbox_id), None)
    await succeeded(context.plane, await asking.plain(OperationKind.DELETE))


@router.post(f"{_SANDBOX}/timeout", status_code=204)
async def set_timeout(context: Managing, sandbox_id: str, body: Timeout) -> None:
    await context.asking(own_id(Kind.SANDBOX, sandbox_id), None).renew(body.timeout)


@router.put(f"{_SANDBOX}/paused-retention", status_code=204)
async def set_retention(context: Managing, sandbox_id: str, body: PausedRetention) -> None:
    await context.asking((await present(context, sandbox_id)).id, None).retain(body.paused_retention_seconds)


@router.post(f"{_SANDBOX}/pause", status_code=204)
async def pause_sandbox(context: Managing, sandbox_id: str, body: Pause | None = None) -> None:
    sandbox = await present(context, sandbox_id)
    if sandbox.state == State.SUSPENDED:
        raise Conflict("the sandbox is already paused")
    await _note_pause(context, sandbox, (body or Pause()).memory)
    try:
        await succeeded(context.plane, await context.asking(sandbox.id, None).plain(OperationKind.SUSPEND))
    except SpaceError as error:
        await _note_pause(context, sandbox, None)
        # The SDKs would take a 409 for "already paused".
        raise InvalidRequest(error.message) if isinstance(error, Conflict) else error from None


@router.post(f"{_SANDBOX}/connect")
@router.post(f"/v2{_SANDBOX}/connect")
async def connect(
    context: Managing, sandbox_id: str, response: Response, body: Connect | None = None
) -> Json:
    sandbox, body = await present(context, sandbox_id), body or Connect()
    asking = context.asking(sandbox.id, None)
    async with context.plane.database.connection() as connection:
        ahead = await operations.unfinished(connection, sandbox.id)
    if is_dormant := (state := operations.projected(sandbox, ahead)) in DORMANT:
        if body.cpu_count not in (None, sandbox.vcpu) or body.memory_mb not in (None, sandbox.memory_mib):
            raise unsupported("resuming with another cpuCount or memoryMB")
        reboots = state == State.SUSPENDED and not (body.memory and views.has_memory(sandbox))
        ahead.append(await (asking.start(None) if reboots else asking.plain(OperationKind.WAKE)))
        response.status_code = 201
    if ahead and (is_dormant or sandbox.state != State.RUNNING):
        await succeeded(context.plane, ahead[-1])
        await _note_pause(context, sandbox, None)
        with suppress(SpaceError):  # After a reboot, its metrics begin again.
            await context.plane.substrate.agent(sandbox.id).usage()
    if sandbox.term:
        await asking.renew(body.timeout, only_later=not is_dormant)
    return await views.opened(context, sandbox)


@router.put(f"{_SANDBOX}/network", status_code=204)
async def update_network(context: Managing, sandbox_id: str, body: NetworkUpdate) -> None:
    plane, sandbox = context.plane, await present(context, sandbox_id)
    egress = network.Egress.of(body, body.allow_internet_access, plane.bounds, secrets.token_hex(8))
    kept = {"has_internet": body.allow_internet_access, "outward": body.shown()}
    await network.store_values(plane, sandbox, egress.values)
    try:
        operation = await context.asking(sandbox.id, None).update(
            changes.Change(None, egress.policy, None, kept)
        )
    except SpaceError:
        await network.forget_values(plane, sandbox, list(egress.values))
        raise
    await network.forget_values(plane, sandbox)
    await succeeded(plane, operation)


@router.get(f"{_SANDBOX}/metrics")
async def get_metrics(
    context: Managing, sandbox_id: str, start: int = 0, end: int | None = None
) -> list[Json]:
    sandbox, samples = await present(context, sandbox_id), []
    if sandbox.state == State.RUNNING:
        with suppress(Interrupted):
            samples = await context.plane.substrate.agent(sandbox.id).usage()
    return [
        {
            "timestamp": datetime.fromtimestamp(int(sample.at), UTC).isoformat(),
            "timestampUnix": int(sample.at),
            "cpuCount": sandbox.vcpu,
            "cpuUsedPct": round(min(sample.busy_cpus / sandbox.vcpu, 1) * 100, 2),
            "memUsed": sample.used_memory_bytes,
            "memTotal": sample.memory_bytes,
            "memCache": sample.cache_bytes,
            "diskUsed": sample.used_disk_bytes,
            "diskTotal": sandbox.disk_mib * limits.MIB,
        }
        for sample in samples
        if start <= int(sample.at) and (end is None or int(sample.at) <= end)
    ]


async def present(context: Context, sandbox_id: str) -> Sandbox:
    """To these SDKs, one that has stopped or failed is gone."""
    sandbox = await context.sandbox(own_id(Kind.SANDBOX, sandbox_id))
    sandbox.require(*_PRESENT)
    return sandbox


async def _note_pause(context: Context, sandbox: Sandbox, has_memory: bool | None) -> None:
    async with context.plane.database.connection() as connection:
        await sandboxes.set_e2b(connection, sandbox.id, {"version": 1, "paused_with_memory": has_memory})


def _pairs(text: str) -> list[tuple[str, str]]:
    """The SDKs quote each part, make a form of those, and put that in the query."""
    try:
        form = parse_qsl(text, keep_blank_values=True, max_num_fields=limits.MAX_METADATA_ENTRIES)
        pairs = [(unquote(key), unquote(value)) for key, value in form]
        size_of("".join(key + value for key, value in pairs), "it", limits.MAX_METADATA_BYTES)
    except ValueError as error:
        raise InvalidRequest(f"metadata: {error}") from None
    return pairs
