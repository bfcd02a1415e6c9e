"""Compares an organization's usage with its quotas."""

from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection
from space.model.errors import QuotaExceeded
from space.model.lifecycle import TRANSITIONS, WITHOUT_MACHINE, State
from space.model.tenancy import Quota

_STARTING_KINDS = [kind for kind, transition in TRANSITIONS.items() if transition.target == State.RUNNING]


async def enforce(
    connection: Connection, organization_id: UUID, *grown: Quota, purpose: str | None = None
) -> None:
    """Raises QuotaExceeded if the usage of one of these is over its quota. Call it last in the transaction.

    Its lock lasts until the commit, so each transaction counts all that came before it.
    """
    query = """
        SELECT quotas, pg_advisory_xact_lock(hashtextextended(id::text, 0)) FROM organizations
        WHERE id = $id AND quotas ?| $grown
    """
    if not (quotas := await sql.fetch_value(connection, query, id=organization_id, grown=grown)):
        return
    used = await get_usage(connection, organization_id)
    for quota in grown:
        if quota in quotas and used[quota] > quotas[quota]:
            raise QuotaExceeded(
                f"the organization's quota for {quota} is {quotas[quota]}, and this would make {used[quota]}"
                + (f": {purpose} takes a sandbox" if purpose else ""),
                quota=str(quota),
            )


async def get_usage(connection: Connection, organization_id: UUID) -> dict[Quota, int]:
    """A sandbox's processors and memory count from the moment that it is asked to run."""
    query = """
        WITH owned AS (
            SELECT vcpu, memory_mib, disk_mib, state <> ALL ($states) OR frozen_from IS NOT NULL OR EXISTS (
                SELECT FROM operations
                WHERE sandbox_id = sandboxes.id AND completed_at IS NULL AND kind = ANY ($kinds)
            ) AS has_machine
            FROM sandboxes WHERE organization_id = $id AND state <> 'deleted'
        ), stored AS (
            SELECT disk_mib AS mib FROM owned
            UNION ALL SELECT size_mib FROM volumes WHERE organization_id = $id AND name IS NOT NULL
            -- A snapshot that is being made counts as the largest that it could be.
            UNION ALL SELECT coalesce(ceil(size_bytes / 1048576.0), memory_mib + disk_mib)
            FROM snapshots
            WHERE organization_id = $id AND name IS NOT NULL AND state <> 'deleted'
            UNION ALL SELECT min_disk_mib FROM templates
            WHERE digest IN (SELECT digest FROM template_names WHERE organization_id = $id)
        )
        SELECT count(*) AS sandboxes, sum(vcpu) FILTER (WHERE has_machine) AS vcpu,
            sum(memory_mib) FILTER (WHERE has_machine) AS memory_mib,
            (SELECT sum(mib) FROM stored) AS storage_mib
        FROM owned
    """
    [row] = await sql.fetch_rows(
        connection, query, id=organization_id, states=WITHOUT_MACHINE, kinds=_STARTING_KINDS
    )
    return {quota: int(row[quota] or 0) for quota in Quota}
