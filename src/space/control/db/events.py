"""Lifecycle events, which the database's triggers write."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from space.control.db import sandboxes
from space.control.db.database import Connection
from space.control.tenancy.callers import Caller

_LOCK = 0x4C494645  # "LIFE"


@dataclass(frozen=True)
class EventRecord:
    sequence: int
    sandbox_id: str
    operation_id: str | None
    event_type: str
    event: dict[str, Any]
    created_at: datetime


@dataclass(frozen=True)
class EventFilter:
    caller: Caller
    sandbox_id: str | None = None
    operation_id: str | None = None
    metadata: Sequence[tuple[str, str]] = ()


async def number(connection: Connection) -> int:
    """Gives the committed events their sequence, and returns the highest that there is."""
    async with connection.transaction():
        await connection.execute("SELECT pg_advisory_xact_lock($1)", _LOCK)
        await connection.execute(
            """
            UPDATE lifecycle_events SET sequence = given.sequence FROM (
                SELECT id, nextval('lifecycle_sequence') AS sequence
                FROM (SELECT id FROM lifecycle_events WHERE sequence IS NULL ORDER BY id) AS unnumbered
            ) AS given WHERE lifecycle_events.id = given.id
            """
        )
        return int(await connection.fetchval("SELECT last_value * is_called::int FROM lifecycle_sequence"))


async def read(
    connection: Connection, wanted: EventFilter, after: int, limit: int
) -> tuple[list[EventRecord], int]:
    """Oldest first; and the sequence to read on from."""
    highest = await number(connection)
    rows = await connection.fetch(
        f"""
        SELECT sequence, sandbox_id, operation_id, event_type, event, events.created_at
        FROM lifecycle_events AS events JOIN sandboxes ON sandboxes.id = sandbox_id
        WHERE events.organization_id = $3 AND sequence > $4 AND sequence <= $5 AND {sandboxes.HAS_METADATA}
          AND {"sandbox_id = $6" if wanted.sandbox_id else "$6::text IS NULL"}
          AND ($7::text IS NULL OR operation_id = $7) AND coalesce(project_id = $9, true)
        ORDER BY sequence LIMIT $8
        """,
        *sandboxes.columns_of(wanted.metadata),
        *(wanted.caller.organization_id, after, highest, wanted.sandbox_id, wanted.operation_id, limit),
        wanted.caller.only_project,
    )
    return [EventRecord(**row) for row in rows], rows[-1]["sequence"] if len(rows) == limit else max(
        highest, after
    )
