"""Routes that pause, suspend, wake, fork and roll back a sandbox."""

from typing import Annotated, ClassVar

from pydantic import Field

from space.api.context import IdempotencyHeader, Managing, Prefer, management_router
from space.api.openapi import INCUBATING
from space.api.schemas import responses
from space.api.schemas.fields import Body, Count, Duration, Metadata, SnapshotName, text_up_to
from space.control.services import creation
from space.model.durations import parse_duration
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind

router = management_router("lifecycle")

_SANDBOX = "/sandboxes/{sandbox_id}"


class Start(Body):
    runtime: Annotated[str, text_up_to(64)] | None = Field(
        None, description="By default, the one that it had."
    )


class Fork(Body):
    synonyms: ClassVar = {"n": "count", "copies": "count", "labels": "metadata"}
    unsupported = ("env", "network_policy", "resources", "queue_timeout")

    count: Count = 1
    metadata: Metadata = Field({}, description="Laid over the parent's.")


class Checkpoint(Body):
    synonyms: ClassVar = {"label": "name", "snapshot_name": "name"}

    name: SnapshotName | None = Field(
        None, description="Unique among the sandbox's snapshots. By default, one is made up."
    )
    temporary: bool = Field(False, description="With it, the snapshot is deleted once its sandbox is.")


class Rollback(Body):
    synonyms: ClassVar = {
        "name": "snapshot_name",
        "snapshot": "snapshot_name",
        "snapshot_id": "snapshot_name",
    }

    snapshot_name: Annotated[str, text_up_to(128)] = Field(
        description="The name or id of one of its snapshots."
    )
    auto_restart: bool = Field(
        False, description="Changes nothing: memory is restored too, so it always runs on."
    )


class SetTimeout(Body):
    synonyms: ClassVar = {"idle_timeout": "timeout", "timeout_seconds": "timeout"}

    timeout: Duration


@router.post(f"{_SANDBOX}:pause", status_code=202)
async def pause_sandbox(
    context: Managing, sandbox_id: str, idempotency_key: IdempotencyHeader = None, prefer: Prefer = None
) -> responses.Accepted:
    """Freeze a sandbox in the host's memory. That is quick, and not durable."""
    return await context.accepted(
        await context.lifecycle_request(sandbox_id, idempotency_key).submit(OperationKind.PAUSE), prefer
    )


@router.post(f"{_SANDBOX}:suspend", status_code=202)
async def suspend_sandbox(
    context: Managing, sandbox_id: str, idempotency_key: IdempotencyHeader = None, prefer: Prefer = None
) -> responses.Accepted:
    """Store a sandbox's memory and disk durably, and free its host."""
    return await context.accepted(
        await context.lifecycle_request(sandbox_id, idempotency_key).submit(OperationKind.SUSPEND), prefer
    )


@router.post(f"{_SANDBOX}:wake", status_code=202)
@router.post(f"{_SANDBOX}:resume", status_code=202, include_in_schema=False)
@router.post(f"{_SANDBOX}:restore", status_code=202, include_in_schema=False)
async def wake_sandbox(
    context: Managing, sandbox_id: str, idempotency_key: IdempotencyHeader = None, prefer: Prefer = None
) -> responses.Accepted:
    """Undo a pause or a suspend."""
    return await context.accepted(
        await context.lifecycle_request(sandbox_id, idempotency_key).submit(OperationKind.WAKE), prefer
    )


@router.post(f"{_SANDBOX}:start", status_code=202, openapi_extra=INCUBATING)
async def start_sandbox(
    context: Managing,
    sandbox_id: str,
    body: Start | None = None,
    idempotency_key: IdempotencyHeader = None,
    prefer: Prefer = None,
) -> responses.Accepted:
    """Boot a stopped, failed or suspended sandbox from its disk alone, in today's environment."""
    request = context.lifecycle_request(sandbox_id, idempotency_key, body := body or Start())
    return await context.accepted(await request.start(body.runtime), prefer)


@router.post(f"{_SANDBOX}:fork", status_code=202, openapi_extra=INCUBATING)
async def fork_sandbox(
    context: Managing,
    sandbox_id: str,
    body: Fork | None = None,
    idempotency_key: IdempotencyHeader = None,
    prefer: Prefer = None,
) -> responses.Accepted:
    """Make running copies of a sandbox, with its memory and processes. All of them come up, or none."""
    key = context.key(idempotency_key, body := body or Fork())
    sandbox_id = IdKind.SANDBOX.parse(sandbox_id, "sandbox_id")
    return await context.accepted(
        await creation.fork(context.plane, context.caller, sandbox_id, body.count, body.metadata, key), prefer
    )


@router.post(f"{_SANDBOX}:checkpoint", status_code=202, openapi_extra=INCUBATING)
async def checkpoint_sandbox(
    context: Managing,
    sandbox_id: str,
    body: Checkpoint | None = None,
    idempotency_key: IdempotencyHeader = None,
    prefer: Prefer = None,
) -> responses.Accepted:
    """Store a named snapshot, which stays until it is deleted. The sandbox goes on."""
    request = context.lifecycle_request(sandbox_id, idempotency_key, body := body or Checkpoint())
    operation = await request.submit(OperationKind.CHECKPOINT, body.name, is_temporary=body.temporary)
    return await context.accepted(operation, prefer)


@router.post(f"{_SANDBOX}:rollback", status_code=202, openapi_extra=INCUBATING)
async def rollback_sandbox(
    context: Managing,
    sandbox_id: str,
    body: Rollback,
    idempotency_key: IdempotencyHeader = None,
    prefer: Prefer = None,
) -> responses.Accepted:
    """Run a sandbox on from one of its snapshots. All that it has done since is lost."""
    return await context.accepted(
        await context.lifecycle_request(sandbox_id, idempotency_key, body).rollback(body.snapshot_name),
        prefer,
    )


@router.post(f"{_SANDBOX}:set_timeout", openapi_extra=INCUBATING)
async def set_timeout(
    context: Managing, sandbox_id: str, body: SetTimeout, idempotency_key: IdempotencyHeader = None
) -> responses.Timeout:
    """Set the idle timeout, which counts from now."""
    sandbox = responses.Sandbox.of(
        await context.lifecycle_request(sandbox_id, idempotency_key, body).set_timeout(
            parse_duration(body.timeout)
        )
    )
    return responses.Timeout(
        sandbox_id=sandbox.id, idle_timeout=sandbox.idle_timeout, expires_at=sandbox.expires_at
    )
