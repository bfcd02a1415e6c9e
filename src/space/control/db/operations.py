"""Queries for operations."""

from dataclasses import replace

from space.control.db import quotas, sandboxes, snapshots, sql
from space.control.db.database import Connection
from space.control.db.filters import LAST_ID, scope
from space.control.db.sql import RowMapper
from space.control.records.callers import Caller
from space.control.records.operations import (
    SNAPSHOTTING_KINDS,
    OperationArguments,
    OperationRecord,
    projected_state,
)
from space.control.records.sandboxes import SandboxRecord
from space.model import lifecycle, limits
from space.model.errors import NotFound, RateLimited
from space.model.ids import IdKind
from space.model.lifecycle import TRANSITIONS, WITHOUT_MACHINE, OperationKind, OperationState, State
from space.model.tenancy import Quota
from space.telemetry import tracing

OPERATION = RowMapper(OperationRecord, "operations")

_SELECT = f"SELECT {OPERATION.columns} FROM operations"
_IN_SCOPE = """organization_id = $organization_id AND (
    $only_project::uuid IS NULL
    OR (SELECT project_id FROM sandboxes WHERE sandboxes.id = sandbox_id) = $only_project
)"""
_TRACE_KEYS = ("request_id", "traceparent")


async def get(connection: Connection, caller: Caller, operation_id: str) -> OperationRecord:
    query = f"{_SELECT} WHERE {_IN_SCOPE} AND id = $id"
    if not (operation := await OPERATION.fetch_optional(connection, query, id=operation_id, **scope(caller))):
        raise NotFound(f"there is no operation {operation_id}")
    return operation


async def reload(connection: Connection, operation: OperationRecord) -> OperationRecord:
    query = f"{_SELECT} WHERE id = $id"
    if not (current := await OPERATION.fetch_optional(connection, query, id=operation.id)):
        raise NotFound(f"there is no operation {operation.id}")
    return current


async def list_page(
    connection: Connection,
    caller: Caller,
    *,
    sandbox_id: str | None,
    kind: OperationKind | None,
    before: str | None,
    limit: int,
) -> list[OperationRecord]:
    # Each combination of filters is a statement of its own, so that each can use its own index.
    query = f"""
        {_SELECT} WHERE {_IN_SCOPE} AND {"sandbox_id = $sandbox_id" if sandbox_id else "true"}
          AND {"kind = $kind" if kind else "true"} AND id < $before
        ORDER BY id DESC LIMIT $limit
    """
    return await OPERATION.fetch_all(
        connection,
        query,
        sandbox_id=sandbox_id,
        kind=kind,
        before=before or LAST_ID,
        limit=limit,
        **scope(caller),
    )


async def list_batch(connection: Connection, batch_id: str | None) -> list[OperationRecord]:
    return await OPERATION.fetch_all(
        connection, f"{_SELECT} WHERE batch_id = $id ORDER BY position", id=batch_id
    )


async def list_unfinished(connection: Connection, sandbox_id: str) -> list[OperationRecord]:
    query = f"{_SELECT} WHERE sandbox_id = $sandbox_id AND completed_at IS NULL ORDER BY position"
    return await OPERATION.fetch_all(connection, query, sandbox_id=sandbox_id)


async def summarize_unfinished(connection: Connection) -> dict[OperationState, tuple[int, float]]:
    """Returns, for each state, the number of operations and the age of the oldest in seconds."""
    query = """
        SELECT state, count(*), extract(epoch FROM now() - min(created_at))::float
        FROM operations WHERE completed_at IS NULL GROUP BY 1
    """
    return {OperationState(row[0]): (row[1], row[2]) for row in await sql.fetch_rows(connection, query)}


async def was_evacuated(connection: Connection, sandbox_id: str) -> bool:
    """Whether a drain or an eviction, and not its owner or its policy, took the sandbox out of `running`."""
    query = """
        SELECT arguments ->> 'cause' IN ('drain', 'eviction') AND coalesce(from_state = 'running', true)
        FROM operations WHERE sandbox_id = $sandbox_id AND kind = ANY ($kinds) AND state <> 'failed'
        ORDER BY position DESC LIMIT 1
    """
    kinds = [OperationKind.SUSPEND, OperationKind.PAUSE]
    return await sql.fetch_bool(connection, query, sandbox_id=sandbox_id, kinds=kinds)


