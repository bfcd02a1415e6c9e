"""Tokens that are derived from the keyring, and never stored.

A token is the UUID of the resource that it opens, the UUID of the API key that got it, and their signature.
"""

import asyncio
import hmac
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from uuid import UUID

from space.control.db import api_keys, url_signers
from space.control.keyring import Keyring
from space.control.records.callers import Caller
from space.control.records.sandboxes import SandboxRecord
from space.control.services.base import Service, query
from space.model.credentials import Credential
from space.model.errors import RateLimited, Unauthorized
from space.model.ids import IdKind, uuid_of

_MAX_SEARCHES = 64


@dataclass(frozen=True)
class TokenClaims:
    subject: UUID
    key_id: UUID

    @property
    def sandbox_id(self) -> str:
        return f"{IdKind.SANDBOX}_{self.subject}"

    def tokens(self, keyring: Keyring, kind: Credential) -> list[str]:
        """Returns one valid token for each key in the keyring, the current key's first."""
        signed = f"{kind}_{self.subject.hex}{self.key_id.hex}"
        return [signed + signature for signature in keyring.signatures(signed)]

    def ports_keys(self, keyring: Keyring) -> list[str]:
        """The same for a sandbox's ports key. It omits the API key, so that a DNS label can hold the rest."""
        prefix = f"{Credential.PORTS_KEY}_{self.subject.hex}"
        return [prefix + signature for signature in keyring.signatures(prefix + self.key_id.hex)]


@dataclass
class TokenService(Service):
    _searches: int = 0
    _search_lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    add_holder = query(url_signers.insert)

    def issue(self, caller: Caller, kind: Credential, subject: UUID) -> str:
        assert caller.key_id
        claims, keyring = TokenClaims(subject, caller.key_id), self._database.keyring()
        if kind is Credential.PORTS_KEY:
            return claims.ports_keys(keyring)[0]
        return claims.tokens(keyring, kind)[0]

    async def verify(self, kind: Credential, token: str | None) -> TokenClaims | None:
        """Returns None unless it is a token of this kind. Raises Unauthorized if its API key is invalid."""
        if claims := self.read_claims(kind, token):
            _require_access(await self._database.run(api_keys.has_access, claims.key_id, claims.subject))
        return claims

    def read_claims(self, kind: Credential, token: str | None) -> TokenClaims | None:
        """Checks only the signature. Returns None unless it is a token of this kind."""
        if not token or not (parts := re.fullmatch(f"{kind}_{'([0-9a-f]{32})' * 3}", token)):
            return None
        claims = TokenClaims(UUID(parts[1]), UUID(parts[2]))
        valid = claims.tokens(self._database.keyring(), kind)
        return claims if any(hmac.compare_digest(token, each) for each in valid) else None

    async def find_sandbox(self, claims: TokenClaims) -> SandboxRecord | None:
        """Returns the sandbox that the claims name. Raises Unauthorized if their API key is invalid."""
        has_access, sandbox = await self._database.run(
            api_keys.get_sandbox_access, claims.key_id, claims.sandbox_id
        )
        _require_access(has_access)
        return sandbox

    async def verify_ports_key(self, sandbox_id: str, key: str) -> TokenClaims | None:
        """Returns None unless a valid API key got this key for the sandbox."""
        holders, keyring = await self._list_holders(sandbox_id), self._database.keyring()
        for claims in holders:
            if any(hmac.compare_digest(key.encode(), each.encode()) for each in claims.ports_keys(keyring)):
                return claims
        return None

    async def find_signer(
        self, sandbox_id: str | None, has_signed: Callable[[str], bool]
    ) -> TokenClaims | None:
        """Finds the access token that signed a URL: among one sandbox's tokens, or among those of all."""
        if sandbox_id is not None:
            return await self._search(sandbox_id, has_signed)
        # Anyone can ask for this search, so one runs at a time, and few wait.
        if self._searches >= _MAX_SEARCHES:
            raise RateLimited(f"{_MAX_SEARCHES} signed URLs are being checked")
        self._searches += 1
        try:
            async with self._search_lock:
                return await self._search(None, has_signed)
        finally:
            self._searches -= 1

    async def _search(self, sandbox_id: str | None, has_signed: Callable[[str], bool]) -> TokenClaims | None:
        holders, keyring = await self._list_holders(sandbox_id), self._database.keyring()
        signers = (
            each for each in holders if any(map(has_signed, each.tokens(keyring, Credential.ACCESS_TOKEN)))
        )
        return await asyncio.to_thread(next, signers, None)

    async def _list_holders(self, sandbox_id: str | None) -> Iterator[TokenClaims]:
        async with self._database.connection() as connection:
            pairs = await url_signers.list_valid(connection, sandbox_id)
        return (TokenClaims(uuid_of(each), key_id) for each, key_id in pairs)


def _require_access(has_access: bool) -> None:
    """A derived token cannot be deleted, so each use checks that its key still has access."""
    if not has_access:
        raise Unauthorized("the API key that got this token has been revoked, has expired, or has no access")
