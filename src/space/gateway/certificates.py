"""The installation's certificate authority, and the certificates that guests are shown."""

import datetime
import os
import ssl
from collections.abc import Callable
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

LIFETIME = datetime.timedelta(days=7)

_ROOT_LIFETIME = datetime.timedelta(days=30 * 365)
_BACKDATED = datetime.timedelta(days=1)
_MAX_CACHED = 512
_PEM = serialization.Encoding.PEM


def _now() -> datetime.datetime:
    return datetime.datetime.now(datetime.UTC)


def new_authority(name: str) -> tuple[bytes, bytes]:
    """Its key and its certificate, in PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    builder = _builder(subject, subject, key, _now(), _ROOT_LIFETIME, is_authority=True)
    return _key_pem(key), builder.sign(key, hashes.SHA256()).public_bytes(_PEM)


class Certificates:
    def __init__(self, authority_pem: bytes, clock: Callable[[], datetime.datetime] = _now) -> None:
        root_key = serialization.load_pem_private_key(authority_pem, None)
        assert isinstance(root_key, ec.EllipticCurvePrivateKey)
        self._root_key = root_key
        self._root = x509.load_pem_x509_certificate(authority_pem)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._clock = clock
        self._cached: dict[tuple[str, str], tuple[ssl.SSLContext, datetime.datetime]] = {}

    def context(self, host: str, protocol: str) -> ssl.SSLContext:
        """For a server that is `host`, a name or an address, and speaks `protocol`."""
        now = self._clock()
        cached = self._cached.pop((host, protocol), None)
        if not cached or not cached[1] <= now < cached[1] + LIFETIME / 2:
            cached = (self._new_context(self._issue(host, now), protocol), now)
        self._cached[host, protocol] = cached
        if len(self._cached) > _MAX_CACHED:
            del self._cached[next(iter(self._cached))]
        return cached[0]

    def _issue(self, host: str, now: datetime.datetime) -> x509.Certificate:
        is_address = host.replace(".", "").isdecimal()
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, host[-64:])])
        names = [x509.IPAddress(ip_address(host)) if is_address else x509.DNSName(host)]
        return (
            _builder(subject, self._root.subject, self._key, now, LIFETIME, is_authority=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(self._root_key.public_key()),
                critical=False,
            )
            .sign(self._root_key, hashes.SHA256())
        )

    def _new_context(self, certificate: x509.Certificate, protocol: str) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([protocol])
        context.options |= ssl.OP_NO_RENEGOTIATION
        # `ssl` loads keys only from files, and this one is in memory.
        with os.fdopen(os.memfd_create("certificate"), "wb", 0) as file:
            file.write(certificate.public_bytes(_PEM) + _key_pem(self._key))
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    now: datetime.datetime,
    lifetime: datetime.timedelta,
    *,
    is_authority: bool,
) -> x509.CertificateBuilder:
    """With all the extensions that strict verifiers, such as Python 3.13's, demand."""
    unused = (
        "content_commitment",
        "key_encipherment",
        "data_encipherment",
        "key_agreement",
        "encipher_only",
        "decipher_only",
    )
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        **dict.fromkeys(unused, False),
    )
    return (
        x509.CertificateBuilder(issuer, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - _BACKDATED)
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _key_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
