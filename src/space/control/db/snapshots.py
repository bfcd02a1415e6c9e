"""Queries for snapshots. A row exists before any of its data does, and until all of that is gone."""

import asyncpg

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.filters import IN_SCOPE
from space.control.db.sandboxes import CONFIG_COLUMNS
from space.control.db.sql import RowMapper
from space.control.records.callers import Caller, PageRequest
from space.control.records.sandboxes import SandboxRecord
from space.control.records.snapshots import DescribedSnapshot, SnapshotRecord
from space.model import limits
from space.model.errors import Conflict, FailedPrecondition, NotFound
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind
from space.model.text import printable
from space.rpc.worker.messages import StoredSnapshot

_SNAPSHOT = RowMapper(SnapshotRecord, "snapshots")
_SELECT = f"SELECT {_SNAPSHOT.columns} FROM snapshots"
_DESCRIBED = RowMapper(
    DescribedSnapshot,
    "snapshots",
    project="(SELECT name FROM projects WHERE id = snapshots.project_id)",
    sandbox_name="(SELECT name FROM sandboxes WHERE id = snapshots.sandbox_id)",
    is_sandbox_deleted="""coalesce(
        (SELECT state = 'deleted' FROM sandboxes WHERE id = snapshots.sandbox_id), true
    )""",
    is_build_cache="EXISTS (SELECT FROM build_cache WHERE snapshot_id = snapshots.id)",
)
# `space down` inserts snapshots before an upgrade's migrations. `mark_ready` copies every column anyway.
_FIRST_COLUMNS = CONFIG_COLUMNS.replace(", host_mounts", "")
# A snapshot that has lost its name is kept, unlisted, for as long as it is some sandbox's last.
_IS_LISTED = f"""state = 'ready' AND (name IS NOT NULL OR made_by = '{OperationKind.SUSPEND}' AND EXISTS (
    SELECT FROM sandboxes WHERE sandboxes.id = snapshots.sandbox_id AND snapshot_id = snapshots.id
))"""
_HAS_NO_OPERATION = (
    "NOT EXISTS (SELECT FROM operations WHERE snapshot_id = snapshots.id AND completed_at IS NULL)"
)


async def insert(
    connection: Connection, sandbox: SandboxRecord, made_by: OperationKind, name: str | None = None
) -> str:
    """Returns the snapshot's id. Needs a transaction."""
    if name is not None:
        query = "SELECT count(name) FROM snapshots WHERE organization_id = $owner AND state <> 'deleted'"
        if await sql.fetch_int(connection, query, owner=sandbox.organization_id) >= limits.MAX_SNAPSHOTS:
            raise FailedPrecondition(f"an organization may have {limits.MAX_SNAPSHOTS} named snapshots")
    snapshot_id = IdKind.SNAPSHOT.new()
    query = f"""
        INSERT INTO snapshots (id, organization_id, sandbox_id, made_by, name, state, {_FIRST_COLUMNS})
        SELECT $id, organization_id, id, $made_by, $name, 'creating', {_FIRST_COLUMNS}
        FROM sandboxes WHERE id = $sandbox_id
    """
    try:
        await sql.execute(
            connection, query, id=snapshot_id, sandbox_id=sandbox.id, made_by=made_by, name=name
        )
    except asyncpg.UniqueViolationError:
        raise Conflict(f"the sandbox already has a snapshot named {name}", field="name") from None
    return snapshot_id


async def find(connection: Connection, snapshot_id: str | None) -> SnapshotRecord | None:
    return await _SNAPSHOT.fetch_optional(connection, f"{_SELECT} WHERE id = $id", id=snapshot_id)


async def get(
    connection: Connection, caller: Caller, id_or_name: str, sandbox_id: str | None = None
) -> SnapshotRecord:
    """A name counts only with a sandbox. The snapshot cannot be deleted until the transaction ends."""
    query = f"""
        {_SELECT} WHERE {IN_SCOPE} AND {_IS_LISTED} AND coalesce(sandbox_id = $sandbox_id, true)
          AND (id = lower($id_or_name) OR (name = $id_or_name AND sandbox_id = $sandbox_id))
        FOR SHARE
    """
    snapshot = await _SNAPSHOT.fetch_optional(
        connection, query, id_or_name=id_or_name, sandbox_id=sandbox_id, caller=caller
    )
    if not snapshot:
        raise NotFound(
            f"{'the sandbox has' if sandbox_id else 'there is'} no snapshot {printable(id_or_name)}"
        )
    return snapshot


async def describe(
    connection: Connection, caller: Caller, snapshot_id: str, sandbox_id: str | None = None
) -> DescribedSnapshot:
    """Needs a transaction."""
    await get(connection, caller, snapshot_id, sandbox_id)
    query = f"SELECT {_DESCRIBED.columns} FROM snapshots WHERE id = $id"
    return await _DESCRIBED.fetch_one(connection, query, id=snapshot_id)


async def list_page(
    connection: Connection, caller: Caller, page: PageRequest, sandbox_id: str | None
) -> list[DescribedSnapshot]:
    """Returns the named snapshots and those that sandboxes were last suspended in, newest first."""
    query = f"""
        SELECT {_DESCRIBED.columns} FROM snapshots
        WHERE {IN_SCOPE} AND {_IS_LISTED} AND coalesce(sandbox_id = $sandbox_id, true) AND id < $page.before
        ORDER BY id DESC LIMIT $page.limit
    """
    return await _DESCRIBED.fetch_all(connection, query, caller=caller, page=page, sandbox_id=sandbox_id)


