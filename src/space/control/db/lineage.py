"""Sandboxes that are related by forks and checkpoints. A trigger notes each descent."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from space.control.db.database import Connection

MAX_CHECKPOINTS = 100

PRUNE = """
    DELETE FROM descents WHERE NOT EXISTS (SELECT FROM sandboxes WHERE id = descents.sandbox_id)
        AND NOT EXISTS (SELECT FROM snapshots WHERE sandbox_id = descents.sandbox_id)
        AND NOT EXISTS (SELECT FROM descents AS child WHERE child.parent_id = descents.sandbox_id)
"""
"""Drops those that are forgotten, and have left nothing behind."""


@dataclass(frozen=True)
class RelativeRecord:
    sandbox_id: str
    parent_id: str | None
    checkpoint_id: str | None
    name: str | None
    state: str
    created_at: datetime | None
    checkpoints: list[dict[str, Any]]


async def of(connection: Connection, sandbox_id: str, after: str | None, limit: int) -> list[RelativeRecord]:
    """Oldest first. A family has one project, which the caller has checked."""
    rows = await connection.fetch(
        """
        WITH root AS (SELECT coalesce((SELECT root_id FROM descents WHERE sandbox_id = $1), $1) AS id),
        family AS (
            SELECT id AS sandbox_id, NULL AS parent_id, NULL AS checkpoint_id FROM root WHERE id > $2
            UNION ALL (
                SELECT sandbox_id, parent_id, checkpoint_id FROM descents
                WHERE root_id = (SELECT id FROM root) AND sandbox_id > $2 ORDER BY sandbox_id LIMIT $3
            )
        )
        SELECT family.*, name, coalesce(state, 'deleted') AS state, created_at, (
            SELECT coalesce(jsonb_agg(latest ORDER BY id), '[]') FROM (
                SELECT id, name, size_bytes, created_at FROM snapshots
                WHERE sandbox_id = family.sandbox_id AND state = 'ready' AND name IS NOT NULL
                ORDER BY id DESC LIMIT $4
            ) AS latest
        ) AS checkpoints
        FROM family LEFT JOIN sandboxes ON id = sandbox_id ORDER BY sandbox_id LIMIT $3
        """,
        *(sandbox_id, after or "", limit, MAX_CHECKPOINTS),
    )
    return [RelativeRecord(**row) for row in rows]
