"""Queries for a cluster's nodes."""

from datetime import timedelta
from typing import Any

from space.control.db import notify, sql
from space.control.db.database import Connection
from space.control.db.sql import RowMapper
from space.control.records.nodes import NodeRecord
from space.model import limits
from space.model.errors import Conflict, FailedPrecondition, NotFound, Unauthorized
from space.model.nodes import LOCAL, Peer, new_ticket
from space.rpc.worker.messages import Heartbeat

_NODE = RowMapper(NodeRecord, "nodes")


async def list_all(
    connection: Connection, known_incarnations: list[str]
) -> list[tuple[NodeRecord, dict[str, Any] | None]]:
    """Returns each node with its description, which is left out if its incarnation is known."""
    query = f"""
        SELECT {_NODE.columns}, CASE WHEN incarnation <> ALL ($known) THEN description END AS description
        FROM nodes ORDER BY name
    """
    rows = await sql.fetch_rows(connection, query, known=known_incarnations)
    return [(_NODE.decode(row), row["description"]) for row in rows]


async def invite(connection: Connection, name: str) -> str:
    """Returns the invitation's ticket. A node that may still be running sandboxes cannot be replaced."""
    if name == LOCAL:
        raise Conflict(f"{LOCAL} is the name of the api's own host", field="name")
    query = "SELECT count(*) FROM nodes WHERE name <> $name"
    if await sql.fetch_int(connection, query, name=name) >= limits.MAX_NODES:
        raise FailedPrecondition(f"a cluster may have {limits.MAX_NODES} nodes")
    query = """
        INSERT INTO nodes (name, ticket) VALUES ($name, $ticket)
        ON CONFLICT (name) DO UPDATE SET ticket = $ticket
        WHERE nodes.is_lost OR nodes.expires_at IS NULL RETURNING true
    """
    ticket = new_ticket()
    if not await sql.fetch_bool(connection, query, name=name, ticket=ticket):
        raise Conflict(f"node {name} has already joined; stop it and wait until it is lost", field="name")
    return ticket


async def redeem_invitation(connection: Connection, invited: Peer) -> str:
    """Returns the ticket for the node's own certificates. The invitation is then void."""
    if not (ticket := await _replace_ticket(connection, invited)):
        raise Unauthorized("the invitation has been used, or withdrawn")
    return ticket


async def void_ticket(connection: Connection, peer: Peer) -> None:
    """The node then gets no more leases, and so is eventually marked lost."""
    await _replace_ticket(connection, peer)
    await notify.send(connection, notify.NODES_CHANGED)


async def _replace_ticket(connection: Connection, peer: Peer) -> str | None:
    query = (
        "UPDATE nodes SET ticket = $new WHERE (name, ticket) = ($peer.name, $peer.ticket) RETURNING ticket"
    )
    ticket: str | None = await sql.fetch_value(connection, query, peer=peer, new=new_ticket())
    return ticket


async def upsert_ticket(connection: Connection, name: str, ticket: str) -> None:
    """Admits a node that Kubernetes, or the authority's own key, has authenticated."""
    query = """
        INSERT INTO nodes (name, ticket) VALUES ($name, $ticket)
        ON CONFLICT (name) DO UPDATE SET ticket = $ticket
    """
    await sql.execute(connection, query, name=name, ticket=ticket)


async def require_member(connection: Connection, peer: Peer) -> None:
    query = "SELECT true FROM nodes WHERE (name, ticket) = ($name, $ticket)"
    if not await sql.fetch_bool(connection, query, name=peer.name, ticket=peer.ticket):
        raise _not_a_member(peer.name)


async def update_registration(connection: Connection, node: NodeRecord, description: object) -> None:
    query = """
        UPDATE nodes SET address = $node.address, incarnation = $node.incarnation, problem = $node.problem,
            description = $description
        WHERE (name, ticket) = ($node.name, $node.ticket) RETURNING true
    """
    if not await sql.fetch_bool(connection, query, node=node, description=description):
        raise _not_a_member(node.name)
    await notify.send(connection, notify.NODES_CHANGED)


async def update_heartbeat(
    connection: Connection, peer: Peer, heartbeat: Heartbeat, lost_after: timedelta
) -> None:
    query = """
        UPDATE nodes
        SET heard_at = now(), expires_at = greatest(nodes.expires_at, clock_timestamp() + $lost_after),
            is_lost = false, capacity_mib = $heartbeat.capacity_mib, committed_mib = $heartbeat.committed_mib,
            used_mib = $heartbeat.used_mib, is_fenced = $heartbeat.is_fenced,
            is_leaving = $heartbeat.is_leaving
        FROM nodes AS old
        WHERE (nodes.name, nodes.ticket) = ($peer.name, $peer.ticket) AND old.name = $peer.name
        RETURNING (old.is_lost, old.is_fenced, old.is_leaving)
            <> (false, $heartbeat.is_fenced, $heartbeat.is_leaving)
    """
    has_changed = await sql.fetch_value(
        connection, query, peer=peer, heartbeat=heartbeat, lost_after=lost_after
    )
    if has_changed is None:
        raise _not_a_member(peer.name)
    if has_changed:
        await notify.send(connection, notify.NODES_CHANGED)


async def mark_lost(connection: Connection) -> list[str]:
    """Marks the nodes whose leases have expired, and returns their names."""
    query = "UPDATE nodes SET is_lost = true WHERE expires_at < now() AND NOT is_lost RETURNING name"
    if lost := await sql.fetch_column(connection, query):
        await notify.send(connection, notify.NODES_CHANGED)
    return lost


async def update_scheduling(
    connection: Connection, name: str, *, is_cordoned: bool, is_draining: bool
) -> None:
    query = (
        "UPDATE nodes SET is_cordoned = $cordoned, is_draining = $draining WHERE name = $name RETURNING true"
    )
    if not await sql.fetch_bool(connection, query, name=name, cordoned=is_cordoned, draining=is_draining):
        raise NotFound(f"there is no node {name}")
    await notify.send(connection, notify.NODES_CHANGED)


async def delete(connection: Connection, name: str) -> None:
    """Deletes a node that is lost or has never joined. Needs a transaction."""
    query = "SELECT is_lost OR expires_at IS NULL FROM nodes WHERE name = $name FOR UPDATE"
    if (is_gone := await sql.fetch_value(connection, query, name=name)) is None:
        raise NotFound(f"there is no node {name}")
    if not is_gone:
        raise Conflict(f"node {name} may still be running; stop it and wait until it is lost")
    query = """
        SELECT count(*) FROM sandboxes
        WHERE node = $name AND (state IN ('running', 'paused') OR lease_expires_at IS NOT NULL)
    """
    if await sql.fetch_int(connection, query, name=name):
        raise Conflict(f"some sandboxes of node {name} are still being dealt with; try again")
    query = "UPDATE sandboxes SET node = NULL, frozen_from = NULL WHERE node = $name AND state <> 'deleted'"
    await sql.execute(connection, query, name=name)
    await sql.execute(connection, "DELETE FROM nodes WHERE name = $name", name=name)
    await notify.send(connection, notify.NODES_CHANGED)


async def delete_long_lost(connection: Connection) -> None:
    """The nodes that an autoscaler removes never come back, and no operator deletes them."""
    query = """
        DELETE FROM nodes WHERE is_lost AND heard_at < now() - interval '1 hour'
          AND NOT EXISTS (SELECT FROM sandboxes WHERE node = nodes.name AND state <> 'deleted')
    """
    await sql.execute(connection, query)


def _not_a_member(name: str) -> Unauthorized:
    return Unauthorized(f"node {name} has been removed or replaced; it needs a new invitation")
