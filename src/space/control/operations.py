"""Operations as the database holds them, and the leases under which they are carried out."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from space.control.database import Connection
from space.control.sandboxes import Sandbox
from space.model.errors import NotFound, SpaceError
from space.model.lifecycle import TRANSITIONS, OperationKind, OperationState, State

ENDED_CHANNEL = "operation_ended"
LEASE = timedelta(seconds=10)


@dataclass(frozen=True)
class Operation:
    """One row. Its kind is an `OperationKind`, and its state an `OperationState`."""

    id: str
    position: int
    organization_id: UUID
    sandbox_id: str
    kind: str
    state: str
    result: dict[str, Any] | None
    error: dict[str, Any] | None
    created_at: datetime
    started_at: datetime | None
    completed_at: datetime | None


@dataclass(frozen=True)
class Claim:
    """The right to carry out an operation, for as long as the sandbox stays at this generation."""

    operation: Operation
    sandbox: Sandbox


async def get(connection: Connection, organization_id: UUID, operation_id: str) -> Operation:
    row = await connection.fetchrow(
        "SELECT * FROM operations WHERE id = $1 AND organization_id = $2", operation_id, organization_id
    )
    if not row:
        raise NotFound(f"there is no operation {operation_id}")
    return Operation(**row)


async def add(
    connection: Connection, operation_id: str, sandbox: Sandbox, kind: OperationKind, state: OperationState
) -> Operation:
    """The caller holds the sandbox's row, so positions are in the order of commits."""
    [row] = await connection.fetch(
        """
        INSERT INTO operations (id, organization_id, sandbox_id, kind, state, started_at)
        VALUES ($1, $2, $3, $4, $5, CASE WHEN $5 = 'running' THEN now() END) RETURNING *
        """,
        *(operation_id, sandbox.organization_id, sandbox.id, kind, state),
    )
    return Operation(**row)


async def next_of(connection: Connection, sandbox_id: str) -> Operation | None:
    row = await connection.fetchrow(
        "SELECT * FROM operations WHERE sandbox_id = $1 AND completed_at IS NULL ORDER BY position LIMIT 1",
        sandbox_id,
    )
    return Operation(**row) if row else None


async def claim(connection: Connection, operation: Operation) -> Claim | None:
    """None if another controller holds the sandbox, or has finished the operation. Needs a transaction."""
    is_free = await connection.fetchval(
        "SELECT coalesce(lease_expires_at < now(), true) FROM sandboxes WHERE id = $1 FOR NO KEY UPDATE",
        operation.sandbox_id,
    )
    started = is_free and await connection.fetchrow(
        """
        UPDATE operations SET state = 'running', started_at = coalesce(started_at, now())
        WHERE id = $1 AND completed_at IS NULL RETURNING *
        """,
        operation.id,
    )
    if not started:
        return None
    [sandbox] = await connection.fetch(
        """
        UPDATE sandboxes
        SET generation = generation + 1, lease_expires_at = now() + $2, updated_at = now(),
            state = CASE state WHEN 'deleted' THEN state ELSE coalesce($3, state) END
        WHERE id = $1 RETURNING *
        """,
        *(operation.sandbox_id, LEASE, TRANSITIONS[OperationKind(operation.kind)].during),
    )
    return Claim(Operation(**started), Sandbox(**sandbox))


async def renew(connection: Connection, claims: list[Claim]) -> None:
    await connection.execute(
        """
        UPDATE sandboxes SET lease_expires_at = now() + $3
        FROM unnest($1::text[], $2::bigint[]) AS held (id, generation)
        WHERE (sandboxes.id, sandboxes.generation) = (held.id, held.generation)
          AND lease_expires_at IS NOT NULL
        """,
        *([held.sandbox.id for held in claims], [held.sandbox.generation for held in claims], LEASE),
    )


async def finish(
    connection: Connection,
    held: Claim,
    state: State | None,
    response: dict[str, str],
    error: SpaceError | None,
) -> Operation | None:
    """One statement, so one commit. None if the claim has been overtaken."""
    row = await connection.fetchrow(
        f"""
        WITH sandbox AS (
            UPDATE sandboxes
            SET state = coalesce($3, state), lease_expires_at = NULL, updated_at = now(),
                failure = CASE WHEN $3 IS NULL THEN failure ELSE $4 END,
                env = CASE $3 WHEN 'deleted' THEN '{{}}' ELSE env END
            WHERE id = $1 AND generation = $2 RETURNING id
        ), ended_sessions AS (
            DELETE FROM sessions WHERE $3 = 'deleted' AND sandbox_id IN (SELECT id FROM sandbox)
        ), ended_secrets AS (
            DELETE FROM secrets WHERE $3 = 'deleted' AND sandbox_id IN (SELECT id FROM sandbox)
        ), operation AS (
            UPDATE operations SET state = $6, result = $7, error = $8, completed_at = now()
            WHERE id = $5 AND EXISTS (SELECT FROM sandbox) RETURNING *
        )
        SELECT operation.* FROM operation, pg_notify('{ENDED_CHANNEL}', id)
        """,
        *(held.sandbox.id, held.sandbox.generation, state, error.message if error else None),
        *(held.operation.id, OperationState.FAILED if error else OperationState.SUCCEEDED),
        None if error else {"state": state or held.sandbox.state, "controller_response": response},
        error.to_json() if error else None,
    )
    return Operation(**row) if row else None


async def neglected(connection: Connection) -> list[str]:
    """Sandboxes with work to do and no controller."""
    rows = await connection.fetch(
        """
        SELECT DISTINCT sandbox_id FROM operations JOIN sandboxes ON sandboxes.id = sandbox_id
        WHERE completed_at IS NULL AND coalesce(lease_expires_at < now(), true) LIMIT 1000
        """
    )
    return [row[0] for row in rows]
