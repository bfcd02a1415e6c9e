"""Routes that pause, suspend, wake, stop, start, fork and roll back a sandbox."""

from typing import Annotated, ClassVar

from pydantic import Field

from space.api.abandonment import Abandonment
from space.api.dependencies import CurrentCaller, Idempotency, Lifecycle, Prefer, Sandboxes
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.schemas import responses
from space.api.schemas.fields import Body, Count, Duration, Metadata, SandboxName, SnapshotName, text_up_to
from space.model.durations import parse_duration

router = management_router("lifecycle")

_SANDBOX = "/sandboxes/{sandbox_id}"


class Start(Body):
    runtime: Annotated[str, text_up_to(64)] | None = Field(
        None, description="By default, the sandbox's last runtime."
    )


class Fork(Body):
    synonyms: ClassVar = {"n": "count", "copies": "count", "labels": "metadata"}
    unsupported = ("env", "network_policy", "resources", "queue_timeout")

    count: Count = 1
    name: SandboxName | None = Field(None, description="For the copy. Several get `NAME-1` and so on.")
    metadata: Metadata = Field({}, description="Merged into the parent's metadata.")


class Checkpoint(Body):
    synonyms: ClassVar = {"label": "name", "snapshot_name": "name"}

    name: SnapshotName | None = Field(
        None, description="Unique among the sandbox's snapshots. By default, it is generated."
    )
    temporary: bool = Field(False, description="If true, the snapshot is deleted with its sandbox.")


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
        False, description="Ignored: memory is restored too, so the sandbox always keeps running."
    )


class SetTimeout(Body):
    synonyms: ClassVar = {"idle_timeout": "timeout", "timeout_seconds": "timeout"}

    timeout: Duration


@router.post(f"{_SANDBOX}:pause", status_code=202)
async def pause_sandbox(
    lifecycle: Lifecycle, caller: CurrentCaller, sandbox_id: str, idempotency: Idempotency, prefer: Prefer
) -> responses.Accepted:
    """Freeze a sandbox in its host's memory. This is quick, but does not survive the host."""
    return await prefer.accepted(await lifecycle.pause(caller, sandbox_id, idempotency.key()))


@router.post(f"{_SANDBOX}:suspend", status_code=202)
async def suspend_sandbox(
    lifecycle: Lifecycle, caller: CurrentCaller, sandbox_id: str, idempotency: Idempotency, prefer: Prefer
) -> responses.Accepted:
    """Save a sandbox's memory and disk to the object store, and free its host's resources."""
    return await prefer.accepted(await lifecycle.suspend(caller, sandbox_id, idempotency.key()))


@router.post(f"{_SANDBOX}:wake", status_code=202)
@router.post(f"{_SANDBOX}:resume", status_code=202, include_in_schema=False)
@router.post(f"{_SANDBOX}:restore", status_code=202, include_in_schema=False)
async def wake_sandbox(
    lifecycle: Lifecycle, caller: CurrentCaller, sandbox_id: str, idempotency: Idempotency, prefer: Prefer
) -> responses.Accepted:
    """Resume a paused or suspended sandbox."""
    return await prefer.accepted(await lifecycle.wake(caller, sandbox_id, idempotency.key()))


@router.post(f"{_SANDBOX}:stop", status_code=202, openapi_extra=INCUBATING)
async def stop_sandbox(
    lifecycle: Lifecycle, caller: CurrentCaller, sandbox_id: str, idempotency: Idempotency, prefer: Prefer
) -> responses.Accepted:
    """End a sandbox's processes, save its disk and volumes to the object store, and free its host."""
    return await prefer.accepted(await lifecycle.stop(caller, sandbox_id, idempotency.key()))


@router.post(f"{_SANDBOX}:start", status_code=202, openapi_extra=INCUBATING)
async def start_sandbox(
    lifecycle: Lifecycle,
    caller: CurrentCaller,
    sandbox_id: str,
    idempotency: Idempotency,
    prefer: Prefer,
    body: Start | None = None,
) -> responses.Accepted:
    """Boot a stopped, failed or suspended sandbox from its disk, in its requested size, with no processes."""
    key = idempotency.key(body := body or Start())
    return await prefer.accepted(await lifecycle.start(caller, sandbox_id, body.runtime, key))


@router.post(f"{_SANDBOX}:fork", status_code=202, openapi_extra=INCUBATING)
async def fork_sandbox(
    sandboxes: Sandboxes,
    caller: CurrentCaller,
    sandbox_id: str,
    idempotency: Idempotency,
    prefer: Prefer,
    abandonment: Abandonment,
    body: Fork | None = None,
) -> responses.Accepted:
    """Create running copies of a sandbox, with its memory and processes. Either all start, or none."""
    key = idempotency.key(body := body or Fork())
    operation = await sandboxes.fork(caller, sandbox_id, body.count, body.metadata, key, name=body.name)
    return await abandonment.watch(key, [operation], prefer.accepted(operation))


@router.post(f"{_SANDBOX}:checkpoint", status_code=202, openapi_extra=INCUBATING)
async def checkpoint_sandbox(
    lifecycle: Lifecycle,
    caller: CurrentCaller,
    sandbox_id: str,
    idempotency: Idempotency,
    prefer: Prefer,
    body: Checkpoint | None = None,
) -> responses.Accepted:
    """Save a named snapshot, which is kept until it is deleted. The sandbox keeps running."""
    key = idempotency.key(body := body or Checkpoint())
    operation = await lifecycle.checkpoint(caller, sandbox_id, body.name, key, is_temporary=body.temporary)
    return await prefer.accepted(operation)


@router.post(f"{_SANDBOX}:rollback", status_code=202, openapi_extra=INCUBATING)
async def rollback_sandbox(
    lifecycle: Lifecycle,
    caller: CurrentCaller,
    sandbox_id: str,
    body: Rollback,
    idempotency: Idempotency,
    prefer: Prefer,
) -> responses.Accepted:
    """Restore a sandbox to one of its snapshots. Everything since that snapshot is lost."""
    key = idempotency.key(body)
    return await prefer.accepted(await lifecycle.rollback(caller, sandbox_id, body.snapshot_name, key))


@router.post(f"{_SANDBOX}:set_timeout", openapi_extra=INCUBATING)
async def set_timeout(
    lifecycle: Lifecycle, caller: CurrentCaller, sandbox_id: str, body: SetTimeout, idempotency: Idempotency
) -> responses.Timeout:
    """Set the idle timeout, which counts from now."""
    seconds, key = parse_duration(body.timeout), idempotency.key(body)
    sandbox = responses.Sandbox.of(await lifecycle.set_idle_timeout(caller, sandbox_id, seconds, key))
    return responses.Timeout(
        sandbox_id=sandbox.id, idle_timeout=sandbox.idle_timeout, expires_at=sandbox.expires_at
    )
