"""Guest ports that have been given an origin, and who may use each."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from space.control.db.database import Connection
from space.control.db.sandboxes import SandboxRecord
from space.control.tenancy.callers import KEY_IS_VALID
from space.model import limits
from space.model.credentials import Credential, fingerprint
from space.model.errors import Unauthorized


@dataclass(frozen=True)
class PortRecord:
    """One row."""

    sandbox_id: str
    port: int
    is_public: bool
    created_at: datetime


async def open_port(
    connection: Connection, sandbox_id: str, port: int, is_public: bool, key_id: UUID | None
) -> tuple[PortRecord, str]:
    """With a new token. The latest few stay valid until the port is closed, or their key ends."""
    [row] = await connection.fetch(
        """
        INSERT INTO ports (sandbox_id, port, is_public) VALUES ($1, $2, $3)
        ON CONFLICT (sandbox_id, port) DO UPDATE SET is_public = $3 RETURNING *
        """,
        *(sandbox_id, port, is_public),
    )
    token = Credential.PORT_TOKEN.new()
    await connection.execute(
        """
        WITH oldest AS (
            DELETE FROM port_tokens WHERE fingerprint IN (
                SELECT fingerprint FROM port_tokens WHERE (sandbox_id, port) = ($2, $3)
                ORDER BY created_at DESC OFFSET $4 - 1
            )
        )
        INSERT INTO port_tokens (fingerprint, sandbox_id, port, key_id)
        SELECT $1, $2, $3, id FROM api_keys WHERE id = $5 FOR KEY SHARE
        """,
        *(fingerprint(token), sandbox_id, port, limits.MAX_PORT_TOKENS, key_id),
    )
    return PortRecord(**row), token


async def close_port(connection: Connection, sandbox_id: str, port: int) -> None:
    await connection.execute("DELETE FROM ports WHERE (sandbox_id, port) = ($1, $2)", sandbox_id, port)


async def of_sandbox(connection: Connection, sandbox_id: str) -> list[PortRecord]:
    rows = await connection.fetch("SELECT * FROM ports WHERE sandbox_id = $1 ORDER BY port", sandbox_id)
    return [PortRecord(**row) for row in rows]


async def admit(connection: Connection, sandbox_id: str, port: int, token: str | None) -> SandboxRecord:
    """A stranger learns nothing: not whether the port is open, nor whether there is such a sandbox."""
    row = await connection.fetchrow(
        f"""
        SELECT sandboxes.* FROM ports JOIN sandboxes ON id = sandbox_id
        WHERE (sandbox_id, port) = ($1, $2) AND state <> 'deleted' AND (is_public OR EXISTS (
            SELECT FROM port_tokens LEFT JOIN api_keys ON api_keys.id = key_id
            WHERE port_tokens.fingerprint = $3 AND (sandbox_id, port) = ($1, $2) AND {KEY_IS_VALID}
        ))
        """,
        *(sandbox_id, port, fingerprint(token or "")),
    )
    if not row:
        raise Unauthorized("this port is not open to you; a private one needs its token, as `X-Space-Token`")
    return SandboxRecord(**row)
