"""Queries for the guest ports that have an origin of their own, and for their tokens."""

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.filters import KEY_IS_VALID, SIGN_IN_IS_VALID
from space.control.db.sandboxes import SANDBOX
from space.control.db.sql import RowMapper
from space.control.records.callers import Principal
from space.control.records.sandboxes import SandboxRecord
from space.control.records.sessions import PortRecord
from space.model import limits
from space.model.credentials import Credential, fingerprint
from space.model.errors import Unauthorized

_PORT = RowMapper(PortRecord, "ports")


async def upsert(
    connection: Connection, sandbox_id: str, port: int, is_public: bool, principal: Principal
) -> tuple[PortRecord, str]:
    """Also returns a new token. The latest few stay valid until the port is closed, or `principal` ends."""
    query = f"""
        INSERT INTO ports (sandbox_id, port, is_public) VALUES ($sandbox_id, $port, $is_public)
        ON CONFLICT (sandbox_id, port) DO UPDATE SET is_public = $is_public RETURNING {_PORT.columns}
    """
    record = await _PORT.fetch_one(connection, query, sandbox_id=sandbox_id, port=port, is_public=is_public)
    token = Credential.PORT_TOKEN.new()
    await sql.execute(
        connection,
        """
        WITH oldest AS (
            DELETE FROM port_tokens WHERE fingerprint IN (
                SELECT fingerprint FROM port_tokens WHERE (sandbox_id, port) = ($sandbox_id, $port)
                ORDER BY created_at DESC OFFSET $limit - 1
            )
        )
        INSERT INTO port_tokens (fingerprint, sandbox_id, port, key_id, sign_in)
        SELECT $token, $sandbox_id, $port, id, $sign_in FROM api_keys WHERE id = $key_id FOR KEY SHARE
        """,
        token=fingerprint(token),
        sandbox_id=sandbox_id,
        port=port,
        limit=limits.MAX_PORT_TOKENS,
        key_id=principal.key_id,
        sign_in=principal.sign_in,
    )
    return record, token


async def delete(connection: Connection, sandbox_id: str, port: int) -> None:
    query = "DELETE FROM ports WHERE (sandbox_id, port) = ($sandbox_id, $port)"
    await sql.execute(connection, query, sandbox_id=sandbox_id, port=port)


async def list_for_sandbox(connection: Connection, sandbox_id: str) -> list[PortRecord]:
    query = f"SELECT {_PORT.columns} FROM ports WHERE sandbox_id = $sandbox_id ORDER BY port"
    return await _PORT.fetch_all(connection, query, sandbox_id=sandbox_id)


async def authenticate(
    connection: Connection, sandbox_id: str, port: int, token: str | None
) -> SandboxRecord:
    """Returns the port's sandbox. The error shows neither whether the port is open nor whether that
    exists.
    """
    query = f"""
        SELECT {SANDBOX.columns} FROM ports JOIN sandboxes ON id = sandbox_id
        WHERE (sandbox_id, port) = ($id, $port) AND state <> 'deleted' AND (is_public OR EXISTS (
            SELECT FROM port_tokens AS token LEFT JOIN api_keys ON api_keys.id = key_id
            WHERE token.fingerprint = $token AND (sandbox_id, port) = ($id, $port)
              AND {KEY_IS_VALID} AND {SIGN_IN_IS_VALID}
        ))
    """
    sandbox = await SANDBOX.fetch_optional(
        connection, query, id=sandbox_id, port=port, token=fingerprint(token or "")
    )
    if not sandbox:
        raise Unauthorized("this port is not open to you; a private one needs its token, as `X-Space-Token`")
    return sandbox
