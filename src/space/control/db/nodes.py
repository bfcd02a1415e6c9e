"""A cluster's nodes as the database holds them."""

from dataclasses import dataclass, fields
from datetime import datetime, timedelta
from typing import Any

from space.control.db.database import Connection
from space.model import limits
from space.model.errors import Conflict, FailedPrecondition, NotFound, Unauthorized
from space.model.nodes import LOCAL, Peer, new_ticket
from space.rpc.worker.messages import Heartbeat

CHANNEL = "nodes_changed"

_ANNOUNCE = f"SELECT pg_notify('{CHANNEL}', '')"


@dataclass(frozen=True)
class NodeRecord:
    name: str
    ticket: str = ""
    address: str | None = None
    incarnation: str | None = None
    problem: str | None = None
    capacity_mib: int = 0
    committed_mib: int = 0
    heard_at: datetime | None = None
    is_lost: bool = False
    is_fenced: bool = False
    is_cordoned: bool = False
    is_draining: bool = False
    is_leaving: bool = False

    @property
    def is_emptying(self) -> bool:
        return self.is_draining or self.is_leaving

    @property
    def is_open(self) -> bool:
        return not (self.is_lost or self.is_fenced or self.is_cordoned or self.is_emptying or self.problem)


_COLUMNS = ", ".join(column.name for column in fields(NodeRecord))


async def every(connection: Connection, known: list[str]) -> list[tuple[NodeRecord, dict[str, Any] | None]]:
    """Each with its description, unless its incarnation is among those known."""
    rows = await connection.fetch(
        f"SELECT CASE WHEN incarnation <> ALL ($1) THEN description END, {_COLUMNS} FROM nodes ORDER BY name",
        known,
    )
    return [(NodeRecord(*tuple(row)[1:]), row[0]) for row in rows]


async def invite(connection: Connection, name: str) -> str:
    """The ticket for its invitation. One that may still be running sandboxes cannot be replaced."""
    if name == LOCAL:
        raise Conflict(f"{LOCAL} is the name of the api's own host", field="name")
    if await connection.fetchval("SELECT count(*) FROM nodes WHERE name <> $1", name) >= limits.MAX_NODES:
        raise FailedPrecondition(f"a cluster may have {limits.MAX_NODES} nodes")
    ticket: str | None = await connection.fetchval(
        """
        INSERT INTO nodes (name, ticket) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET ticket = $2
        WHERE nodes.is_lost OR nodes.expires_at IS NULL RETURNING ticket
        """,
        *(name, new_ticket()),
    )
    if not ticket:
        raise Conflict(f"node {name} has already joined; stop it and wait until it is lost", field="name")
    return ticket


async def redeem(connection: Connection, invited: Peer) -> str:
    """The ticket for its own certificates. The invitation is then void."""
    query = "UPDATE nodes SET ticket = $3 WHERE (name, ticket) = ($1, $2) RETURNING ticket"
    if not (ticket := await connection.fetchval(query, invited.name, invited.ticket, new_ticket())):
        raise Unauthorized("the invitation has been used, or withdrawn")
    return str(ticket)


async def set_ticket(connection: Connection, name: str, ticket: str) -> None:
    """For a node that Kubernetes vouches for, or the authority's own key."""
    query = "INSERT INTO nodes (name, ticket) VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET ticket = $2"
    await connection.execute(query, name, ticket)


async def void_ticket(connection: Connection, peer: Peer) -> None:
    """It gets no more leases, and so it is lost in the end."""
    query = "UPDATE nodes SET ticket = $3 WHERE (name, ticket) = ($1, $2)"
    await connection.execute(query, peer.name, peer.ticket, new_ticket())
    await connection.execute(_ANNOUNCE)


async def require_member(connection: Connection, peer: Peer) -> None:
    if not await connection.fetchval(
        "SELECT true FROM nodes WHERE (name, ticket) = ($1, $2)", peer.name, peer.ticket
    ):
        raise _no_member(peer)


async def greet(
    connection: Connection,
    peer: Peer,
    address: str,
    incarnation: str,
    description: object,
    problem: str | None,
) -> None:
    if not await connection.fetchval(
        """
        UPDATE nodes SET address = $3, incarnation = $4, description = $5, problem = $6
        WHERE (name, ticket) = ($1, $2) RETURNING true
        """,
        *(peer.name, peer.ticket, address, incarnation, description, problem),
    ):
        raise _no_member(peer)
    await connection.execute(_ANNOUNCE)


async def beat(connection: Connection, peer: Peer, pulse: Heartbeat, lost_after: timedelta) -> None:
    has_changed = await connection.fetchval(
        """
        UPDATE nodes
        SET heard_at = now(), expires_at = greatest(nodes.expires_at, clock_timestamp() + $3),
            is_lost = false, capacity_mib = $4, committed_mib = $5, is_fenced = $6, is_leaving = $7
        FROM nodes AS old WHERE (nodes.name, nodes.ticket) = ($1, $2) AND old.name = $1
        RETURNING (old.is_lost, old.is_fenced, old.is_leaving) <> (false, $6, $7)
        """,
        *(peer.name, peer.ticket, lost_after, pulse.capacity_mib, pulse.committed_mib),
        *(pulse.is_fenced, pulse.is_leaving),
    )
    if has_changed is None:
        raise _no_member(peer)
    if has_changed:
        await connection.execute(_ANNOUNCE)


async def mark_lost(connection: Connection) -> list[str]:
    query = "UPDATE nodes SET is_lost = true WHERE expires_at < now() AND NOT is_lost RETURNING name"
    if lost := [row[0] for row in await connection.fetch(query)]:
        await connection.execute(_ANNOUNCE)
    return lost


async def set_use(connection: Connection, name: str, *, is_cordoned: bool, is_draining: bool) -> None:
    query = "UPDATE nodes SET is_cordoned = $2, is_draining = $3 WHERE name = $1 RETURNING true"
    if not await connection.fetchval(query, name, is_cordoned, is_draining):
        raise NotFound(f"there is no node {name}")
    await connection.execute(_ANNOUNCE)


async def remove(connection: Connection, name: str) -> None:
    """Needs a transaction."""
    query = "SELECT is_lost OR expires_at IS NULL FROM nodes WHERE name = $1 FOR UPDATE"
    if (is_gone := await connection.fetchval(query, name)) is None:
        raise NotFound(f"there is no node {name}")
    if not is_gone:
        raise Conflict(f"node {name} may still be running; stop it and wait until it is lost")
    query = """
        SELECT count(*) FROM sandboxes
        WHERE node = $1 AND (state IN ('running', 'paused') OR lease_expires_at IS NOT NULL)
    """
    if await connection.fetchval(query, name):
        raise Conflict(f"some sandboxes of node {name} are still being dealt with; try again")
    query = "UPDATE sandboxes SET node = NULL, frozen_from = NULL WHERE node = $1 AND state <> 'deleted'"
    await connection.execute(query, name)
    await connection.execute("DELETE FROM nodes WHERE name = $1", name)
    await connection.execute(_ANNOUNCE)


async def forget_long_lost(connection: Connection) -> None:
    """An autoscaler's nodes never come back, and nobody removes them."""
    await connection.execute(
        """
        DELETE FROM nodes WHERE is_lost AND heard_at < now() - interval '1 hour'
          AND NOT EXISTS (SELECT FROM sandboxes WHERE node = nodes.name AND state <> 'deleted')
        """
    )


def _no_member(peer: Peer) -> Unauthorized:
    return Unauthorized(f"node {peer.name} has been removed or replaced; it needs a new invitation")
