"""Suspends the sandboxes of a node that is being drained, or of Pods that are being evicted."""

from contextlib import suppress

from space.control.db import operations, sandboxes
from space.control.db.database import Connection, Database
from space.model.errors import Conflict
from space.model.lifecycle import OperationKind


async def request(database: Database, sandbox_ids: list[str], cause: str) -> list[str]:
    """Those that now have an operation to drive. One that is busy, or has just failed, is left for later."""
    requested = []
    async with database.transaction() as connection:
        rows = await connection.fetch(
            """
            SELECT id FROM sandboxes WHERE id = ANY ($1) AND state IN ('running', 'paused') AND NOT EXISTS (
                SELECT FROM operations WHERE sandbox_id = sandboxes.id AND (completed_at IS NULL OR (
                    kind = $2 AND state = 'failed' AND completed_at > now() - interval '15 s'
                ))
            )
            """,
            *(sandbox_ids, OperationKind.SUSPEND),
        )
        for sandbox in await sandboxes.lock_all(connection, [row[0] for row in rows]):
            with suppress(Conflict):
                await operations.request(connection, sandbox, OperationKind.SUSPEND, {"cause": cause})
                requested.append(sandbox.id)
    return requested


async def is_why_asleep(connection: Connection, sandbox_id: str) -> bool:
    """Its owner then takes it to be running, so any use wakes it."""
    return bool(
        await connection.fetchval(
            """
            SELECT arguments ->> 'cause' IN ('drain', 'eviction') AND coalesce(from_state = 'running', true)
            FROM operations WHERE sandbox_id = $1 AND kind = ANY ($2) AND state <> 'failed'
            ORDER BY position DESC LIMIT 1
            """,
            *(sandbox_id, [OperationKind.SUSPEND, OperationKind.PAUSE]),
        )
    )
