"""Tokens that are derived and never stored. Each is the UUID of what it opens, that of the API key that
got it, and a signature of both."""

import hmac
import re
from dataclasses import dataclass
from uuid import UUID

from space.control.db.database import Connection
from space.control.egress.keyring import Keyring
from space.control.plane import ControlPlane
from space.control.tenancy import callers
from space.model.credentials import Credential
from space.model.errors import Unauthorized
from space.model.ids import IdKind
from space.model.tenancy import Role


@dataclass(frozen=True)
class TokenClaims:
    subject: UUID
    key_id: UUID

    def tokens(self, keyring: Keyring, kind: Credential) -> list[str]:
        """The current one first. Those from before a rotation stay valid for as long as their key is kept."""
        signed = f"{kind}_{self.subject.hex}{self.key_id.hex}"
        return [signed + signature for signature in keyring.signatures(signed)]


def issue(plane: ControlPlane, caller: callers.Caller, kind: Credential, subject: UUID) -> str:
    assert caller.key_id
    return TokenClaims(subject, caller.key_id).tokens(plane.gateways.keyring(), kind)[0]


async def grant_of(plane: ControlPlane, kind: Credential, token: str | None) -> TokenClaims | None:
    """None unless it is a token of this kind. Raises Unauthorized if its API key is no longer valid."""
    if not token or not (parts := re.fullmatch(f"{kind}_{'([0-9a-f]{32})' * 3}", token)):
        return None
    grant = TokenClaims(UUID(parts[1]), UUID(parts[2]))
    if not any(hmac.compare_digest(token, each) for each in grant.tokens(plane.gateways.keyring(), kind)):
        return None
    async with plane.database.connection() as connection:
        await _require_reach(connection, grant)
    return grant


async def _require_reach(connection: Connection, grant: TokenClaims) -> None:
    """A derived token cannot be deleted, so each use checks that its key still reaches what it opens."""
    if not await connection.fetchval(
        f"""
        SELECT {callers.KEY_IS_VALID} AND (role = '{Role.ADMIN}' OR project_id = ALL (
            SELECT project_id FROM sandboxes WHERE id = $2
            UNION ALL SELECT project_id FROM volumes WHERE id = $3
        )) FROM api_keys WHERE id = $1
        """,
        *(grant.key_id, f"{IdKind.SANDBOX}_{grant.subject}", f"{IdKind.VOLUME}_{grant.subject}"),
    ):
        raise Unauthorized("the API key that got this token has been revoked, has expired, or has no access")


async def note_signer(connection: Connection, sandbox_id: str, caller: callers.Caller) -> None:
    """Each pair is kept, since a signed URL names neither, and the address of a port names no API key."""
    await connection.execute(
        """
        INSERT INTO url_signers SELECT sandboxes.id, api_keys.id FROM sandboxes, api_keys
        WHERE sandboxes.id = $1 AND api_keys.id = $2 FOR KEY SHARE OF api_keys ON CONFLICT DO NOTHING
        """,
        *(sandbox_id, caller.key_id),
    )


async def signers(connection: Connection, sandbox_id: str | None) -> list[tuple[str, UUID]]:
    """Sandboxes' and keys' ids, newest first: of that sandbox, or of all that have not been deleted."""
    rows = await connection.fetch(
        f"""
        SELECT sandbox_id, key_id FROM url_signers
        JOIN sandboxes ON sandboxes.id = sandbox_id JOIN api_keys ON api_keys.id = key_id
        WHERE {callers.KEY_IS_VALID} AND {"state <> $1" if sandbox_id is None else "sandbox_id = $1"}
        ORDER BY sandbox_id DESC
        """,
        "deleted" if sandbox_id is None else sandbox_id,
    )
    return [(row[0], row[1]) for row in rows]
