"""Issues and caches the certificates that the gateway presents to guests."""

import datetime
import ssl
from collections.abc import Callable
from ipaddress import ip_address

from cryptography import x509

from space.certificates import Authority, key_pem, load_chain, new_key

LIFETIME = datetime.timedelta(days=7)

_MAX_CACHED = 512


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


class Certificates:
    def __init__(self, authority_pem: bytes, clock: Callable[[], datetime.datetime] = _now) -> None:
        self._authority = Authority(authority_pem)
        self._key = new_key()
        self._clock = clock
        self._cached: dict[tuple[str, str], tuple[ssl.SSLContext, datetime.datetime]] = {}

    def context(self, host: str, protocol: str) -> ssl.SSLContext:
        """Returns a server context for `host`, a name or an address, that negotiates `protocol`."""
        now = self._clock()
        cached = self._cached.pop((host, protocol), None)
        if not cached or not cached[1] <= now < cached[1] + LIFETIME / 2:
            cached = (self._new_context(host, protocol, now), now)
        self._cached[host, protocol] = cached
        if len(self._cached) > _MAX_CACHED:
            del self._cached[next(iter(self._cached))]
        return cached[0]

    def _new_context(self, host: str, protocol: str, now: datetime.datetime) -> ssl.SSLContext:
        is_address = host.replace(".", "").isdecimal()
        name = x509.IPAddress(ip_address(host)) if is_address else x509.DNSName(host)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([protocol])
        context.options |= ssl.OP_NO_RENEGOTIATION
        # A client that reads in one thread and writes in another can lose its request to a ticket that comes
        # at once, as ours would: https://github.com/openssl/openssl/issues/7967
        context.num_tickets = 0
        certificate = self._authority.issue(self._key.public_key(), name, now, LIFETIME)
        load_chain(context, certificate + key_pem(self._key))
        return context
