"""Queries for the queue of operations that wait for room. A row counts until its operation has ended."""

from collections.abc import Mapping
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.sql import RowMapper
from space.control.records.operations import OperationCause
from space.control.records.waiters import NewWaiter, WaiterGroup, WaiterRecord
from space.model.errors import WAITING_FOR_ROOM
from space.model.lifecycle import OperationKind

_WAITER = RowMapper(
    WaiterRecord,
    "waiters",
    served_at="coalesce(extract(epoch FROM queue_turns.served_at)::float, 0)",
    blocked_s="extract(epoch FROM now() - blocked_at)::float",
    earlier_blocked_s="coalesce(queue_turns.blocked_s, 0)",
)
_GROUP = RowMapper(
    WaiterGroup,
    "operations",
    organization="organizations.name",
    count="count(*)",
    memory_mib="sum(waiters.memory_mib)",
    sandbox_id="(array_agg(sandbox_id ORDER BY position))[1]",
    reason="(array_agg(reason ORDER BY blocked_at, position))[1]",
    since="min(operations.created_at)",
)
WAITING = """
    waiters JOIN operations ON operations.id = operation_id
        AND operations.completed_at IS NULL AND NOT is_starting
"""


async def upsert(connection: Connection, left_s: Mapping[NewWaiter, float]) -> None:
    """A waiter keeps the deadline that it got first."""
    query = """
        INSERT INTO waiters (
            operation_id, generation, is_wake, runtime, isolation, memory_mib, node, reason, is_starting,
            blocked_at, ends_at
        )
        SELECT id, $generation, $is_wake, $runtime, $isolation, $memory_mib, $node, $reason, $is_starting,
            CASE WHEN $is_blocked THEN now() END, now() + make_interval(secs => $left_s)
        FROM operations WHERE id = $operation_id
        ON CONFLICT (operation_id) DO UPDATE
        SET generation = $generation, node = $node, reason = $reason, is_starting = $is_starting,
            blocked_at = coalesce(waiters.blocked_at, excluded.blocked_at)
        WHERE waiters.generation <= $generation
    """
    rows = [vars(waiter) | vars(waiter.needs) | {"left_s": left} for waiter, left in left_s.items()]
    await sql.execute_many(connection, query, rows)


async def delete(connection: Connection, generations: Mapping[str, int], served_ids: list[UUID]) -> None:
    """Removes waiters. `served_ids` are the organizations of which one has started."""
    query = """
        WITH gone AS (
            DELETE FROM waiters USING unnest($ids::text[], $generations::bigint[]) AS given (id, generation)
            WHERE operation_id = given.id AND waiters.generation <= given.generation
            RETURNING id, extract(epoch FROM now() - blocked_at)::float AS blocked_s
        ), given_up AS (
            SELECT organization_id AS id, sum(blocked_s) AS blocked_s FROM gone JOIN operations USING (id)
            WHERE blocked_s IS NOT NULL AND organization_id <> ALL ($served) GROUP BY 1
        )
        INSERT INTO queue_turns AS turns
        SELECT id, NULL, blocked_s FROM given_up
        UNION ALL SELECT id, now(), 0 FROM organizations WHERE id = ANY ($served) ORDER BY id
        ON CONFLICT (organization_id) DO UPDATE
        SET served_at = coalesce(excluded.served_at, turns.served_at),
            blocked_s = excluded.blocked_s + CASE WHEN excluded.served_at IS NULL
                THEN turns.blocked_s ELSE 0 END
    """
    ids, numbers = list(generations), list(generations.values())
    await sql.execute(connection, query, ids=ids, generations=numbers, served=served_ids)


async def list_front(connection: Connection, limit: int) -> list[WaiterRecord]:
    """Of each organization's waiters with the same needs, returns the first `limit`."""
    query = f"""
        SELECT {_WAITER.columns} FROM (
            SELECT waiters.*, organization_id, position, row_number() OVER (
                PARTITION BY organization_id, is_wake, runtime, isolation, memory_mib, node ORDER BY position
            ) AS place FROM {WAITING}
        ) AS waiters LEFT JOIN queue_turns USING (organization_id) WHERE place <= $limit
    """
    return await _WAITER.fetch_all(connection, query, limit=limit)


async def list_abandoned(connection: Connection) -> dict[str, OperationKind]:
    """Returns the waiters that hold up a delete, a stop or a shutdown, each with the kind of that.

    A fork's child holds up its parent's too.
    """
    query = f"""
        SELECT operation_id, later.kind FROM {WAITING},
            unnest(ARRAY[operations.sandbox_id, operations.arguments ->> 'forked_from']) AS held (id),
            operations AS later
        WHERE later.sandbox_id = held.id AND later.completed_at IS NULL
          AND (later.kind IN ('{OperationKind.DELETE}', '{OperationKind.STOP}')
            OR later.arguments ->> 'cause' = '{OperationCause.SHUTDOWN}')
    """
    return {row[0]: OperationKind(row[1]) for row in await sql.fetch_rows(connection, query)}


async def find(connection: Connection, operation_id: str) -> tuple[str, float] | None:
    """Returns why the operation waits, and the seconds until its deadline."""
    query = f"""
        SELECT reason, extract(epoch FROM ends_at - now())::float FROM {WAITING} WHERE operation_id = $id
    """
    row = await sql.fetch_row(connection, query, id=operation_id)
    return (row[0], row[1]) if row else None


async def list_messages(connection: Connection, sandbox_ids: list[str]) -> dict[str, str]:
    """Returns a message for each of the sandboxes that waits."""
    query = f"SELECT sandbox_id, reason FROM {WAITING} WHERE sandbox_id = ANY ($ids)"
    return {
        row[0]: WAITING_FOR_ROOM + row[1] for row in await sql.fetch_rows(connection, query, ids=sandbox_ids)
    }


async def count_by_kind(connection: Connection) -> dict[OperationKind, int]:
    query = f"SELECT kind, count(*) FROM {WAITING} GROUP BY 1"
    return {OperationKind(row[0]): row[1] for row in await sql.fetch_rows(connection, query)}


async def list_groups(
    connection: Connection, organization_id: UUID | None, project_id: UUID | None
) -> list[WaiterGroup]:
    """Returns the longest wait first. None stands for every organization, or every project."""
    query = f"""
        SELECT {_GROUP.columns} FROM {WAITING}
        JOIN sandboxes ON sandboxes.id = sandbox_id
        JOIN organizations ON organizations.id = operations.organization_id
        WHERE coalesce(organizations.id = $owner, true) AND coalesce(project_id = $project_id, true)
        GROUP BY 1, 2 ORDER BY since
    """
    return await _GROUP.fetch_all(connection, query, owner=organization_id, project_id=project_id)
