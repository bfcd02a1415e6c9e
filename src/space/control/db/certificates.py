"""Queries for a cluster's certificates and invitations, and for the authorities that sign them."""

from datetime import datetime, timedelta

from space.control.db import nodes, notify, sql
from space.control.db.database import Connection
from space.control.db.sql import RowMapper
from space.control.records.nodes import AuthorityRecord, CertificateRecord
from space.model.errors import NotFound, Unauthorized
from space.model.nodes import Peer

# With a day to spare, since hosts' clocks differ from the database's.
_LONG_EXPIRED = "expires_at < now() - interval '1 day'"

_CERTIFICATE = RowMapper(CertificateRecord, "cluster_certificates")
_AUTHORITY = RowMapper(
    AuthorityRecord,
    "cluster_authorities",
    is_pending="signs_from > now()",
    is_retired="retired_at IS NOT NULL",
)


async def list_unexpired(connection: Connection) -> list[CertificateRecord]:
    query = f"SELECT {_CERTIFICATE.columns} FROM cluster_certificates WHERE expires_at > now() ORDER BY id"
    return await _CERTIFICATE.fetch_all(connection, query)


async def list_revoked_ids(connection: Connection) -> list[str]:
    query = f"""
        SELECT id FROM cluster_certificates WHERE revoked_at IS NOT NULL AND NOT {_LONG_EXPIRED} ORDER BY id
    """
    return await sql.fetch_column(connection, query)


async def list_peers_for_node(connection: Connection, name: str) -> list[Peer]:
    query = "SELECT id FROM cluster_certificates WHERE node = $node"
    return list(map(Peer.from_id, await sql.fetch_column(connection, query, node=name)))


async def upsert(
    connection: Connection, peer: Peer, authority: str | None, expires_at: datetime, node: str | None = None
) -> None:
    """Records that the peer has such a certificate. Raises Unauthorized if it has been revoked."""
    query = """
        INSERT INTO cluster_certificates AS old (id, authority, expires_at, node)
        VALUES ($id, $authority, $expires_at, $node) ON CONFLICT (id) DO UPDATE
        SET authority = coalesce($authority, old.authority), expires_at = greatest(old.expires_at,
        $expires_at)
        WHERE old.revoked_at IS NULL RETURNING true
    """
    if not await sql.fetch_bool(
        connection, query, id=peer.id, authority=authority, expires_at=expires_at, node=node
    ):
        raise Unauthorized(peer.refusal("has been revoked"))


async def insert_if_absent(connection: Connection, peer: Peer, expires_at: datetime) -> None:
    query = "INSERT INTO cluster_certificates (id, expires_at) VALUES ($id, $at) ON CONFLICT DO NOTHING"
    await sql.execute(connection, query, id=peer.id, at=expires_at)


async def delete_for_node(connection: Connection, name: str) -> None:
    """Call it when the node's ticket has changed, which voids its certificates."""
    await sql.execute(connection, "DELETE FROM cluster_certificates WHERE node = $node", node=name)


async def delete_expired(connection: Connection) -> None:
    await sql.execute(connection, f"DELETE FROM cluster_certificates WHERE {_LONG_EXPIRED}")


async def revoke(connection: Connection, certificate_id: str) -> None:
    """Needs a transaction."""
    query = "SELECT node FROM cluster_certificates WHERE id = $id"
    if not (row := await sql.fetch_row(connection, query, id=certificate_id)):
        raise NotFound(f"there is no certificate {certificate_id}")
    if row["node"]:
        await nodes.void_ticket(connection, Peer.from_id(certificate_id))
    query = """
        UPDATE cluster_certificates SET revoked_at = coalesce(revoked_at, now()), node = NULL
        WHERE id = $id RETURNING true
    """
    if not await sql.fetch_bool(connection, query, id=certificate_id):
        raise NotFound(f"the certificate {certificate_id} has just been replaced; list them again")
    await notify.send(connection, notify.CERTIFICATES_CHANGED)


async def list_authorities(connection: Connection) -> list[AuthorityRecord]:
    """Returns the authorities, oldest first."""
    query = f"SELECT {_AUTHORITY.columns} FROM cluster_authorities ORDER BY signs_from"
    return await _AUTHORITY.fetch_all(connection, query)


async def insert_authorities(connection: Connection, ids: list[str], signs_after: timedelta) -> None:
    query = (
        "INSERT INTO cluster_authorities SELECT unnest($ids::text[]), now() + $delay ON CONFLICT DO NOTHING"
    )
    await sql.execute(connection, query, ids=ids, delay=signs_after)
    await notify.send(connection, notify.CERTIFICATES_CHANGED)


async def postpone_other_authorities(connection: Connection, ids: list[str], signs_after: timedelta) -> None:
    query = """
        UPDATE cluster_authorities SET signs_from = now() + $delay WHERE signs_from > now()
        AND id <> ALL ($ids)
    """
    await sql.execute(connection, query, ids=ids, delay=signs_after)


async def retire_authorities(connection: Connection, ids: list[str]) -> None:
    query = "UPDATE cluster_authorities SET retired_at = now() WHERE id = ANY ($ids) AND retired_at IS NULL"
    await sql.execute(connection, query, ids=ids)
    # These certificates have not been seen since before their authorities were recorded.
    query = "UPDATE cluster_certificates SET authority = $oldest WHERE authority IS NULL"
    await sql.execute(connection, query, oldest=ids[0])
    await notify.send(connection, notify.CERTIFICATES_CHANGED)
