"""X.509 keys and certificates, for the gateway and for a cluster's connections."""

import datetime
import os
import re
import ssl

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

BACKDATED = datetime.timedelta(days=1)

_ROOT_LIFETIME = datetime.timedelta(days=30 * 365)
_PEM = serialization.Encoding.PEM

Key = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey


def new_key() -> Key:
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: Key) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def new_authority(name: str) -> tuple[bytes, bytes]:
    """Creates a certificate authority. Returns its key and its certificate, in PEM."""
    key, subject, now = new_key(), _name(name), datetime.datetime.now(datetime.UTC)
    builder = _builder(subject, subject, key.public_key(), now, _ROOT_LIFETIME, is_authority=True)
    return key_pem(key), builder.sign(key, hashes.SHA256()).public_bytes(_PEM)


class Authority:
    def __init__(self, pem: bytes) -> None:
        key = serialization.load_pem_private_key(pem, None)
        assert isinstance(key, Key)
        self._key = key
        self._root = x509.load_pem_x509_certificate(pem)
        self.certificate = self._root.public_bytes(_PEM)
        self.id = id_of(self._root)
        self.created_at = self._root.not_valid_before_utc + BACKDATED

    def issue(
        self,
        key: PublicKey,
        name: x509.DNSName | x509.IPAddress | x509.UniformResourceIdentifier,
        now: datetime.datetime,
        lifetime: datetime.timedelta,
        *,
        client_auth: bool = False,
    ) -> bytes:
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, *[ExtendedKeyUsageOID.CLIENT_AUTH] * client_auth]
        issuer_key = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        return (
            _builder(_name(str(name.value)[-64:]), self._root.subject, key, now, lifetime, is_authority=False)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(issuer_key, critical=False)
            .sign(self._key, hashes.SHA256())
            .public_bytes(_PEM)
        )


def read_authorities(pem: bytes) -> list[Authority]:
    """Returns the authorities in the order of their certificates. Raises ValueError if one has no key."""
    keys = {}
    for block in re.findall(rb"-----BEGIN [A-Z ]*PRIVATE KEY-----.*?PRIVATE KEY-----", pem, re.DOTALL):
        try:
            key = serialization.load_pem_private_key(block, None)
        except (TypeError, UnsupportedAlgorithm):
            continue
        if isinstance(key, Key):
            keys[key.public_key().public_numbers()] = key
    found = []
    for root in x509.load_pem_x509_certificates(pem):
        if not isinstance(public := root.public_key(), PublicKey) or public.public_numbers() not in keys:
            raise ValueError("a certificate lacks its key")
        found.append(Authority(key_pem(keys[public.public_numbers()]) + root.public_bytes(_PEM)))
    return found


def id_of(authority: x509.Certificate) -> str:
    return authority.fingerprint(hashes.SHA256())[:16].hex()


def load_chain(context: ssl.SSLContext, pem: bytes) -> None:
    """Loads a certificate and key from memory, though `ssl` reads only files."""
    with os.fdopen(os.memfd_create("certificate"), "wb", 0) as file:
        file.write(pem)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _builder(
    subject: x509.Name,
    issuer: x509.Name,
    key: PublicKey,
    now: datetime.datetime,
    lifetime: datetime.timedelta,
    *,
    is_authority: bool,
) -> x509.CertificateBuilder:
    """Starts a certificate with all the extensions that strict verifiers, such as Python 3.13's, demand."""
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
        x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number())
        .not_valid_before(now - BACKDATED)
        .not_valid_after(now + lifetime)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
