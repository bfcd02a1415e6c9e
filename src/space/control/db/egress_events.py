"""The gateway's decisions, as the database holds them."""

import dataclasses
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

from space.control.db.database import Connection
from space.control.tenancy.callers import Caller, in_reach
from space.model import limits
from space.rpc.gateway import GatewayEventBatch
from space.telemetry import metrics

_LOCK = 0x4155444954  # "AUDIT"
_PRUNE_WITHIN_S = 600


@dataclass(frozen=True)
class EgressEventRecord:
    id: int
    organization_id: UUID
    project_id: UUID | None
    sandbox_id: str
    at: datetime
    count: int
    is_allowed: bool
    event: dict[str, Any]


async def write(connection: Connection, batch: GatewayEventBatch) -> bool:
    """False if it had been written. Needs a transaction."""
    # One writer at a time, so that ids are in the order of commits and a follower misses none.
    await connection.execute("SELECT pg_advisory_xact_lock($1)", _LOCK)
    if not await connection.fetchval(
        """
        INSERT INTO egress_batches (source, number) VALUES ($1, $2)
        ON CONFLICT (source) DO UPDATE SET number = $2, written_at = now() WHERE egress_batches.number < $2
        RETURNING true
        """,
        *(batch.source, batch.number),
    ):
        return False
    tallies = batch.tallies
    await connection.execute(
        """
        INSERT INTO egress_events (organization_id, project_id, sandbox_id, at, count, is_allowed, event)
        SELECT organization_id, project_id, id, at, count, (event ->> 'is_allowed')::boolean, event
        FROM unnest($1::text[], $2::timestamptz[], $3::integer[], $4::jsonb[])
            WITH ORDINALITY AS given (id, at, count, event, position)
        JOIN sandboxes USING (id) ORDER BY position
        """,
        [tally.sandbox_id for tally in tallies],
        [datetime.fromtimestamp(tally.first_at, UTC) for tally in tallies],
        [tally.count for tally in tallies],
        [dataclasses.asdict(tally.event) for tally in tallies],
    )
    return True


def count(batch: GatewayEventBatch) -> None:
    for tally in batch.tallies:
        decision = "allow" if tally.event.is_allowed else "deny"
        metrics.EGRESS.labels(tally.event.kind, decision, tally.event.ground).inc(tally.count)


async def read(
    connection: Connection,
    caller: Caller,
    *,
    sandbox_id: str | None,
    is_allowed: bool | None,
    after: int,
    limit: int,
    before: int = 0,
    is_newest_first: bool = False,
) -> list[EgressEventRecord]:
    whose = "sandbox_id = $1" if sandbox_id else "$1::text IS NULL"
    rows = await connection.fetch(
        f"""
        SELECT * FROM egress_events
        WHERE {in_reach(6)} AND {whose} AND coalesce(is_allowed = $2, true) AND id > $3 AND id < $5
        ORDER BY id {"DESC" if is_newest_first else "ASC"} LIMIT $4
        """,
        *(sandbox_id, is_allowed, after, limit, before or 2**63 - 1, *caller.reach),
    )
    return [EgressEventRecord(**row) for row in rows]


async def unlisted(
    connection: Connection, organization_id: UUID, sandbox_id: str
) -> list[tuple[str | None, str | None, int | None]]:
    """The name, address and port of what was denied only because no rule allowed it, oldest first."""
    rows = await connection.fetch(
        """
        SELECT event ->> 'name', event ->> 'address', (event ->> 'port')::integer FROM egress_events
        WHERE organization_id = $1 AND sandbox_id = $2 AND NOT is_allowed AND event ->> 'ground' = 'default'
        GROUP BY 1, 2, 3 ORDER BY min(id) LIMIT $3
        """,
        *(organization_id, sandbox_id, limits.MAX_DESTINATIONS),
    )
    return [(row[0], row[1], row[2]) for row in rows]


async def prune(connection: Connection, kept: timedelta) -> None:
    await connection.execute(
        "DELETE FROM egress_events WHERE at < now() - $1::interval", kept, timeout=_PRUNE_WITHIN_S
    )
    # Each sort apart, so that a flood of lookups or denials cannot push out the uses of a secret.
    await connection.execute(
        """
        DELETE FROM egress_events WHERE id IN (
            SELECT id FROM (
                SELECT id, row_number() OVER (
                    PARTITION BY sandbox_id, is_allowed, event ->> 'kind' = 'dns', event -> 'secrets' = '[]'
                    ORDER BY id DESC
                ) AS place
                FROM egress_events
                WHERE sandbox_id IN (SELECT sandbox_id FROM egress_events GROUP BY 1 HAVING count(*) > $1)
            ) AS ranked WHERE place > $1
        )
        """,
        limits.MAX_EVENTS_PER_SANDBOX,
        timeout=_PRUNE_WITHIN_S,
    )
