"""A process's certificate in a cluster, and whom it trusts there."""

import json
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Protocol, Self
from weakref import WeakSet

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat, load_pem_public_key

from space.certificates import BACKDATED, Authority, PublicKey, id_of, key_pem, load_chain, new_key
from space.installation import decode_text
from space.model.errors import HostError, InvalidRequest
from space.model.nodes import Peer

_MAX_FILE_BYTES = 16 * 1024 * 1024

Certify = Callable[[str], Awaitable[str]]
"""Returns the certificate for a public key, both in PEM."""


@dataclass(frozen=True)
class ClusterCredentials:
    """What a process needs to reach a cluster: an invitation, or a member's own credentials."""

    controllers: list[str]
    authority: str
    """The certificates of one or more authorities, in PEM."""
    certificate: str
    key: str = field(repr=False)
    version: int = 1
    revoked: list[str] = field(default_factory=list)
    """The ids of members and of authorities."""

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
                stored = json.loads(decode_text(file.read(_MAX_FILE_BYTES)))
            if stored["version"] != 1:
                raise HostError(f"{path} was written by a later release", hint="Upgrade Space.")
            ClusterIdentity(found := cls(**stored))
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

    @property
    def needs_renewal(self) -> bool:
        """Whether half of the certificate's lifetime has passed."""
        starts, ends = self.validity
        return datetime.now(UTC) > starts + (ends - starts) / 2

    async def renewed(self, request_certificate: Certify) -> Self:
        """Returns a copy with a new certificate and key. The key never leaves this process."""
        key, public = new_pair()
        return replace(self, certificate=await request_certificate(public), key=key)


class Connection(Protocol):
    def recheck(self) -> None:
        """Hangs up if its peer is no longer trusted."""


class ClusterIdentity:
    def __init__(self, credentials: ClusterCredentials) -> None:
        self.client, self.server = map(ssl.SSLContext, (ssl.PROTOCOL_TLS_CLIENT, ssl.PROTOCOL_TLS_SERVER))
        # Addresses come and go. `space.rpc.cluster.tls` checks the role and the name instead.
        self.client.check_hostname = False
        # A resumed session would outlive the certificate that it began with.
        self.server.num_tickets = 0
        for context in (self.client, self.server):
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.verify_mode = ssl.CERT_REQUIRED
        self.connections: WeakSet[Connection] = WeakSet()
        self._load(credentials)

    def update(self, credentials: ClusterCredentials) -> None:
        """Uses these credentials for new connections, and closes those whose peer is no longer trusted."""
        if credentials != self.credentials:
            self._load(credentials)
            for connection in list(self.connections):
                connection.recheck()

    def issuer_of(self, certificate: x509.Certificate) -> str:
        """Returns the id of the authority that signed the certificate; empty if it is none of ours."""
        for authority_id, authority in self._authorities.items():
            with suppress(ValueError, TypeError, InvalidSignature):
                certificate.verify_directly_issued_by(authority)
                return authority_id
        return ""

    def refusal(self, peer: Peer, issuer: str) -> str | None:
        """Says why a peer is not trusted. TLS cannot decide that: a context never forgets an authority."""
        if issuer not in self._authorities or issuer in self._revoked:
            return peer.refusal("is from an authority that has been retired")
        return peer.refusal("has been revoked") if peer.id in self._revoked else None

    def _load(self, credentials: ClusterCredentials) -> None:
        for context in (self.client, self.server):
            context.load_verify_locations(cadata=credentials.authority)
            load_chain(context, (credentials.certificate + credentials.key).encode())
        self._authorities = {
            id_of(each): each for each in x509.load_pem_x509_certificates(credentials.authority.encode())
        }
        self._revoked = frozenset(credentials.revoked)
        self.credentials = credentials


def new_pair() -> tuple[str, str]:
    """Returns a private key and its public key, in PEM."""
    key = new_key()
    public = key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    return key_pem(key).decode(), public.decode()


def certify(authority: Authority, public_key: str, peer: Peer, lifetime: timedelta) -> str:
    try:
        key = load_pem_public_key(public_key.encode())
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, PublicKey):
        raise InvalidRequest("the key must be an elliptic curve's, in PEM")
    name = x509.UniformResourceIdentifier(str(peer))
    return authority.issue(key, name, datetime.now(UTC), lifetime, client_auth=True).decode()
