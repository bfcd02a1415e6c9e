"""Routes that read, change and end sandboxes."""

import time
from contextlib import suppress
from datetime import UTC, datetime
from secrets import token_hex
from typing import Annotated, Literal
from urllib.parse import parse_qsl, unquote

from fastapi import Query, Response
from pydantic import AwareDatetime, Field

from space.api.dependencies import (
    CurrentCaller,
    CurrentSettings,
    Guests,
    Lifecycle,
    Operations,
    Sandboxes,
    Secrets,
)
from space.api.e2b.addresses import native_id
from space.api.e2b.management import network, responses, template_names
from space.api.e2b.management.creation import DEFAULT_TIMEOUT_S, Retention
from space.api.e2b.management.network import Planner
from space.api.e2b.management.responses import Presenter
from space.api.e2b.management.routing import Json, Paged, management_router
from space.api.e2b.requests import E2bBody, Seconds, unsupported
from space.api.schemas.fields import size_of, text_up_to
from space.control.records.callers import Caller
from space.control.records.e2b import E2bEgress, E2bPause
from space.control.records.operations import OperationRecord
from space.control.records.sandboxes import SandboxFilter, SandboxRecord
from space.control.services.lifecycle import LifecycleService, SandboxUpdate
from space.control.services.sandboxes import SandboxService
from space.model import limits
from space.model.errors import Conflict, InvalidRequest, ServiceUnavailable, SpaceError
from space.model.ids import IdKind
from space.model.lifecycle import DORMANT, State

router = management_router()

