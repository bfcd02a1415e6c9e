"""Operations as the database holds them."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

from space.control.db import quotas, snapshots
from space.control.db.database import Connection
from space.control.db.sandboxes import SandboxRecord
from space.control.tenancy.callers import Caller
from space.model import lifecycle, limits
from space.model.errors import NotFound, RateLimited
from space.model.ids import IdKind
from space.model.lifecycle import TRANSITIONS, WITHOUT_MACHINE, OperationKind, OperationState, State
from space.model.tenancy import Quota
from space.telemetry import tracing

SAVES = (OperationKind.SUSPEND, OperationKind.CHECKPOINT, OperationKind.FORK)

_CARRIED = ("request_id", "traceparent")
_IN_REACH = """organization_id = $1 AND (
    $2::uuid IS NULL OR (SELECT project_id FROM sandboxes WHERE sandboxes.id = sandbox_id) = $2
)"""


@dataclass(frozen=True)
class OperationRecord:
    """One row. Its kind is an `OperationKind`, and its state an `OperationState`."""

    id: str
    position: int
    organization_id: UUID
    sandbox_id: str
    kind: str
    state: str
    arguments: dict[str, Any]
    from_state: str | None
    snapshot_id: str | None
    batch_id: str | None
    result: dict[str, Any] | None
    error: dict[str, Any] | None
    created_at: datetime
    started_at: datetime | None
    completed_at: datetime | None


async def get(connection: Connection, caller: Caller, operation_id: str) -> OperationRecord:
    row = await connection.fetchrow(
        f"SELECT * FROM operations WHERE {_IN_REACH} AND id = $3", *caller.reach, operation_id
    )
    if not row:
        raise NotFound(f"there is no operation {operation_id}")
    return OperationRecord(**row)


async def reread(connection: Connection, operation: OperationRecord) -> OperationRecord:
    if not (row := await connection.fetchrow("SELECT * FROM operations WHERE id = $1", operation.id)):
        raise NotFound(f"there is no operation {operation.id}")
    return OperationRecord(**row)


async def newest(
    connection: Connection,
    caller: Caller,
    *,
    sandbox_id: str | None,
    kind: OperationKind | None,
    before: str | None,
    limit: int,
) -> list[OperationRecord]:
    # A statement for each combination, so that each has its own index.
    whose = "sandbox_id = $3" if sandbox_id else "$3::text IS NULL"
    which = "kind = $4" if kind else "$4::text IS NULL"
    rows = await connection.fetch(
        f"""
        SELECT * FROM operations WHERE {_IN_REACH} AND {whose} AND {which} AND id < $5
        ORDER BY id DESC LIMIT $6
        """,
        *(*caller.reach, sandbox_id, kind, before or "~", limit),
    )
    return [OperationRecord(**row) for row in rows]


async def of_batch(connection: Connection, batch_id: str | None) -> list[OperationRecord]:
    rows = await connection.fetch("SELECT * FROM operations WHERE batch_id = $1 ORDER BY position", batch_id)
    return [OperationRecord(**row) for row in rows]


async def unfinished(connection: Connection, sandbox_id: str) -> list[OperationRecord]:
    query = "SELECT * FROM operations WHERE sandbox_id = $1 AND completed_at IS NULL ORDER BY position"
    return [OperationRecord(**row) for row in await connection.fetch(query, sandbox_id)]


def projected(sandbox: SandboxRecord, ahead: list[OperationRecord]) -> str:
    """Its state once these have succeeded."""
    if sandbox.desired_state == State.DELETED:
        return State.DELETING
    targets = [TRANSITIONS[OperationKind(operation.kind)].target for operation in ahead]
    return next(filter(None, reversed(targets)), sandbox.state)


async def request(
    connection: Connection,
    sandbox: SandboxRecord,
    kind: OperationKind,
    arguments: dict[str, Any] | None = None,
    *,
    operation_id: str | None = None,
    snapshot_id: str | None = None,
    name: str | None = None,
    batch_id: str | None = None,
) -> OperationRecord:
    """Queues it, if it is legal after those ahead of it. The caller holds the sandbox's row."""
    grown = [Quota.STORAGE] if kind is OperationKind.CHECKPOINT else []
    if kind is OperationKind.DELETE:
        await connection.execute("UPDATE sandboxes SET desired_state = 'deleted' WHERE id = $1", sandbox.id)
    else:
        ahead = await unfinished(connection, sandbox.id)
        lifecycle.check(kind, state := projected(sandbox, ahead), sandbox.id)
        if state in WITHOUT_MACHINE and TRANSITIONS[kind].target == State.RUNNING:
            grown += [Quota.VCPU, Quota.MEMORY]
        if len(ahead) >= limits.MAX_UNFINISHED_OPERATIONS:
            raise RateLimited(
                f"the sandbox already has {limits.MAX_UNFINISHED_OPERATIONS} unfinished operations"
            )
    if kind in SAVES:
        snapshot_id = await snapshots.add(connection, sandbox, kind, name)
    operation = await add(
        *(
            connection,
            operation_id or IdKind.OPERATION.new(),
            sandbox,
            kind,
            OperationState.QUEUED,
            arguments,
        ),
        snapshot_id=snapshot_id,
        batch_id=batch_id,
    )
    if grown:
        await quotas.enforce(connection, sandbox.organization_id, *grown)
    return operation


async def call_off_deletion(connection: Connection, sandbox_id: str) -> None:
    """Unless another delete is waiting its turn."""
    if not await unfinished(connection, sandbox_id):
        await connection.execute("UPDATE sandboxes SET desired_state = 'running' WHERE id = $1", sandbox_id)


async def add_deletes(
    connection: Connection, doomed: list[SandboxRecord], batch_id: str | None = None
) -> list[OperationRecord]:
    batch_id = batch_id or IdKind.OPERATION.new()
    return [await request(connection, sandbox, OperationKind.DELETE, batch_id=batch_id) for sandbox in doomed]


async def add(
    connection: Connection,
    operation_id: str,
    sandbox: SandboxRecord,
    kind: OperationKind,
    state: OperationState,
    arguments: dict[str, Any] | None = None,
    *,
    snapshot_id: str | None = None,
    batch_id: str | None = None,
) -> OperationRecord:
    """The caller holds the sandbox's row, so positions are in the order of commits."""
    if not batch_id:
        tracing.note(operation_id=operation_id, sandbox_id=sandbox.id)
    # With the operation, since another process may carry it out, and much later.
    if cause := {name: value for name, value in tracing.carrier().items() if name in _CARRIED}:
        arguments = (arguments or {}) | {"trace": cause}
    [row] = await connection.fetch(
        """
        INSERT INTO operations
            (id, organization_id, sandbox_id, kind, state, arguments, snapshot_id, batch_id, started_at)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, CASE WHEN $5 = 'running' THEN now() END) RETURNING *
        """,
        *(
            operation_id,
            sandbox.organization_id,
            sandbox.id,
            kind,
            state,
            arguments or {},
            snapshot_id,
            batch_id,
        ),
    )
    return OperationRecord(**row)
