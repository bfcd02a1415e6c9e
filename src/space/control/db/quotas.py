"""Compares an organization's usage with its quotas. Triggers count the usage: see 0022_quota_usage.sql."""

from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection
from space.model.errors import QuotaExceeded
from space.model.lifecycle import TRANSITIONS, OperationKind, State
from space.model.tenancy import Quota

# As literals, which the partial index `operations_starting` needs. A create's sandbox counts by its state.
_STARTING_KINDS = ", ".join(
    f"'{kind}'"
    for kind, transition in TRANSITIONS.items()
    if (transition.target == State.RUNNING and kind is not OperationKind.CREATE)
    or kind is OperationKind.UPDATE
)


def _added(column: str) -> str:
    """How much more of this an operation is about to take than the triggers count for its sandbox."""
    asked = f"coalesce((arguments -> 'size' ->> '{column}')::integer, {column})"
    return f"greatest({asked} - amount_if(has_machine(sandbox.state, frozen_from), {column}), 0)"


_USAGE = f"""
    WITH counted AS (
        SELECT sum(sandboxes) AS sandboxes, sum(vcpu) AS vcpu, sum(memory_mib) AS memory_mib,
            sum(storage_mib) AS storage_mib, coalesce(sum(template_changes), 0) AS changes
        FROM quota_usage WHERE organization_id = $id
    ), starting AS (
        SELECT coalesce(sum(vcpu), 0) AS vcpu, coalesce(sum(memory_mib), 0) AS memory_mib FROM (
            SELECT max({_added("vcpu")}) AS vcpu, max({_added("memory_mib")}) AS memory_mib
            FROM operations, LATERAL (
                -- LIMIT makes the planner look each up by its id.
                SELECT vcpu, memory_mib, state, frozen_from FROM sandboxes WHERE id = sandbox_id LIMIT 1
            ) AS sandbox
            WHERE organization_id = $id AND completed_at IS NULL AND kind IN ({_STARTING_KINDS})
              AND (kind <> '{OperationKind.UPDATE}' OR arguments ? 'size') AND sandbox.state <> 'deleted'
            GROUP BY sandbox_id
        ) AS added
    ), cached AS (
        SELECT template_usage.storage_mib FROM template_usage JOIN counted USING (changes)
        WHERE organization_id = $id
    ), named AS MATERIALIZED (
        SELECT coalesce((SELECT storage_mib FROM cached), (
            SELECT sum(min_disk_mib) FROM templates
            WHERE digest IN (SELECT digest FROM template_names WHERE organization_id = $id)
        ), 0) AS storage_mib
    ), stored AS (
        INSERT INTO template_usage SELECT $id, changes, named.storage_mib FROM counted, named
        WHERE (SELECT $has_lock::boolean) AND NOT EXISTS (SELECT FROM cached)
        ON CONFLICT (organization_id) DO UPDATE
        SET changes = excluded.changes, storage_mib = excluded.storage_mib
    )
    SELECT sandboxes, counted.vcpu + starting.vcpu AS vcpu,
        counted.memory_mib + starting.memory_mib AS memory_mib,
        coalesce(counted.storage_mib, 0) + named.storage_mib AS storage_mib
    FROM counted, starting, named
"""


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
    used = await get_usage(connection, organization_id, has_lock=True)
    for quota in grown:
        if quota in quotas and used[quota] > quotas[quota]:
            raise QuotaExceeded(
                f"the organization's quota for {quota} is {quotas[quota]}, and this would make {used[quota]}"
                + (f": {purpose} takes a sandbox" if purpose else ""),
                quota=str(quota),
            )


async def get_usage(
    connection: Connection, organization_id: UUID, *, has_lock: bool = False
) -> dict[Quota, int]:
    """A sandbox's processors and memory count from the moment that it is asked to run.

    Only the holder of the lock of `enforce` renews the cached sum of templates, so nobody waits for its row.
    """
    [row] = await sql.fetch_rows(connection, _USAGE, id=organization_id, has_lock=has_lock)
    return {quota: int(row[quota] or 0) for quota in Quota}
