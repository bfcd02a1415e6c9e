"""Queries for the audit log."""

from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.sql import RowMapper
from space.control.records.events import AuditEntry

_ENTRY = RowMapper(AuditEntry, "audit_events")
_LAST_UUID = UUID(int=2**128 - 1)


async def insert_all(connection: Connection, entries: list[AuditEntry]) -> None:
    """Skips entries that are stored already, so that a failed write can be repeated."""
    query = "INSERT INTO audit_events VALUES ($id, $organization_id, $at, $event) ON CONFLICT DO NOTHING"
    await sql.execute_many(connection, query, map(vars, entries))


async def list_page(
    connection: Connection, organization_id: UUID | None, before: UUID | None, limit: int
) -> list[AuditEntry]:
    """Returns entries newest first. With no organization, it returns those of all."""
    query = f"""
        SELECT {_ENTRY.columns} FROM audit_events
        WHERE {"organization_id = $owner" if organization_id else "true"} AND id < $before
        ORDER BY id DESC LIMIT $limit
    """
    return await _ENTRY.fetch_all(
        connection, query, owner=organization_id, before=before or _LAST_UUID, limit=limit
    )
