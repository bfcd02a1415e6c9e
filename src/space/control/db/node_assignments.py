"""Which node each sandbox is on, as the database holds it."""

from collections.abc import Sequence
from dataclasses import dataclass

from space.control.db.database import Connection
from space.control.db.sandboxes import SandboxRecord
from space.model.errors import Conflict, ServiceUnavailable
from space.model.lifecycle import WITHOUT_MACHINE, State

_ON_NODE = "node = $1 AND state <> 'deleted'"
_IS_LOST = "SELECT is_lost FROM nodes WHERE name = $1 FOR SHARE"


@dataclass(frozen=True)
class AtRest:
    """A sandbox that no controller holds, and that has a machine unless its node has been lost."""

    id: str
    generation: int
    state: str
    frozen_from: str | None


async def settle(connection: Connection, sandbox: SandboxRecord, node: str | None, pod: str | None) -> None:
    query = "UPDATE sandboxes SET node = $3, pod = $4 WHERE (id, generation) = ($1, $2) RETURNING true"
    if not await connection.fetchval(query, sandbox.id, sandbox.generation, node, pod):
        raise Conflict("a later operation on the sandbox has overtaken this one")


async def abandon(connection: Connection, sandbox: SandboxRecord, node: str) -> None:
    """Leaves a lost node. Its row is held, so that the node cannot be told meanwhile to thaw the sandbox."""
    async with connection.transaction():
        if await connection.fetchval(_IS_LOST, node) is False:
            raise ServiceUnavailable(f"node {node} is coming back")
        await settle(connection, sandbox, None, None)


async def return_to(connection: Connection, sandbox: SandboxRecord, node: str) -> bool:
    """Undoes `abandon`, if the node is still lost."""
    async with connection.transaction():
        if is_lost := await connection.fetchval(_IS_LOST, node):
            await settle(connection, sandbox, node, None)
    return bool(is_lost)


async def node_of(connection: Connection, sandbox_id: str) -> str | None:
    node: str | None = await connection.fetchval("SELECT node FROM sandboxes WHERE id = $1", sandbox_id)
    return node


async def ids_on(connection: Connection, node: str) -> list[str]:
    return [row[0] for row in await connection.fetch(f"SELECT id FROM sandboxes WHERE {_ON_NODE}", node)]


async def counts(connection: Connection) -> dict[str, int]:
    """Of those with a machine, by node."""
    query = "SELECT node, count(*) FROM sandboxes WHERE node IS NOT NULL AND state <> ALL ($1) GROUP BY node"
    return {row[0]: row[1] for row in await connection.fetch(query, WITHOUT_MACHINE)}


async def at_rest(connection: Connection, node: str) -> list[AtRest]:
    query = f"""
        SELECT id, generation, state, frozen_from FROM sandboxes
        WHERE {_ON_NODE} AND (state IN ('running', 'paused') OR frozen_from IS NOT NULL)
          AND lease_expires_at IS NULL
    """
    return [AtRest(*row) for row in await connection.fetch(query, node)]


async def live(connection: Connection, node: str) -> list[SandboxRecord]:
    query = f"""
        SELECT * FROM sandboxes
        WHERE {_ON_NODE} AND (state <> ALL ($2) OR frozen_from IS NOT NULL) AND state <> 'deleting'
    """
    return [SandboxRecord(**row) for row in await connection.fetch(query, node, WITHOUT_MACHINE)]


async def ended(connection: Connection, node: str, sandbox_ids: Sequence[str]) -> list[str]:
    """Those that should have no machine there."""
    return await _except(connection, node, sandbox_ids, WITHOUT_MACHINE)


async def unwanted(connection: Connection, node: str, sandbox_ids: Sequence[str]) -> list[str]:
    """Those that should have neither a machine nor a disk there."""
    return await _except(connection, node, sandbox_ids, (State.SUSPENDED, State.DELETED))


async def _except(
    connection: Connection, node: str, sandbox_ids: Sequence[str], states: Sequence[State]
) -> list[str]:
    rows = await connection.fetch(
        """
        SELECT listed FROM unnest($2::text[]) AS listed LEFT JOIN sandboxes ON id = listed
        WHERE node IS DISTINCT FROM $1 OR state = ANY ($3) AND frozen_from IS NULL
        """,
        *(node, sandbox_ids, states),
    )
    return [row[0] for row in rows]


async def mark_state(connection: Connection, seen: AtRest, state: State, why: str, *, was_lost: bool) -> None:
    """Unless an operation has taken it over since it was seen."""
    await connection.execute(
        """
        UPDATE sandboxes SET state = $4, failure = $3, was_lost = $5, frozen_from = NULL, updated_at = now()
        WHERE id = $1 AND generation = $2
        """,
        *(seen.id, seen.generation, why, state, was_lost),
    )


async def stop_those_on_lost_nodes(connection: Connection) -> list[str]:
    rows = await connection.fetch(
        """
        WITH lost AS (SELECT name FROM nodes WHERE is_lost FOR SHARE)
        UPDATE sandboxes SET state = 'stopped', frozen_from = state, was_lost = true, updated_at = now(),
            failure = 'its node, ' || node || ', was lost. It runs on if the node comes back; ' || CASE
                WHEN snapshot_id IS NULL THEN 'it has no snapshot, so start gives it its template''s files'
                ELSE 'until then, wake returns it to its last snapshot' END
        WHERE id IN (
            SELECT id FROM sandboxes WHERE node = ANY (ARRAY(SELECT name FROM lost)) AND state <> 'deleted'
              AND state IN ('running', 'paused') AND lease_expires_at IS NULL FOR NO KEY UPDATE SKIP LOCKED
        ) RETURNING id
        """
    )
    return [row[0] for row in rows]


async def revive(connection: Connection, seen: AtRest) -> SandboxRecord | None:
    row = await connection.fetchrow(
        """
        UPDATE sandboxes
        SET state = frozen_from, frozen_from = NULL, was_lost = false, failure = NULL, updated_at = now(),
            review_at = now()
        WHERE (id, generation) = ($1, $2) AND frozen_from IS NOT NULL RETURNING *
        """,
        *(seen.id, seen.generation),
    )
    return SandboxRecord(**row) if row else None
