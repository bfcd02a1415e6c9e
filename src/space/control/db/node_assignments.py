"""Queries for the node, and on Kubernetes the Pod, that each sandbox is assigned to."""

from collections.abc import Mapping, Sequence

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.sandboxes import IS_LIVE, SANDBOX
from space.control.db.sql import RowMapper
from space.control.db.waiters import WAITING
from space.control.records.nodes import ExpectedMachine
from space.control.records.sandboxes import SandboxRecord
from space.model.errors import Conflict, ServiceUnavailable
from space.model.lifecycle import WITHOUT_MACHINE, State

_ON_NODE = "node = $node AND state <> 'deleted'"
_IS_LOST = "SELECT is_lost FROM nodes WHERE name = $node FOR SHARE"
_EXPECTED = RowMapper(ExpectedMachine, "sandboxes")


async def assign(connection: Connection, sandbox: SandboxRecord, node: str | None, pod: str | None) -> None:
    query = """
        UPDATE sandboxes SET node = $node, pod = $pod
        WHERE (id, generation) = ($sandbox.id, $sandbox.generation) RETURNING true
    """
    if not await sql.fetch_bool(connection, query, sandbox=sandbox, node=node, pod=pod):
        raise Conflict("a later operation on the sandbox has overtaken this one")


async def unassign_from_lost(connection: Connection, sandbox: SandboxRecord, node: str) -> None:
    """Locks the node's row, so that the node cannot be told meanwhile to thaw the sandbox."""
    async with connection.transaction():
        if await sql.fetch_value(connection, _IS_LOST, node=node) is False:
            raise ServiceUnavailable(f"node {node} is coming back")
        await assign(connection, sandbox, None, None)


async def reassign_to_lost(connection: Connection, sandbox: SandboxRecord, node: str) -> bool:
    """Undoes `unassign_from_lost` if the node is still lost, and returns whether it is."""
    async with connection.transaction():
        if is_lost := await sql.fetch_bool(connection, _IS_LOST, node=node):
            await assign(connection, sandbox, node, None)
    return is_lost


async def find_node(connection: Connection, sandbox_id: str) -> str | None:
    query = "SELECT node FROM sandboxes WHERE id = $id"
    node: str | None = await sql.fetch_value(connection, query, id=sandbox_id)
    return node


async def list_ids(connection: Connection, node: str) -> list[str]:
    return await sql.fetch_column(connection, f"SELECT id FROM sandboxes WHERE {_ON_NODE}", node=node)


async def count_machines(connection: Connection) -> dict[str, tuple[int, int]]:
    """Counts, by node, the sandboxes that have or need a machine, and those of them that wait for room."""
    query = f"""
        SELECT node, count(*), count(*) FILTER (WHERE id IN (SELECT sandbox_id FROM {WAITING}))
        FROM sandboxes WHERE node IS NOT NULL AND state <> ALL ($states) GROUP BY node
    """
    rows = await sql.fetch_rows(connection, query, states=WITHOUT_MACHINE)
    return {row[0]: (row[1], row[2]) for row in rows}


async def list_expected_machines(connection: Connection, node: str) -> list[ExpectedMachine]:
    query = f"""
        SELECT {_EXPECTED.columns} FROM sandboxes
        WHERE {_ON_NODE} AND (state IN ('running', 'paused') OR frozen_from IS NOT NULL)
          AND lease_expires_at IS NULL
    """
    return await _EXPECTED.fetch_all(connection, query, node=node)


async def list_live(connection: Connection, node: str) -> list[SandboxRecord]:
    query = f"SELECT {SANDBOX.columns} FROM sandboxes WHERE {_ON_NODE} AND {IS_LIVE}"
    return await SANDBOX.fetch_all(connection, query, node=node, without_machine=WITHOUT_MACHINE)


