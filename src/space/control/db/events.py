"""Queries for lifecycle events, which the database's triggers write."""

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.filters import HAS_METADATA, metadata_filter
from space.control.db.sql import RowMapper
from space.control.records.events import EventFilter, EventRecord

_LOCK = 0x4C494645  # "LIFE"
_EVENT = RowMapper(EventRecord, "events")


async def assign_sequences(connection: Connection) -> int:
    """Numbers the committed events that have no sequence number yet, and returns the highest."""
    query = """
        UPDATE lifecycle_events SET sequence = given.sequence FROM (
            SELECT id, nextval('lifecycle_sequence') AS sequence
            FROM (SELECT id FROM lifecycle_events WHERE sequence IS NULL ORDER BY id) AS unnumbered
        ) AS given WHERE lifecycle_events.id = given.id
    """
    async with connection.transaction():
        await sql.execute(connection, "SELECT pg_advisory_xact_lock($lock)", lock=_LOCK)
        await sql.execute(connection, query)
        return await sql.fetch_int(connection, "SELECT last_value * is_called::int FROM lifecycle_sequence")


async def list_page(
    connection: Connection, wanted: EventFilter, after: int, limit: int
) -> tuple[list[EventRecord], int]:
    """Returns events oldest first, and the sequence number to continue after."""
    highest = await assign_sequences(connection)
    query = f"""
        SELECT {_EVENT.columns} FROM lifecycle_events AS events JOIN sandboxes ON sandboxes.id = sandbox_id
        WHERE events.organization_id = $wanted.caller.organization_id
          AND sequence > $after AND sequence <= $highest
          AND {HAS_METADATA} AND {"sandbox_id = $wanted.sandbox_id" if wanted.sandbox_id else "true"}
          AND ($wanted.operation_id::text IS NULL OR operation_id = $wanted.operation_id)
          AND coalesce(project_id = $wanted.caller.only_project, true)
        ORDER BY sequence LIMIT $limit
    """
    found = await _EVENT.fetch_all(
        connection,
        query,
        wanted=wanted,
        after=after,
        highest=highest,
        limit=limit,
        **metadata_filter(wanted.metadata),
    )
    return found, found[-1].sequence if len(found) == limit else max(highest, after)


async def list_newest(
    connection: Connection, wanted: EventFilter, after: int, before: int | None, limit: int
) -> list[EventRecord]:
    """Returns one sandbox's events between two sequence numbers, newest first."""
    highest = await assign_sequences(connection)
    query = f"""
        SELECT {_EVENT.columns} FROM lifecycle_events AS events JOIN sandboxes ON sandboxes.id = sandbox_id
        WHERE events.organization_id = $wanted.caller.organization_id AND sandbox_id = $wanted.sandbox_id
          AND sequence > $after AND sequence < $before
          AND coalesce(project_id = $wanted.caller.only_project, true)
        ORDER BY sequence DESC LIMIT $limit
    """
    return await _EVENT.fetch_all(
        connection, query, wanted=wanted, after=after, before=before or highest + 1, limit=limit
    )
