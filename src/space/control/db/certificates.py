"""The certificates and invitations that a cluster has given out, as the database holds them."""

from dataclasses import dataclass
from datetime import datetime

from space.control.db import nodes
from space.control.db.database import Connection
from space.model.errors import NotFound, Unauthorized
from space.model.nodes import Peer

CHANNEL = "certificates_changed"

# Hosts' clocks differ from the database's.
_LONG_EXPIRED = "expires_at < now() - interval '1 day'"


@dataclass(frozen=True)
class CertificateRecord:
    peer: Peer
    node: str | None
    authority: str | None
    created_at: datetime
    expires_at: datetime
    revoked_at: datetime | None


async def unexpired(connection: Connection) -> list[CertificateRecord]:
    rows = await connection.fetch(
        """
        SELECT id, node, authority, created_at, expires_at, revoked_at FROM cluster_certificates
        WHERE expires_at > now() ORDER BY id
        """
    )
    return [CertificateRecord(Peer.from_id(row[0]), *tuple(row)[1:]) for row in rows]


async def revoked_ids(connection: Connection) -> list[str]:
    query = f"""
        SELECT id FROM cluster_certificates WHERE revoked_at IS NOT NULL AND NOT {_LONG_EXPIRED} ORDER BY id
    """
    return [row[0] for row in await connection.fetch(query)]


async def note(
    connection: Connection, peer: Peer, authority: str | None, expires_at: datetime, node: str | None = None
) -> None:
    """That its holder has such a certificate. It is refused if it has been revoked."""
    if not await connection.fetchval(
        """
        INSERT INTO cluster_certificates AS old (id, authority, expires_at, node) VALUES ($1, $2, $3, $4)
        ON CONFLICT (id) DO UPDATE
        SET authority = coalesce($2, old.authority), expires_at = greatest(old.expires_at, $3)
        WHERE old.revoked_at IS NULL RETURNING true
        """,
        peer.id,
        authority,
        expires_at,
        node,
    ):
        raise Unauthorized(peer.refusal("has been revoked"))


async def note_unless_known(connection: Connection, peer: Peer, expires_at: datetime) -> None:
    query = "INSERT INTO cluster_certificates (id, expires_at) VALUES ($1, $2) ON CONFLICT DO NOTHING"
    await connection.execute(query, peer.id, expires_at)


async def forget_of_node(connection: Connection, name: str) -> None:
    """When the node's ticket has changed, which voids them."""
    await connection.execute("DELETE FROM cluster_certificates WHERE node = $1", name)


async def forget_expired(connection: Connection) -> None:
    await connection.execute(f"DELETE FROM cluster_certificates WHERE {_LONG_EXPIRED}")


async def of_node(connection: Connection, name: str) -> list[Peer]:
    rows = await connection.fetch("SELECT id FROM cluster_certificates WHERE node = $1", name)
    return [Peer.from_id(row[0]) for row in rows]


async def revoke(connection: Connection, certificate_id: str) -> None:
    """Needs a transaction."""
    query = "SELECT node FROM cluster_certificates WHERE id = $1"
    if not (found := await connection.fetchrow(query, certificate_id)):
        raise NotFound(f"there is no certificate {certificate_id}")
    if found["node"]:
        await nodes.void_ticket(connection, Peer.from_id(certificate_id))
    if not await connection.fetchval(
        """
        UPDATE cluster_certificates SET revoked_at = coalesce(revoked_at, now()), node = NULL
        WHERE id = $1 RETURNING true
        """,
        certificate_id,
    ):
        raise NotFound(f"the certificate {certificate_id} has just been replaced; list them again")
    await announce(connection)


async def announce(connection: Connection) -> None:
    await connection.execute("SELECT pg_notify($1, '')", CHANNEL)
