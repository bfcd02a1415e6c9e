"""How long sandboxes have had machines. A trigger records that, so no change of state can go unmetered."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from space.control.db.database import Connection

_SUMS = """
    coalesce(sum(seconds), 0)::float AS running_seconds,
    coalesce(sum(seconds * vcpu), 0)::float AS vcpu_seconds,
    coalesce(sum(seconds * memory_mib), 0)::float AS memory_mib_seconds
    FROM usage_spans,
        greatest(0, extract(epoch FROM least(ended_at, $3, now()) - greatest(began_at, $2))) AS seconds
    WHERE organization_id = $1 AND ended_at > $2 AND began_at < $3
"""


@dataclass(frozen=True)
class UsageTotals:
    running_seconds: float
    vcpu_seconds: float
    memory_mib_seconds: float


@dataclass(frozen=True)
class SandboxTotals(UsageTotals):
    sandbox_id: str


async def total(
    connection: Connection, organization_id: UUID, since: datetime, until: datetime
) -> UsageTotals:
    [row] = await connection.fetch(f"SELECT {_SUMS}", organization_id, since, until)
    return UsageTotals(**row)


async def by_sandbox(
    connection: Connection,
    organization_id: UUID,
    since: datetime,
    until: datetime,
    *,
    project_id: UUID | None,
    sandbox_id: str | None,
    before: str | None,
    limit: int,
) -> list[SandboxTotals]:
    """Newest first."""
    rows = await connection.fetch(
        f"""
        SELECT sandbox_id, {_SUMS} AND sandbox_id BETWEEN $4 AND $5 AND sandbox_id < $6
          AND ($8::uuid IS NULL OR project_id = $8)
        GROUP BY sandbox_id ORDER BY sandbox_id DESC LIMIT $7
        """,
        *(organization_id, since, until, sandbox_id or "", sandbox_id or "~", before or "~", limit),
        project_id,
    )
    return [SandboxTotals(**row) for row in rows]
