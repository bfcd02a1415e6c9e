"""Routes that read, change and end sandboxes."""

import secrets
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import Query, Response
from pydantic import AwareDatetime, Field

from space.api.context import Managing, RequestContext
from space.api.e2b.addresses import own_id
from space.api.e2b.management import network, responses, template_names
from space.api.e2b.management.creation import DEFAULT_TIMEOUT_S, Retention
from space.api.e2b.management.routing import Json, Paged, management_router, succeeded
from space.api.e2b.requests import E2bBody, Seconds, unsupported
from space.api.schemas.fields import size_of, text_up_to
from space.control.db import operations, sandboxes
from space.control.records.e2b import E2bEgress, E2bPause
from space.control.records.sandboxes import SandboxRecord
from space.control.services import lifecycle
from space.model import limits
from space.model.errors import Conflict, InvalidRequest, ServiceUnavailable, SpaceError
from space.model.ids import IdKind
from space.model.lifecycle import DORMANT, TRANSITIONS, OperationKind, State
from space.rpc.agent.calls import Interrupted

router = management_router()

_SANDBOX = "/sandboxes/{sandbox_id}"
_ATTEMPTS = 5
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
_PRESENT = [state for states in responses.STATES.values() for state in states]


class TimeoutRequest(E2bBody):
    timeout: Seconds


class Connect(E2bBody):
    timeout: Seconds = DEFAULT_TIMEOUT_S
    memory: bool = True
    cpu_count: int | None = None
    memory_mb: int | None = None


class Pause(E2bBody):
    memory: bool = True
    require_healthy_guest: bool = False
    """A suspension always does."""


class PausedRetention(E2bBody):
    paused_retention_seconds: Retention | None = None


class NetworkUpdate(network.OutboundOptions):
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
    wanted = [name for listed in state or responses.STATES for name in listed.split(",")]
    if set(wanted) - responses.STATES.keys():
        raise InvalidRequest("state must be running or paused")
    name, _, tag = (template or "").partition(":")
    async with context.plane.database.connection() as connection:
        rows = await sandboxes.list_page_for_e2b(
            connection,
            context.caller,
            last_id=pages.last_id,
            limit=pages.to_fetch,
            oldest_first=order == "asc",
            states=[each for name in wanted for each in responses.STATES[name]],
            metadata=_pairs(metadata),
            since=since and max(min(since, _LATEST), _EARLIEST),
            templates=[template, f"{name}:{template_names.swapped(tag)}"] if template else None,
        )
    return pages.reply(rows, lambda sandbox: sandbox.id, responses.listed)


@router.get(_SANDBOX)
async def get_sandbox(context: Managing, sandbox_id: str) -> Json:
    return responses.detail(context, await present(context, sandbox_id))


@router.delete(_SANDBOX, status_code=204)
async def kill_sandbox(context: Managing, sandbox_id: str) -> None:
    request = context.lifecycle_request(own_id(IdKind.SANDBOX, sandbox_id), None)
    await succeeded(context.plane, await request.submit(OperationKind.DELETE))


@router.post(f"{_SANDBOX}/timeout", status_code=204)
async def set_timeout(context: Managing, sandbox_id: str, body: TimeoutRequest) -> None:
    await context.lifecycle_request(own_id(IdKind.SANDBOX, sandbox_id), None).renew(body.timeout)


@router.put(f"{_SANDBOX}/paused-retention", status_code=204)
async def set_retention(context: Managing, sandbox_id: str, body: PausedRetention) -> None:
    await context.lifecycle_request((await present(context, sandbox_id)).id, None).retain(
        body.paused_retention_seconds
    )


@router.post(f"{_SANDBOX}/pause", status_code=204)
async def pause_sandbox(context: Managing, sandbox_id: str, body: Pause | None = None) -> None:
    sandbox = await present(context, sandbox_id)
    deadline = sandbox.deadline
    if sandbox.state == State.SUSPENDED and not (deadline and deadline.runs_on):
        raise Conflict("the sandbox is already paused")
    try:
        memory = (body or Pause()).memory
        operation = await context.lifecycle_request(sandbox.id, None).submit(
            OperationKind.SUSPEND, needs_processes=memory
        )
        paused = E2bPause(operation.snapshot_id, memory)
        async with context.plane.database.connection() as connection:
            await sandboxes.update_e2b(connection, sandbox.id, paused)
        await succeeded(context.plane, operation)
    except Conflict as error:  # The SDKs would take a 409 for "already paused".
        raise InvalidRequest(error.message) from None


