"""Queries for what a shortage of memory does to sandboxes."""

from space.control.db import sandboxes, sql
from space.control.db.database import Connection
from space.control.db.sandboxes import SANDBOX
from space.control.records.sandboxes import SandboxRecord
from space.model.memory import PressureEffect


async def list_suspendable(connection: Connection, node: str, sandbox_ids: list[str]) -> list[SandboxRecord]:
    """Leaves out helpers, which nothing would wake, and those that the host paused for want of disk."""
    query = f"""
        SELECT {SANDBOX.columns} FROM sandboxes
        WHERE id = ANY ($ids) AND node = $node AND helper_for IS NULL AND failure IS NULL
    """
    ids = await sandboxes.filter_evacuable(connection, sandbox_ids)
    return await SANDBOX.fetch_all(connection, query, ids=ids, node=node)


async def mark(connection: Connection, sandbox_id: str, effect: PressureEffect) -> None:
    query = "UPDATE sandboxes SET memory_pressure = $effect WHERE id = $id"
    await sql.execute(connection, query, id=sandbox_id, effect=effect)


async def mark_slowed(connection: Connection, node: str, sandbox_ids: list[str]) -> bool:
    """Marks these of the node's sandboxes, and no others. Returns False if it skipped a locked one."""
    query = """
        WITH wrong AS (
            SELECT id FROM sandboxes WHERE node = $node AND state <> 'deleted' AND CASE
                WHEN id = ANY ($ids) THEN memory_pressure IS NULL AND state = 'running'
                ELSE memory_pressure = 'slowed' END
        ), changed AS (
            UPDATE sandboxes SET memory_pressure = CASE WHEN id = ANY ($ids) THEN 'slowed' END WHERE id IN (
                SELECT id FROM sandboxes WHERE id IN (SELECT id FROM wrong)
                  AND coalesce(memory_pressure = 'slowed', true) FOR NO KEY UPDATE SKIP LOCKED
            ) RETURNING id
        )
        SELECT (SELECT count(*) FROM wrong) = (SELECT count(*) FROM changed)
    """
    return await sql.fetch_bool(connection, query, node=node, ids=sandbox_ids)
