"""Tokens that are derived and never stored. Each is the UUID of what it opens, that of the API key that
got it, and a signature of both."""

import hmac
import re
from dataclasses import dataclass
from uuid import UUID

from space.control.db import api_keys
from space.control.egress.keyring import Keyring
from space.control.plane import ControlPlane
from space.control.records.callers import Caller
from space.model.credentials import Credential
from space.model.errors import Unauthorized


@dataclass(frozen=True)
class TokenClaims:
    subject: UUID
    key_id: UUID

    def tokens(self, keyring: Keyring, kind: Credential) -> list[str]:
        """Returns the valid tokens, the current key's first. Earlier ones last as long as their key is
        kept.
        """
        signed = f"{kind}_{self.subject.hex}{self.key_id.hex}"
        return [signed + signature for signature in keyring.signatures(signed)]


def issue(plane: ControlPlane, caller: Caller, kind: Credential, subject: UUID) -> str:
    assert caller.key_id
    return TokenClaims(subject, caller.key_id).tokens(plane.gateways.keyring(), kind)[0]


async def verify(plane: ControlPlane, kind: Credential, token: str | None) -> TokenClaims | None:
    """Returns None unless it is a token of this kind. Raises Unauthorized if its API key is no longer
    valid.
    """
    if not token or not (parts := re.fullmatch(f"{kind}_{'([0-9a-f]{32})' * 3}", token)):
        return None
    claims = TokenClaims(UUID(parts[1]), UUID(parts[2]))
    if not any(hmac.compare_digest(token, each) for each in claims.tokens(plane.gateways.keyring(), kind)):
        return None
    async with plane.database.connection() as connection:
        has_access = await api_keys.has_access(connection, claims.key_id, claims.subject)
    # A derived token cannot be deleted, so each use checks that its key still has access.
    if not has_access:
        raise Unauthorized("the API key that got this token has been revoked, has expired, or has no access")
    return claims