@router.post(f"{_SANDBOX}/connect")
@router.post(f"/v2{_SANDBOX}/connect")
async def connect(
    context: Managing, sandbox_id: str, response: Response, body: Connect | None = None
) -> Json:
    body = body or Connect()
    for _ in range(_ATTEMPTS):
        sandbox = await _at_rest(context, sandbox_id)
        if is_dormant := sandbox.state in DORMANT:
            await _resume(context, sandbox, body)
            response.status_code = 201
        with suppress(Conflict):  # Its timeout has come between.
            if sandbox.deadline:
                await context.lifecycle_request(sandbox.id, None).renew(
                    body.timeout, only_later=not is_dormant
                )
            return await responses.opened(context, sandbox)
    raise ServiceUnavailable("the sandbox keeps being paused")


@router.put(f"{_SANDBOX}/network", status_code=204)
async def update_network(context: Managing, sandbox_id: str, body: NetworkUpdate) -> None:
    plane, sandbox = context.plane, await present(context, sandbox_id)
    egress = await network.egress_of(context, body, body.allow_internet_access, secrets.token_hex(8), sandbox)
    kept = E2bEgress(body.allow_internet_access, body.shown())
    await network.store_values(plane, sandbox, egress.values)
    try:
        operation = await context.lifecycle_request(sandbox.id, None).update(
            lifecycle.SandboxUpdate(None, egress.policy, None, kept)
        )
    except SpaceError:
        await network.forget_values(plane, sandbox, list(egress.values))
        raise
    await network.forget_values(plane, sandbox)
    await succeeded(plane, operation)
    await network.bind_secrets(context, sandbox, egress)


@router.get(f"{_SANDBOX}/metrics")
async def get_metrics(
    context: Managing, sandbox_id: str, start: int = 0, end: int | None = None
) -> list[Json]:
    sandbox, samples = await present(context, sandbox_id), []
    if sandbox.state == State.RUNNING:
        with suppress(Interrupted):
            samples = await context.plane.fleet.agent(sandbox.id).usage()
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


async def present(context: RequestContext, sandbox_id: str) -> SandboxRecord:
    """To these SDKs, one that has stopped or failed is gone."""
    sandbox = await context.sandbox(own_id(IdKind.SANDBOX, sandbox_id))
    sandbox.require(*_PRESENT)
    return sandbox


async def _at_rest(context: RequestContext, sandbox_id: str) -> SandboxRecord:
    """Once the operations that change its state have ended."""
    sandbox = await present(context, sandbox_id)
    async with context.plane.database.connection() as connection:
        ahead = await operations.list_unfinished(connection, sandbox.id)
    if moves := [each for each in ahead if TRANSITIONS[each.kind].target]:
        await context.plane.notifications.wait(moves[-1], limits.MAX_WAIT_S)
    return await present(context, sandbox_id)


async def _resume(context: RequestContext, sandbox: SandboxRecord, body: Connect) -> None:
    if body.cpu_count not in (None, sandbox.vcpu) or body.memory_mb not in (None, sandbox.memory_mib):
        raise unsupported("resuming with another cpuCount or memoryMB")
    request = context.lifecycle_request(sandbox.id, None)
    reboots = sandbox.state == State.SUSPENDED and not (body.memory and responses.has_memory(sandbox))
    await succeeded(
        context.plane, await (request.start(None) if reboots else request.submit(OperationKind.WAKE))
    )
    with suppress(SpaceError):  # After a reboot, its metrics begin again.
        await context.plane.fleet.agent(sandbox.id).usage()


def _pairs(text: str) -> list[tuple[str, str]]:
    """The SDKs quote each part, make a form of those, and put that in the query."""
    try:
        form = parse_qsl(text, keep_blank_values=True, max_num_fields=limits.MAX_METADATA_ENTRIES)
        pairs = [(unquote(key), unquote(value)) for key, value in form]
        size_of("".join(key + value for key, value in pairs), "it", limits.MAX_METADATA_BYTES)
    except ValueError as error:
        raise InvalidRequest(f"metadata: {error}") from None
    return pairs