_SANDBOX = "/sandboxes/{sandbox_id}"
_ATTEMPTS = 5
_EARLIEST, _LATEST = datetime(1970, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
_LIVE_STATES = [state for states in responses.STATES.values() for state in states]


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
    """Ignored: a suspension always requires that."""


class PausedRetention(E2bBody):
    paused_retention_seconds: Retention | None = None


class NetworkUpdate(network.OutboundOptions):
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")


@router.get("/v2/sandboxes")
async def list_sandboxes(
    sandboxes: Sandboxes,
    caller: CurrentCaller,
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
    sandbox_filter = SandboxFilter(
        states=[each for name in wanted for each in responses.STATES[name]],
        metadata=_parse_metadata(metadata),
        since=since and max(min(since, _LATEST), _EARLIEST),
        templates=[template, f"{name}:{template_names.translate_tag(tag)}"] if template else None,
        is_oldest_first=order == "asc",
    )
    rows = await sandboxes.list_page_for_e2b(caller, pages, sandbox_filter)
    return pages.reply(rows, lambda sandbox: sandbox.id, responses.summary)


@router.get(_SANDBOX)
async def get_sandbox(
    presenter: Presenter, sandboxes: Sandboxes, caller: CurrentCaller, sandbox_id: str
) -> Json:
    return presenter.detail(await get_live(sandboxes, caller, sandbox_id))


@router.delete(_SANDBOX, status_code=204)
async def kill_sandbox(
    lifecycle: Lifecycle, operations: Operations, caller: CurrentCaller, sandbox_id: str
) -> None:
    await operations.wait_succeeded(await lifecycle.delete(caller, native_id(IdKind.SANDBOX, sandbox_id)))


@router.post(f"{_SANDBOX}/timeout", status_code=204)
async def set_timeout(
    lifecycle: Lifecycle, caller: CurrentCaller, sandbox_id: str, body: TimeoutRequest
) -> None:
    await lifecycle.set_deadline(caller, native_id(IdKind.SANDBOX, sandbox_id), body.timeout)


@router.put(f"{_SANDBOX}/paused-retention", status_code=204)
async def set_retention(
    sandboxes: Sandboxes, lifecycle: Lifecycle, caller: CurrentCaller, sandbox_id: str, body: PausedRetention
) -> None:
    sandbox = await get_live(sandboxes, caller, sandbox_id)
    await lifecycle.set_retention(caller, sandbox.id, body.paused_retention_seconds)


@router.post(f"{_SANDBOX}/pause", status_code=204)
async def pause_sandbox(
    sandboxes: Sandboxes,
    lifecycle: Lifecycle,
    operations: Operations,
    caller: CurrentCaller,
    sandbox_id: str,
    body: Pause | None = None,
) -> None:
    sandbox = await get_live(sandboxes, caller, sandbox_id)
    deadline = sandbox.deadline
    if sandbox.apparent_state == State.SUSPENDED and not (deadline and deadline.runs_on):
        raise Conflict("the sandbox is already paused")
    try:
        memory = (body or Pause()).memory
        operation = await lifecycle.suspend(caller, sandbox.id, None, needs_processes=memory)
        paused = E2bPause(operation.snapshot_id, memory)
        await sandboxes.update_e2b(sandbox.id, paused)
        await operations.wait_succeeded(operation)
    except Conflict as error:  # The SDKs would take a 409 for "already paused".
        raise InvalidRequest(error.message) from None


@router.post(f"{_SANDBOX}/connect")
@router.post(f"/v2{_SANDBOX}/connect")
async def connect(
    presenter: Presenter,
    sandboxes: Sandboxes,
    lifecycle: Lifecycle,
    operations: Operations,
    guests: Guests,
    caller: CurrentCaller,
    settings: CurrentSettings,
    sandbox_id: str,
    response: Response,
    body: Connect | None = None,
) -> Json:
    body, queue_ends_at = body or Connect(), time.monotonic() + settings.e2b_queue_timeout_s
    for _ in range(_ATTEMPTS):
        if not (sandbox := await get_live(sandboxes, caller, sandbox_id)).memory_pressure:
            await operations.wait_settled(sandbox, max(0, queue_ends_at - time.monotonic()))
        sandbox = await get_live(sandboxes, caller, sandbox_id)
        if is_dormant := sandbox.apparent_state in DORMANT:
            left_s = max(0, queue_ends_at - time.monotonic())
            await operations.wait_succeeded(await _resume(lifecycle, caller, sandbox, body, left_s))
            await guests.start_sampling(sandbox.id)  # After a reboot, its metrics begin again.
            response.status_code = 201
        with suppress(Conflict):  # Its timeout has paused it meanwhile.
            if sandbox.deadline:
                await lifecycle.set_deadline(caller, sandbox.id, body.timeout, only_later=not is_dormant)
            return await presenter.with_tokens(sandbox)
    raise ServiceUnavailable("the sandbox keeps being paused")


@router.put(f"{_SANDBOX}/network", status_code=204)
async def update_network(
    planner: Planner,
    sandboxes: Sandboxes,
    lifecycle: Lifecycle,
    operations: Operations,
    secrets: Secrets,
    caller: CurrentCaller,
    sandbox_id: str,
    body: NetworkUpdate,
) -> None:
    sandbox = await get_live(sandboxes, caller, sandbox_id)
    setup = await planner.plan(body, body.allow_internet_access, token_hex(8), sandbox)
    change = SandboxUpdate(
        network_policy=setup.policy, e2b=E2bEgress(body.allow_internet_access, body.redacted())
    )
    await secrets.store_inline(sandbox, setup.inline, is_in_policy=False)
    try:
        operation = await lifecycle.update(caller, sandbox.id, change)
    except SpaceError:
        await secrets.delete_inline(sandbox.id, setup.inline)
        raise
    await secrets.delete_inline(sandbox.id, sandbox.secret_names)  # Those of the previous policy.
    await operations.wait_succeeded(operation)
    await secrets.bind_own(caller, sandbox, setup.policy, setup.named_secrets)


@router.get(f"{_SANDBOX}/metrics")
async def get_metrics(
    sandboxes: Sandboxes,
    guests: Guests,
    caller: CurrentCaller,
    sandbox_id: str,
    start: int = 0,
    end: int | None = None,
) -> list[Json]:
    sandbox = await get_live(sandboxes, caller, sandbox_id)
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
        for sample in await guests.usage(sandbox)
        if start <= int(sample.at) and (end is None or int(sample.at) <= end)
    ]


async def get_live(sandboxes: SandboxService, caller: Caller, sandbox_id: str) -> SandboxRecord:
    """Returns a running or paused sandbox. To these SDKs, one that has stopped or failed does not exist."""
    sandbox = await sandboxes.get(caller, native_id(IdKind.SANDBOX, sandbox_id))
    sandbox.require(*_LIVE_STATES)
    return sandbox


async def _resume(
    lifecycle: LifecycleService, caller: Caller, sandbox: SandboxRecord, body: Connect, queue_timeout_s: float
) -> OperationRecord:
    if body.cpu_count not in (None, sandbox.vcpu) or body.memory_mb not in (None, sandbox.memory_mib):
        raise unsupported("resuming with another cpuCount or memoryMB")
    if sandbox.state == State.SUSPENDED and not (body.memory and responses.has_memory(sandbox)):
        return await lifecycle.start(caller, sandbox.id, queue_timeout_s=queue_timeout_s)
    return await lifecycle.wake(caller, sandbox.id, queue_timeout_s=queue_timeout_s)


def _parse_metadata(text: str) -> list[tuple[str, str]]:
    """The SDKs quote each part, make a form of those, and put that in the query."""
    try:
        form = parse_qsl(text, keep_blank_values=True, max_num_fields=limits.MAX_METADATA_ENTRIES)
        pairs = [(unquote(key), unquote(value)) for key, value in form]
        size_of("".join(key + value for key, value in pairs), "it", limits.MAX_METADATA_BYTES)
    except ValueError as error:
        raise InvalidRequest(f"metadata: {error}") from None
    return pairs
