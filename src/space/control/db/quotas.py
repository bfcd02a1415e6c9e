"""What an organization holds, against what it may."""

from uuid import UUID

from space.control.db.database import Connection
from space.model.errors import QuotaExceeded
from space.model.lifecycle import TRANSITIONS, WITHOUT_MACHINE, State
from space.model.tenancy import Quota

_RISES = [kind for kind, transition in TRANSITIONS.items() if transition.target == State.RUNNING]


async def enforce(
    connection: Connection, organization_id: UUID, *grown: Quota, purpose: str | None = None
) -> None:
    """Last in a transaction that has taken more of these. Its lock lasts until the commit, so each
    transaction counts all that came before it."""
    quotas = await connection.fetchval(
        """
        SELECT quotas, pg_advisory_xact_lock(hashtextextended(id::text, 0)) FROM organizations
        WHERE id = $1 AND quotas ?| $2
        """,
        *(organization_id, grown),
    )
    if not quotas:
        return
    held = await in_use(connection, organization_id)
    for quota in grown:
        if quota in quotas and held[quota] > quotas[quota]:
            raise QuotaExceeded(
                f"the organization's quota for {quota} is {quotas[quota]}, and this would make {held[quota]}"
                + (f": {purpose} takes a sandbox" if purpose else ""),
                quota=str(quota),
            )


async def in_use(connection: Connection, organization_id: UUID) -> dict[Quota, int]:
    """A sandbox holds its processors and memory from the moment that it is asked to run."""
    [row] = await connection.fetch(
        """
        WITH owned AS (
            SELECT vcpu, memory_mib, disk_mib, state <> ALL ($2) OR frozen_from IS NOT NULL OR EXISTS (
                SELECT FROM operations
                WHERE sandbox_id = sandboxes.id AND completed_at IS NULL AND kind = ANY ($3)
            ) AS has_machine
            FROM sandboxes WHERE organization_id = $1 AND state <> 'deleted'
        ), stored AS (
            SELECT disk_mib AS mib FROM owned
            UNION ALL SELECT size_mib FROM volumes WHERE organization_id = $1 AND name IS NOT NULL
            -- One that is being made counts as the largest that it could be.
            UNION ALL SELECT coalesce(ceil(size_bytes / 1048576.0), memory_mib + disk_mib)
            FROM snapshots
            WHERE organization_id = $1 AND name IS NOT NULL AND state <> 'deleted'
            UNION ALL SELECT min_disk_mib FROM templates
            WHERE digest IN (SELECT digest FROM template_names WHERE organization_id = $1)
        )
        SELECT count(*) AS sandboxes, sum(vcpu) FILTER (WHERE has_machine) AS vcpu,
            sum(memory_mib) FILTER (WHERE has_machine) AS memory_mib,
            (SELECT sum(mib) FROM stored) AS storage_mib
        FROM owned
        """,
        *(organization_id, WITHOUT_MACHINE, _RISES),
    )
    return {quota: int(row[quota] or 0) for quota in Quota}
