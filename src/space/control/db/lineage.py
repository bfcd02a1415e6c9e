"""Queries for the sandboxes that forks and checkpoints relate. A trigger records each one's parent."""

from space.control.db.database import Connection
from space.control.db.sql import RowMapper
from space.control.records.callers import PageRequest
from space.control.records.snapshots import MAX_LINEAGE_CHECKPOINTS, RelativeRecord

PRUNE = """
    DELETE FROM descents WHERE NOT EXISTS (SELECT FROM sandboxes WHERE id = descents.sandbox_id)
        AND NOT EXISTS (SELECT FROM snapshots WHERE sandbox_id = descents.sandbox_id)
        AND NOT EXISTS (SELECT FROM descents AS child WHERE child.parent_id = descents.sandbox_id)
"""
"""Deletes the entries of sandboxes that have no row, snapshot or child left."""

_RELATIVE = RowMapper(
    RelativeRecord,
    "family",
    name="sandboxes.name",
    state="coalesce(sandboxes.state, 'deleted')",
    created_at="sandboxes.created_at",
    checkpoints=f"""(
        SELECT coalesce(jsonb_agg(latest ORDER BY id), '[]') FROM (
            SELECT id, name, size_bytes, created_at FROM snapshots
            WHERE sandbox_id = family.sandbox_id AND state = 'ready' AND name IS NOT NULL
            ORDER BY id DESC LIMIT {MAX_LINEAGE_CHECKPOINTS}
        ) AS latest
    )""",
)


async def list_page(connection: Connection, sandbox_id: str, page: PageRequest) -> list[RelativeRecord]:
    """Returns the sandbox and its relatives, oldest first. They share a project, which the caller checks."""
    query = f"""
        WITH root AS (SELECT coalesce((SELECT root_id FROM descents WHERE sandbox_id = $id), $id) AS id),
        family AS (
            SELECT id AS sandbox_id, NULL AS parent_id, NULL AS checkpoint_id FROM root
            WHERE id > $page.after
            UNION ALL (
                SELECT sandbox_id, parent_id, checkpoint_id FROM descents
                WHERE root_id = (SELECT id FROM root) AND sandbox_id > $page.after
                ORDER BY sandbox_id LIMIT $page.limit
            )
        )
        SELECT {_RELATIVE.columns}
        FROM family LEFT JOIN sandboxes ON id = sandbox_id ORDER BY sandbox_id LIMIT $page.limit
    """
    return await _RELATIVE.fetch_all(connection, query, id=sandbox_id, page=page)