async def filter_ended(connection: Connection, node: str, sandbox_ids: Sequence[str]) -> list[str]:
    """Returns those of the sandboxes that should have no machine on the node."""
    return await _filter(connection, node, sandbox_ids, WITHOUT_MACHINE)


async def filter_orphans(connection: Connection, node: str, sandbox_ids: Sequence[str]) -> list[str]:
    """Returns those of the sandboxes that should have neither a machine nor a disk on the node."""
    return await _filter(connection, node, sandbox_ids, (State.SUSPENDED, State.DELETED))


async def _filter(
    connection: Connection, node: str, sandbox_ids: Sequence[str], states: Sequence[State]
) -> list[str]:
    query = """
        SELECT listed FROM unnest($ids::text[]) AS listed LEFT JOIN sandboxes ON id = listed
        WHERE node IS DISTINCT FROM $node OR state = ANY ($states) AND frozen_from IS NULL
          OR state = 'stopped' AND was_stopped_on_request
    """
    return await sql.fetch_column(connection, query, node=node, ids=sandbox_ids, states=states)


async def update_state(
    connection: Connection, machine: ExpectedMachine, state: State, failure: str, *, was_lost: bool
) -> None:
    """Does nothing if an operation has started since the sandbox was read."""
    query = """
        UPDATE sandboxes
        SET state = $state, failure = $failure, was_lost = $was_lost, frozen_from = NULL, updated_at = now()
        WHERE id = $machine.id AND generation = $machine.generation
    """
    await sql.execute(connection, query, machine=machine, state=state, failure=failure, was_lost=was_lost)


async def stop_all_on_lost_nodes(connection: Connection) -> list[str]:
    query = """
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
    return await sql.fetch_column(connection, query)


async def unfreeze(connection: Connection, machine: ExpectedMachine) -> SandboxRecord | None:
    """Gives a sandbox whose node has come back the state that it had before the node was lost."""
    query = f"""
        UPDATE sandboxes
        SET state = frozen_from, frozen_from = NULL, was_lost = false, failure = NULL, updated_at = now(),
            review_at = now()
        WHERE (id, generation) = ($id, $generation) AND frozen_from IS NOT NULL RETURNING {SANDBOX.columns}
    """
    return await SANDBOX.fetch_optional(connection, query, id=machine.id, generation=machine.generation)


async def list_ids_in_pods(connection: Connection, pods: Mapping[str, str | None]) -> list[str]:
    """Given the sandbox id that each Pod is labelled with, returns the ids that are assigned to that Pod."""
    query = """
        SELECT id FROM sandboxes JOIN unnest($ids::text[], $pods::text[]) AS listed (id, pod) USING (id, pod)
    """
    return await sql.fetch_column(connection, query, ids=list(pods.values()), pods=list(pods))


async def filter_unassigned_pods(connection: Connection, pods: Mapping[str, str | None]) -> list[str]:
    """Given the sandbox id that each Pod is labelled with, returns the Pods that their sandbox does
    not use.
    """
    query = """
        SELECT listed.pod FROM unnest($ids::text[], $pods::text[]) AS listed (id, pod)
        LEFT JOIN sandboxes USING (id)
        WHERE sandboxes.pod IS DISTINCT FROM listed.pod AND lease_expires_at IS NULL
    """
    return await sql.fetch_column(connection, query, ids=list(pods.values()), pods=list(pods))


async def unassign_unused_pods(connection: Connection) -> list[str]:
    """Takes their Pods from the sandboxes that have no machine, and returns the Pods' names."""
    query = """
        WITH unused AS (
            SELECT id, pod FROM sandboxes
            WHERE pod IS NOT NULL AND state IN ('suspended', 'stopped', 'failed', 'deleted')
              AND lease_expires_at IS NULL AND frozen_from IS NULL FOR NO KEY UPDATE SKIP LOCKED
        ) UPDATE sandboxes SET pod = NULL FROM unused WHERE sandboxes.id = unused.id RETURNING unused.pod
    """
    return await sql.fetch_column(connection, query)
