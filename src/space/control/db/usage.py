"""Queries for how long sandboxes have had machines. A trigger records that, so no time goes unmetered."""

from datetime import datetime
from uuid import UUID

from space.control.db.database import Connection
from space.control.db.sql import RowMapper
from space.control.records.callers import LAST_ID, PageRequest
from space.control.records.tenancy import SandboxTotals, UsageTotals

_SUMS = {
    "running_seconds": "coalesce(sum(seconds), 0)::float",
    "vcpu_seconds": "coalesce(sum(seconds * vcpu), 0)::float",
    "memory_mib_seconds": "coalesce(sum(seconds * memory_mib), 0)::float",
}
_TOTALS = RowMapper(UsageTotals, "usage_spans", **_SUMS)
_SANDBOX_TOTALS = RowMapper(SandboxTotals, "usage_spans", **_SUMS)
_SPANS = """
    usage_spans,
    greatest(0, extract(epoch FROM least(ended_at, $until, now()) - greatest(began_at, $since))) AS seconds
    WHERE organization_id = $owner AND ended_at > $since AND began_at < $until
"""


async def get_totals(
    connection: Connection, organization_id: UUID, since: datetime, until: datetime
) -> UsageTotals:
    query = f"SELECT {_TOTALS.columns} FROM {_SPANS}"
    return await _TOTALS.fetch_one(connection, query, owner=organization_id, since=since, until=until)


async def list_by_sandbox(
    connection: Connection,
    organization_id: UUID,
    since: datetime,
    until: datetime,
    page: PageRequest,
    *,
    project_id: UUID | None,
    sandbox_id: str | None,
) -> list[SandboxTotals]:
    """Returns the totals of each sandbox, newest first."""
    return await _SANDBOX_TOTALS.fetch_all(
        connection,
        f"""
        SELECT {_SANDBOX_TOTALS.columns} FROM {_SPANS}
          AND sandbox_id BETWEEN $first_id AND $last_id AND sandbox_id < $page.before
          AND ($project_id::uuid IS NULL OR project_id = $project_id)
        GROUP BY sandbox_id ORDER BY sandbox_id DESC LIMIT $page.limit
        """,
        owner=organization_id,
        since=since,
        until=until,
        first_id=sandbox_id or "",
        last_id=sandbox_id or LAST_ID,
        page=page,
        project_id=project_id,
    )