async def list_checkpoints(
    connection: Connection,
    caller: Caller,
    page: PageRequest,
    id_or_alias: str | None,
    sandbox_id: str | None = None,
) -> list[SnapshotRecord]:
    """Returns named snapshots newest first, without the build cache's.

    An alias is looked up in the caller's own project, with or without its tag.
    """
    query = f"""
        {_SELECT} WHERE {IN_SCOPE} AND state = 'ready' AND name IS NOT NULL AND id < $page.before
          AND ($wanted::text IS NULL OR id = $wanted
              OR project_id = $caller.project_id AND $wanted IN (alias, split_part(alias, ':', 1)))
          AND coalesce(sandbox_id = $sandbox_id, true)
          AND NOT EXISTS (SELECT FROM build_cache WHERE snapshot_id = snapshots.id)
        ORDER BY id DESC LIMIT $page.limit
    """
    return await _SNAPSHOT.fetch_all(
        connection, query, caller=caller, page=page, wanted=id_or_alias, sandbox_id=sandbox_id
    )


async def move_alias(connection: Connection, snapshot: SnapshotRecord, alias: str) -> None:
    """Deletes the project's snapshot that had the alias until now. Needs a transaction."""
    query = "SELECT FROM projects WHERE id = $id FOR NO KEY UPDATE"
    await sql.execute(connection, query, id=snapshot.project_id)
    query = "UPDATE snapshots SET name = NULL, alias = NULL WHERE (project_id, alias) = ($project_id, $alias)"
    await sql.execute(connection, query, project_id=snapshot.project_id, alias=alias)
    query = "UPDATE snapshots SET alias = $alias WHERE id = $id"
    await sql.execute(connection, query, id=snapshot.id, alias=alias)


async def add_node(connection: Connection, snapshot_id: str, node: str) -> None:
    query = "UPDATE snapshots SET nodes = array_remove(nodes, $node) || $node::text WHERE id = $id"
    await sql.execute(connection, query, id=snapshot_id, node=node)


async def mark_temporary(connection: Connection, snapshot_id: str | None) -> None:
    """A temporary snapshot is deleted once its sandbox is."""
    await sql.execute(connection, "UPDATE snapshots SET is_temporary = true WHERE id = $id", id=snapshot_id)


async def mark_ready(
    connection: Connection, snapshot_id: str, sandbox: SandboxRecord, stored: StoredSnapshot | None
) -> None:
    """Raises Conflict if another reconciler has taken the sandbox over."""
    query = f"""
        WITH sandbox AS (
            SELECT {CONFIG_COLUMNS} FROM sandboxes WHERE id = $sandbox.id AND generation = $sandbox.generation
            FOR SHARE
        )
        UPDATE snapshots SET state = 'ready', digest = $stored.digest, size_bytes = $stored.size_bytes,
            ({CONFIG_COLUMNS}) = (SELECT {CONFIG_COLUMNS} FROM sandbox)
        WHERE id = $id AND EXISTS (SELECT FROM sandbox) RETURNING true
    """
    if not await sql.fetch_bool(connection, query, id=snapshot_id, sandbox=sandbox, stored=stored):
        raise Conflict("a later operation on the sandbox has overtaken this one")


async def delete(connection: Connection, caller: Caller, snapshot_id: str) -> None:
    """Removes the snapshot's name. Operations that have been accepted can still use it."""
    query = f"""
        UPDATE snapshots SET name = NULL, alias = NULL
        WHERE (id, state) = ($id, 'ready') AND {IN_SCOPE} AND name IS NOT NULL RETURNING true
    """
    if not await sql.fetch_bool(connection, query, id=snapshot_id, caller=caller):
        await get(connection, caller, snapshot_id)
        raise Conflict(
            "this is where its sandbox was last suspended; it goes with the next snapshot, or the sandbox"
        )


async def mark_garbage(connection: Connection) -> list[SnapshotRecord]:
    """Marks the snapshots that nothing needs as deleted, and returns those whose data can be removed."""
    query = """
        UPDATE snapshots SET name = NULL, alias = NULL
        WHERE is_temporary AND name IS NOT NULL
          AND NOT EXISTS (SELECT FROM sandboxes WHERE id = snapshots.sandbox_id AND state <> 'deleted')
    """
    await sql.execute(connection, query)
    query = f"""
        UPDATE snapshots SET state = 'deleted'
        WHERE (state = 'creating' OR state = 'ready' AND name IS NULL) AND {_HAS_NO_OPERATION}
          AND NOT EXISTS (SELECT FROM sandboxes WHERE snapshot_id = snapshots.id)
    """
    await sql.execute(connection, query)
    # A statement of its own, so that it sees the operations of whoever had locked one of those rows.
    query = f"{_SELECT} WHERE state = 'deleted' AND {_HAS_NO_OPERATION} ORDER BY id DESC LIMIT 1000"
    return await _SNAPSHOT.fetch_all(connection, query)


async def purge(connection: Connection, snapshot_id: str) -> None:
    """Removes the row of a snapshot whose data is gone."""
    await sql.execute(connection, "DELETE FROM snapshots WHERE id = $id", id=snapshot_id)
