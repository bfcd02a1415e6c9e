"""The query that adds up the API servers' requests. See `RateLimit` for the unit."""

from collections.abc import Mapping
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.filters import COMMIT_ASYNCHRONOUSLY
from space.model.tenancy import Spending


async def add(connection: Connection, writer: UUID, spent: Mapping[UUID, Spending]) -> dict[UUID, float]:
    """Returns the total backlog of each limit that another API server has added to since this one did."""
    query = f"""
        WITH given AS (
            SELECT id, make_interval(secs => cost) AS cost, now() - make_interval(secs => age) AS began_at
            FROM unnest($ids::uuid[], $costs::float[], $ages::float[]) AS given (id, cost, age)
        ), added AS (
            INSERT INTO request_rates AS rates
            SELECT id, began_at + cost, cost, $writer, false FROM given ORDER BY id
            ON CONFLICT (id) DO UPDATE
            SET empty_at = greatest(rates.empty_at + excluded.last_cost, excluded.empty_at),
                last_cost = excluded.last_cost, writer = $writer, has_new_writer = rates.writer <> $writer
            RETURNING id, empty_at, has_new_writer
        )
        SELECT id, extract(epoch FROM empty_at - clock_timestamp())::float, has_new_writer,
            {COMMIT_ASYNCHRONOUSLY}
        FROM added
    """
    costs, ages = [each.cost_s for each in spent.values()], [each.age_s for each in spent.values()]
    rows = await sql.fetch_rows(connection, query, ids=list(spent), costs=costs, ages=ages, writer=writer)
    return {row[0]: row[1] for row in rows if row[2]}