async def enqueue(
    connection: Connection,
    sandbox: SandboxRecord,
    kind: OperationKind,
    arguments: OperationArguments | None = None,
    *,
    operation_id: str | None = None,
    snapshot_id: str | None = None,
    snapshot_name: str | None = None,
    batch_id: str | None = None,
) -> OperationRecord:
    """Queues an operation, if it is legal after the pending ones. The caller has locked the sandbox."""
    grown = [Quota.STORAGE] if kind is OperationKind.CHECKPOINT else []
    if kind is OperationKind.DELETE:
        await sandboxes.update_desired_state(connection, sandbox.id, State.DELETED)
    else:
        pending = await list_unfinished(connection, sandbox.id)
        lifecycle.check(kind, state := projected_state(sandbox, pending), sandbox.id)
        if state in WITHOUT_MACHINE and TRANSITIONS[kind].target == State.RUNNING:
            grown += [Quota.VCPU, Quota.MEMORY]
        if len(pending) >= limits.MAX_UNFINISHED_OPERATIONS:
            raise RateLimited(
                f"the sandbox already has {limits.MAX_UNFINISHED_OPERATIONS} unfinished operations"
            )
    if kind in SNAPSHOTTING_KINDS:
        snapshot_id = await snapshots.insert(connection, sandbox, kind, snapshot_name)
    operation = await insert(
        connection,
        operation_id or IdKind.OPERATION.new(),
        sandbox,
        kind,
        OperationState.QUEUED,
        arguments,
        snapshot_id=snapshot_id,
        batch_id=batch_id,
    )
    if grown:
        await quotas.enforce(connection, sandbox.organization_id, *grown)
    return operation


async def enqueue_deletes(
    connection: Connection, sandbox_ids: list[str], batch_id: str | None = None
) -> list[OperationRecord]:
    """Locks the sandboxes, and queues their deletion as one batch. Needs a transaction."""
    batch_id = batch_id or IdKind.OPERATION.new()
    locked = await sandboxes.lock_all(connection, sandbox_ids)
    return [await enqueue(connection, sandbox, OperationKind.DELETE, batch_id=batch_id) for sandbox in locked]


async def cancel_deletion(connection: Connection, sandbox_id: str) -> None:
    """Keeps a sandbox whose delete has failed, unless another delete is queued."""
    if not await list_unfinished(connection, sandbox_id):
        await sandboxes.update_desired_state(connection, sandbox_id, State.RUNNING)


async def insert(
    connection: Connection,
    operation_id: str,
    sandbox: SandboxRecord,
    kind: OperationKind,
    state: OperationState,
    arguments: OperationArguments | None = None,
    *,
    snapshot_id: str | None = None,
    batch_id: str | None = None,
) -> OperationRecord:
    """The caller has locked the sandbox, so positions are in the order of commits."""
    if not batch_id:
        tracing.add_ids(operation_id=operation_id, sandbox_id=sandbox.id)
    # The trace is stored, since another process may run the operation, and much later.
    trace = {name: value for name, value in tracing.carrier().items() if name in _TRACE_KEYS}
    return await OPERATION.fetch_one(
        connection,
        f"""
        INSERT INTO operations
            (id, organization_id, sandbox_id, kind, state, arguments, snapshot_id, batch_id, started_at)
        VALUES (
            $id, $organization_id, $sandbox_id, $kind, $state, $arguments, $snapshot_id, $batch_id,
            CASE WHEN $state = 'running' THEN now() END
        ) RETURNING {OPERATION.columns}
        """,
        id=operation_id,
        organization_id=sandbox.organization_id,
        sandbox_id=sandbox.id,
        kind=kind,
        state=state,
        arguments=replace(arguments or OperationArguments(), trace=trace).encode(),
        snapshot_id=snapshot_id,
        batch_id=batch_id,
    )
