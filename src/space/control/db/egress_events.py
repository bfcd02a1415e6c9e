"""Queries for the egress log, which holds the gateway's decisions."""

from datetime import UTC, datetime, timedelta
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.filters import IN_SCOPE
from space.control.db.sql import RowMapper
from space.control.records.events import DeniedDestination, EgressEventRecord, EgressFilter
from space.model import limits
from space.rpc.gateway import GatewayEventBatch

_LOCK = 0x4155444954  # "AUDIT"
_PRUNE_TIMEOUT_S = 600

_EVENT = RowMapper(EgressEventRecord, "egress_events")
_DENIED = RowMapper(
    DeniedDestination,
    "egress_events",
    name="event ->> 'name'",
    address="event ->> 'address'",
    port="(event ->> 'port')::integer",
)


async def insert_batch(connection: Connection, batch: GatewayEventBatch) -> bool:
    """Returns False if the batch had been stored already. Needs a transaction."""
    # One writer at a time, so that ids are in the order of commits and a follower misses none.
    await sql.execute(connection, "SELECT pg_advisory_xact_lock($lock)", lock=_LOCK)
    query = """
        INSERT INTO egress_batches (source, number) VALUES ($source, $number)
        ON CONFLICT (source) DO UPDATE SET number = $number, written_at = now()
        WHERE egress_batches.number < $number RETURNING true
    """
    if not await sql.fetch_bool(connection, query, source=batch.source, number=batch.number):
        return False
    await sql.execute(
        connection,
        """
        INSERT INTO egress_events (organization_id, project_id, sandbox_id, at, count, is_allowed, event)
        SELECT organization_id, project_id, id, at, count, (event ->> 'is_allowed')::boolean, event
        FROM unnest($ids::text[], $times::timestamptz[], $counts::integer[], $events::jsonb[])
            WITH ORDINALITY AS given (id, at, count, event, position)
        JOIN sandboxes USING (id) ORDER BY position
        """,
        ids=[tally.sandbox_id for tally in batch.tallies],
        times=[datetime.fromtimestamp(tally.first_at, UTC) for tally in batch.tallies],
        counts=[tally.count for tally in batch.tallies],
        events=[tally.event for tally in batch.tallies],
    )
    return True


async def list_page(
    connection: Connection, wanted: EgressFilter, last_id: int, limit: int
) -> list[EgressEventRecord]:
    """`last_id` is that of the previous page's last event, or 0."""
    query = f"""
        SELECT {_EVENT.columns} FROM egress_events
        WHERE {IN_SCOPE} AND {"sandbox_id = $wanted.sandbox_id" if wanted.sandbox_id else "true"}
          AND coalesce(is_allowed = $wanted.is_allowed, true) AND id > $after AND id < $before
        ORDER BY id {"DESC" if wanted.is_newest_first else "ASC"} LIMIT $limit
    """
    after = wanted.after if wanted.is_newest_first else max(wanted.after, last_id)
    before = last_id if wanted.is_newest_first and last_id else 2**63 - 1
    return await _EVENT.fetch_all(
        connection, query, caller=wanted.caller, wanted=wanted, after=after, before=before, limit=limit
    )


async def list_denied_by_default(
    connection: Connection, organization_id: UUID, sandbox_id: str
) -> list[DeniedDestination]:
    """Returns the destinations that were denied only because no rule allowed them, oldest first."""
    query = f"""
        SELECT {_DENIED.columns} FROM egress_events
        WHERE organization_id = $owner AND sandbox_id = $sandbox_id
          AND NOT is_allowed AND event ->> 'ground' = 'default'
        GROUP BY 1, 2, 3 ORDER BY min(id) LIMIT $limit
    """
    return await _DENIED.fetch_all(
        connection, query, owner=organization_id, sandbox_id=sandbox_id, limit=limits.MAX_DESTINATIONS
    )


async def prune(connection: Connection, kept: timedelta) -> None:
    query = "DELETE FROM egress_events WHERE at < now() - $kept::interval"
    await sql.execute(connection, query, kept=kept, timeout_s=_PRUNE_TIMEOUT_S)
    # Each kind has its own limit, so that a flood of lookups or denials cannot push out the uses of a secret.
    query = """
        DELETE FROM egress_events WHERE id IN (
            SELECT id FROM (
                SELECT id, row_number() OVER (
                    PARTITION BY sandbox_id, is_allowed, event ->> 'kind' = 'dns', event -> 'secrets' = '[]'
                    ORDER BY id DESC
                ) AS place
                FROM egress_events
                WHERE sandbox_id IN (SELECT sandbox_id FROM egress_events GROUP BY 1 HAVING count(*) > $limit)
            ) AS ranked WHERE place > $limit
        )
    """
    await sql.execute(connection, query, limit=limits.MAX_EVENTS_PER_SANDBOX, timeout_s=_PRUNE_TIMEOUT_S)
