"""A process's certificate in a cluster, which it renews while it runs."""

import asyncio
import json
import logging
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization

from space.certificates import BACKDATED, Authority, PublicKey, key_pem, load_chain, new_key
from space.installation import decode_text
from space.model.errors import HostError, InvalidRequest, SpaceError
from space.model.nodes import Peer

_MAX_PASS_BYTES = 65_536

Certify = Callable[[str], Awaitable[str]]
"""From a public key to its certificate, both in PEM."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Pass:
    """All that it takes to reach a cluster: an invitation, or a member's own."""

    controllers: list[str]
    authority: str
    certificate: str
    key: str = field(repr=False)
    version: int = 1

    @classmethod
    def issue(cls, authority: Authority, peer: Peer, lifetime: timedelta, controllers: list[str]) -> Self:
        key, public = new_pair()
        return cls(
            controllers, authority.certificate.decode(), certify(authority, public, peer, lifetime), key
        )

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with path.open("rb") as file:
                stored = json.loads(decode_text(file.read(_MAX_PASS_BYTES)))
            if stored["version"] != 1:
                raise HostError(f"{path} was written by a later release", hint="Upgrade Space.")
            Identity(found := cls(**stored))
        except (ssl.SSLError, ValueError, LookupError, TypeError, AttributeError):
            raise HostError(
                f"{path} is not an invitation", hint="`space admin nodes invite NAME` prints one."
            ) from None
        except OSError as error:
            raise HostError(f"cannot read {path}: {error.strerror}") from None
        return found

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @property
    def validity(self) -> tuple[datetime, datetime]:
        parsed = x509.load_pem_x509_certificate(self.certificate.encode())
        return parsed.not_valid_before_utc + BACKDATED, parsed.not_valid_after_utc

    async def renewed(self, ask: Certify) -> Self:
        """With a new key, which never leaves this process."""
        key, public = new_pair()
        return replace(self, certificate=await ask(public), key=key)


class Identity:
    def __init__(self, held: Pass) -> None:
        self.client, self.server = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER))
        # Addresses come and go. `space.rpc.tls` checks the role and the name instead.
        self.client.check_hostname = False
        # A resumed session would outlive the certificate that it began with.
        self.server.num_tickets = 0
        for context in (self.client, self.server):
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.verify_mode = ssl.CERT_REQUIRED
            context.load_verify_locations(cadata=held.authority)
        self.adopt(held)

    def adopt(self, held: Pass) -> None:
        """For new connections. Open ones go on."""
        for context in (self.client, self.server):
            load_chain(context, (held.certificate + held.key).encode())
        self.held = held

    async def keep_fresh(self, ask: Certify, save: Callable[[Pass], None] = lambda _: None) -> None:
        """Renews it half way through its life. Never returns."""
        while True:
            began, ends = self.held.validity
            # In short steps, since the loop's clock stands still while a host sleeps.
            await asyncio.sleep(min((ends - began).total_seconds() / 20, 60))
            if datetime.now(UTC) > began + (ends - began) / 2:
                try:
                    save(renewed := await self.held.renewed(ask))
                    self.adopt(renewed)
                except (SpaceError, OSError) as error:
                    logger.warning("cannot renew the certificate, which lasts until %s: %s", ends, error)


def new_pair() -> tuple[str, str]:
    """A private key and its public one, in PEM."""
    key, formats = new_key(), (serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
    return key_pem(key).decode(), key.public_key().public_bytes(*formats).decode()


def certify(authority: Authority, public_key: str, peer: Peer, lifetime: timedelta) -> str:
    try:
        key = serialization.load_pem_public_key(public_key.encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, PublicKey):
        raise InvalidRequest("the key must be an elliptic curve's, in PEM")
    name = x509.UniformResourceIdentifier(str(peer))
    return authority.issue(key, name, datetime.now(UTC), lifetime, is_client_too=True).decode()
