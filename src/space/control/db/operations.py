"""Queries for operations."""

from dataclasses import replace

from space.control.db import quotas, sandbox_names, sandboxes, snapshots, sql
from space.control.db.database import Connection
from space.control.db.sql import RowMapper
from space.control.records.callers import Caller, PageRequest
from space.control.records.operations import (
    SNAPSHOTTING_KINDS,
    NewOperation,
    OperationRecord,
    projected_state,
)
from space.control.records.sandboxes import SandboxRecord
from space.model import lifecycle, limits
from space.model.errors import NotFound, RateLimited
from space.model.ids import IdKind
from space.model.lifecycle import TRANSITIONS, WITHOUT_MACHINE, OperationKind, OperationState, State
from space.model.shape import ResourceRequest
from space.model.tenancy import Quota
from space.telemetry import tracing

OPERATION = RowMapper(OperationRecord, "operations")

_SELECT = f"SELECT {OPERATION.columns} FROM operations"
_IN_SCOPE = """organization_id = $caller.organization_id AND (
    $caller.only_project::uuid IS NULL
    OR (SELECT project_id FROM sandboxes WHERE sandboxes.id = sandbox_id) = $caller.only_project
)"""
_IS_A_USERS = "(SELECT helper_for IS NULL FROM sandboxes WHERE sandboxes.id = sandbox_id)"
_TRACE_KEYS = ("request_id", "traceparent")


async def get(connection: Connection, caller: Caller, operation_id: str) -> OperationRecord:
    query = f"{_SELECT} WHERE {_IN_SCOPE} AND id = $id"
    if not (operation := await OPERATION.fetch_optional(connection, query, id=operation_id, caller=caller)):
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
    page: PageRequest,
    sandbox_id: str | None,
    kind: OperationKind | None,
    *,
    includes_helpers: bool,
) -> list[OperationRecord]:
    # Each combination of filters is a statement of its own, so that each can use its own index.
    query = f"""
        {_SELECT} WHERE {_IN_SCOPE} AND {"sandbox_id = $id" if sandbox_id else "true"}
          AND {"kind = $kind" if kind else "true"} AND id < $page.before
          AND {"true" if includes_helpers else _IS_A_USERS}
        ORDER BY id DESC LIMIT $page.limit
    """
    return await OPERATION.fetch_all(connection, query, caller=caller, page=page, id=sandbox_id, kind=kind)


async def list_batch(connection: Connection, batch_id: str | None) -> list[OperationRecord]:
    query = f"{_SELECT} WHERE batch_id = $id ORDER BY position"
    return await OPERATION.fetch_all(connection, query, id=batch_id)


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


async def enqueue(connection: Connection, sandbox: SandboxRecord, new: NewOperation) -> OperationRecord:
    """Queues an operation, if it is legal after the pending ones. The caller has locked the sandbox."""
    kind = new.kind
    grown = [Quota.STORAGE] if kind is OperationKind.CHECKPOINT else []
    if kind is OperationKind.DELETE:
        await sandboxes.update_desired_state(connection, sandbox.id, State.DELETED)
    else:
        pending = await list_unfinished(connection, sandbox.id)
        lifecycle.check(kind, state := projected_state(sandbox, pending), sandbox.id)
        if size := await _size_after(connection, sandbox, new):
            new = replace(new, arguments=replace(new.arguments, size=size))
        if state in WITHOUT_MACHINE and TRANSITIONS[kind].target == State.RUNNING:
            grown += [Quota.VCPU, Quota.MEMORY]
        elif size:
            shape = size.applied_to(sandbox.spec.shape)
            grown += [Quota.VCPU] if shape.vcpu > sandbox.vcpu else []
            grown += [Quota.MEMORY] if shape.memory_mib > sandbox.memory_mib else []
        if len(pending) >= limits.MAX_UNFINISHED_OPERATIONS:
            raise RateLimited(
                f"the sandbox already has {limits.MAX_UNFINISHED_OPERATIONS} unfinished operations"
            )
    if kind in SNAPSHOTTING_KINDS:
        new = replace(new, snapshot_id=await snapshots.insert(connection, sandbox, kind, new.snapshot_name))
    operation = await insert(connection, sandbox, new)
    if grown:
        await quotas.enforce(connection, sandbox.organization_id, *grown)
    return operation


async def _size_after(
    connection: Connection, sandbox: SandboxRecord, new: NewOperation
) -> ResourceRequest | None:
    if new.kind is OperationKind.START:
        return ResourceRequest(sandbox.next_shape.vcpu, sandbox.next_shape.memory_mib)
    if new.kind is OperationKind.ROLLBACK and (saved := await snapshots.find(connection, new.snapshot_id)):
        return ResourceRequest(saved.vcpu, saved.memory_mib)
    return new.arguments.size


async def enqueue_deletes(
    connection: Connection, sandbox_ids: list[str], batch_id: str | None = None
) -> list[OperationRecord]:
    """Locks the sandboxes, and queues their deletion as one batch. Needs a transaction."""
    batch_id = batch_id or IdKind.OPERATION.new()
    locked = await sandboxes.lock_all(connection, sandbox_ids)
    return [
        await enqueue(connection, sandbox, NewOperation(OperationKind.DELETE, batch_id=batch_id))
        for sandbox in locked
    ]


async def cancel_deletion(connection: Connection, sandbox_id: str) -> None:
    """Keeps a sandbox whose delete has failed, unless another delete is queued."""
    if not await list_unfinished(connection, sandbox_id):
        await sandbox_names.restore(connection, sandbox_id)


async def insert(connection: Connection, sandbox: SandboxRecord, new: NewOperation) -> OperationRecord:
    """The caller has locked the sandbox, so positions are in the order of commits."""
    new = with_trace(new, sandbox.id)
    query = f"""
        INSERT INTO operations
            (id, organization_id, sandbox_id, kind, state, arguments, snapshot_id, batch_id)
        VALUES (
            $new.id, $sandbox.organization_id, $sandbox.id, $new.kind, 'queued', $new.arguments,
            $new.snapshot_id, $new.batch_id
        ) RETURNING {OPERATION.columns}
    """
    return await OPERATION.fetch_one(connection, query, sandbox=sandbox, new=new)


def with_trace(new: NewOperation, sandbox_id: str) -> NewOperation:
    """The trace is stored, since another process may run the operation, and much later."""
    if not new.batch_id:
        tracing.add_ids(operation_id=new.id, sandbox_id=sandbox_id)
    trace = {name: value for name, value in tracing.carrier().items() if name in _TRACE_KEYS}
    return replace(new, arguments=replace(new.arguments, trace=trace))
