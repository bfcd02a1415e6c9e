"""Snapshots as the database holds them. A row is there for longer than any of its data."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

import asyncpg

from space.control.db.database import Connection
from space.control.db.sandboxes import LINEAGE, Lineage, SandboxRecord
from space.control.tenancy.callers import Caller, in_reach
from space.model import limits
from space.model.errors import Conflict, FailedPrecondition, NotFound
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind
from space.model.text import printable
from space.rpc.worker.messages import SnapshotRef, StoredSnapshot

# One that has lost its name lasts, unlisted, for as long as it is some sandbox's last.
_IS_LISTED = f"""state = 'ready' AND (name IS NOT NULL OR made_by = '{OperationKind.SUSPEND}' AND EXISTS (
    SELECT FROM sandboxes WHERE sandboxes.id = snapshots.sandbox_id AND snapshot_id = snapshots.id
))"""
_IS_UNNEEDED = "NOT EXISTS (SELECT FROM operations WHERE snapshot_id = snapshots.id AND completed_at IS NULL)"


@dataclass(frozen=True)
class SnapshotRecord(Lineage):
    """One row. Its state is creating, ready or deleted."""

    id: str
    organization_id: UUID
    project_id: UUID
    sandbox_id: str
    made_by: str
    name: str | None
    state: str
    digest: str | None
    size_bytes: int | None
    created_at: datetime
    alias: str | None
    nodes: list[str]
    is_temporary: bool

    @property
    def saved(self) -> SnapshotRef:
        return SnapshotRef(self.id, self.spec, self.digest)


async def add(
    connection: Connection, sandbox: SandboxRecord, made_by: OperationKind, name: str | None = None
) -> str:
    """Its id. Needs a transaction."""
    if name is not None:
        query = "SELECT count(name) FROM snapshots WHERE organization_id = $1 AND state <> 'deleted'"
        if await connection.fetchval(query, sandbox.organization_id) >= limits.MAX_SNAPSHOTS:
            raise FailedPrecondition(f"an organization may have {limits.MAX_SNAPSHOTS} named snapshots")
    snapshot_id = IdKind.SNAPSHOT.new()
    try:
        await connection.execute(
            f"""
            INSERT INTO snapshots (id, organization_id, sandbox_id, made_by, name, state, {LINEAGE})
            SELECT $1, organization_id, id, $3, $4, 'creating', {LINEAGE} FROM sandboxes WHERE id = $2
            """,
            *(snapshot_id, sandbox.id, made_by, name),
        )
    except asyncpg.UniqueViolationError:
        raise Conflict(f"the sandbox already has a snapshot named {name}", field="name") from None
    return snapshot_id


async def find(connection: Connection, snapshot_id: str | None) -> SnapshotRecord | None:
    row = await connection.fetchrow("SELECT * FROM snapshots WHERE id = $1", snapshot_id)
    return SnapshotRecord(**row) if row else None


async def get(
    connection: Connection, caller: Caller, named: str, sandbox_id: str | None = None
) -> SnapshotRecord:
    """By its id, or with a sandbox also by its name. It cannot be deleted until the transaction ends."""
    row = await connection.fetchrow(
        f"""
        SELECT * FROM snapshots
        WHERE {in_reach(3)} AND {_IS_LISTED} AND coalesce(sandbox_id = $2, true)
          AND (id = lower($1) OR (name = $1 AND sandbox_id = $2))
        FOR SHARE
        """,
        *(named, sandbox_id, *caller.reach),
    )
    if not row:
        raise NotFound(f"{'the sandbox has' if sandbox_id else 'there is'} no snapshot {printable(named)}")
    return SnapshotRecord(**row)


async def newest(
    connection: Connection, caller: Caller, sandbox_id: str | None, before: str | None, limit: int
) -> list[SnapshotRecord]:
    """The named ones, and those that sandboxes were last suspended in."""
    rows = await connection.fetch(
        f"""
        SELECT * FROM snapshots
        WHERE {in_reach(4)} AND {_IS_LISTED} AND coalesce(sandbox_id = $1, true) AND id < $2
        ORDER BY id DESC LIMIT $3
        """,
        *(sandbox_id, before or "~", limit, *caller.reach),
    )
    return [SnapshotRecord(**row) for row in rows]


async def checkpoints(
    connection: Connection,
    caller: Caller,
    *,
    named: str | None,
    sandbox_id: str | None = None,
    before: str | None = None,
    limit: int = limits.MAX_SNAPSHOTS,
) -> list[SnapshotRecord]:
    """Newest first, without the build cache's.

    `named` is an id, or an alias in the caller's own project, with or without its tag.
    """
    rows = await connection.fetch(
        f"""
        SELECT * FROM snapshots
        WHERE {in_reach(6)} AND state = 'ready' AND name IS NOT NULL AND id < $4
          AND ($2::text IS NULL OR id = $2 OR project_id = $1 AND $2 IN (alias, split_part(alias, ':', 1)))
          AND coalesce(sandbox_id = $3, true)
          AND NOT EXISTS (SELECT FROM build_cache WHERE snapshot_id = snapshots.id)
        ORDER BY id DESC LIMIT $5
        """,
        *(caller.project_id, named, sandbox_id, before or "~", limit, *caller.reach),
    )
    return [SnapshotRecord(**row) for row in rows]


async def move_alias(connection: Connection, snapshot: SnapshotRecord, alias: str) -> None:
    """The one of its project that had it is deleted. Needs a transaction."""
    owner = snapshot.project_id
    await connection.execute("SELECT FROM projects WHERE id = $1 FOR NO KEY UPDATE", owner)
    query = "UPDATE snapshots SET name = NULL, alias = NULL WHERE (project_id, alias) = ($1, $2)"
    await connection.execute(query, owner, alias)
    await connection.execute("UPDATE snapshots SET alias = $2 WHERE id = $1", snapshot.id, alias)


async def add_node(connection: Connection, snapshot_id: str, node: str) -> None:
    query = "UPDATE snapshots SET nodes = array_remove(nodes, $2) || $2::text WHERE id = $1"
    await connection.execute(query, snapshot_id, node)


async def mark_temporary(connection: Connection, snapshot_id: str | None) -> None:
    await connection.execute("UPDATE snapshots SET is_temporary = true WHERE id = $1", snapshot_id)


async def mark_ready(
    connection: Connection, snapshot_id: str, sandbox: SandboxRecord, stored: StoredSnapshot | None
) -> None:
    """Unless another controller has taken the sandbox over."""
    is_ours = await connection.fetchval(
        f"""
        WITH ours AS (SELECT * FROM sandboxes WHERE id = $2 AND generation = $3 FOR SHARE)
        UPDATE snapshots SET state = 'ready', digest = $4, size_bytes = $5,
            ({LINEAGE}) = (SELECT {LINEAGE} FROM ours)
        WHERE id = $1 AND EXISTS (SELECT FROM ours) RETURNING true
        """,
        *(
            snapshot_id,
            sandbox.id,
            sandbox.generation,
            stored and stored.digest,
            stored and stored.size_bytes,
        ),
    )
    if not is_ours:
        raise Conflict("a later operation on the sandbox has overtaken this one")


async def delete(connection: Connection, caller: Caller, snapshot_id: str) -> None:
    """Takes its name away. Operations that have been accepted can still use it."""
    query = f"""
        UPDATE snapshots SET name = NULL, alias = NULL WHERE (id, state) = ($1, 'ready') AND {in_reach(2)}
    """
    if not await connection.fetchval(
        f"{query} AND name IS NOT NULL RETURNING true", snapshot_id, *caller.reach
    ):
        await get(connection, caller, snapshot_id)
        raise Conflict(
            "this is where its sandbox was last suspended; it goes with the next snapshot, or the sandbox"
        )


async def unneeded(connection: Connection) -> list[SnapshotRecord]:
    """Those whose data can go."""
    await connection.execute(
        """
        UPDATE snapshots SET name = NULL, alias = NULL
        WHERE is_temporary AND name IS NOT NULL
          AND NOT EXISTS (SELECT FROM sandboxes WHERE id = snapshots.sandbox_id AND state <> 'deleted')
        """
    )
    await connection.execute(
        f"""
        UPDATE snapshots SET state = 'deleted'
        WHERE (state = 'creating' OR state = 'ready' AND name IS NULL) AND {_IS_UNNEEDED}
          AND NOT EXISTS (SELECT FROM sandboxes WHERE snapshot_id = snapshots.id)
        """
    )
    # A statement of its own, which sees the operations of whoever held one of those rows just now.
    rows = await connection.fetch(
        f"SELECT * FROM snapshots WHERE state = 'deleted' AND {_IS_UNNEEDED} ORDER BY id DESC LIMIT 1000"
    )
    return [SnapshotRecord(**row) for row in rows]


async def forget(connection: Connection, snapshot_id: str) -> None:
    await connection.execute("DELETE FROM snapshots WHERE id = $1", snapshot_id)
