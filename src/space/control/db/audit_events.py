"""Queries for the audit log."""

import re
from datetime import datetime, timedelta
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.sql import RowMapper
from space.control.records.events import AuditEntry, AuditFilter, AuditPage
from space.model import tenancy
from space.model.tenancy import AuditOutcome

_ENTRY = RowMapper(AuditEntry, "audit_events")
_LAST_UUID = UUID(int=2**128 - 1)
# An entry's id is made just before its time is read. Bounds on the id let a period use the index.
_ID_SLACK = timedelta(minutes=1)

_TEXT = """concat_ws(
    ' ', event ->> 'actor', event ->> 'action', event ->> 'method', event ->> 'path', event ->> 'subject',
    event ->> 'address', event ->> 'request_id'
)"""
_OUTCOME = f"""CASE
    WHEN (event ->> 'status')::integer < 400 THEN '{AuditOutcome.SUCCEEDED}'
    WHEN (event ->> 'status')::integer = 403 THEN '{AuditOutcome.FORBIDDEN}'
    ELSE '{AuditOutcome.FAILED}'
END"""


async def insert_all(connection: Connection, entries: list[AuditEntry]) -> None:
    """Skips entries that are stored already, so that a failed write can be repeated."""
    query = "INSERT INTO audit_events VALUES ($id, $organization_id, $at, $event) ON CONFLICT DO NOTHING"
    await sql.execute_many(connection, query, map(vars, entries))


async def list_page(
    connection: Connection, organization_id: UUID | None, wanted: AuditFilter, before: UUID | None, limit: int
) -> AuditPage:
    """Returns entries newest first. With no organization, it returns those of all."""
    first = _first_id_at(wanted.since - _ID_SLACK) if wanted.since else UUID(int=0)
    before = min(before or _LAST_UUID, _first_id_at(wanted.until + _ID_SLACK) if wanted.until else _LAST_UUID)
    in_range = f"{'organization_id = $owner AND' if organization_id else ''} id >= $first AND id < $before"
    stopped_at = None
    # No index serves these filters, so one that matches nothing would read the whole log.
    if wanted.words or wanted.key_id or wanted.outcome:
        stopped_at = await sql.fetch_value(
            connection,
            f"SELECT id FROM audit_events WHERE {in_range} ORDER BY id DESC OFFSET $searched - 1 LIMIT 1",
            owner=organization_id,
            first=first,
            before=before,
            searched=tenancy.MAX_SEARCHED_AUDIT_EVENTS,
        )
    query = f"""
        SELECT {_ENTRY.columns} FROM audit_events WHERE {in_range}
          AND coalesce(at >= $wanted.since, true) AND coalesce(at < $wanted.until, true)
          AND coalesce(event ->> 'key_id' = $wanted.key_id::uuid::text, true)
          AND coalesce({_OUTCOME} = $wanted.outcome, true)
          AND {_TEXT} ILIKE ALL ($patterns::text[])
        ORDER BY id DESC LIMIT $limit
    """
    entries = await _ENTRY.fetch_all(
        connection,
        query,
        owner=organization_id,
        first=stopped_at or first,
        before=before,
        wanted=wanted,
        patterns=list(map(_pattern_containing, wanted.words)),
        limit=limit,
    )
    return AuditPage(entries, stopped_at)


def _first_id_at(moment: datetime) -> UUID:
    return UUID(int=max(int(moment.timestamp() * 1000), 0) << 80)


def _pattern_containing(word: str) -> str:
    return "%" + re.sub(r"[\\%_]", r"\\\g<0>", word) + "%"
