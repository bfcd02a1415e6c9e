"""Adds a certificate to a Java trust store, or removes it. A store is JKS, or from Java 18 PKCS #12."""

import hashlib
import struct
from collections.abc import Iterator, Mapping

_JKS_START = bytes.fromhex("feedfeed00000002")
_TRUSTED_CERTIFICATE = 2
# Every JDK's password, and the format's constant.
_SALT = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"
_DIGEST_BYTES = 20

# DER's tags, and object identifiers from RFC 7292.
_OCTETS, _BMP_STRING, _SEQUENCE, _SET, _EXPLICIT = 0x04, 0x1E, 0x30, 0x31, 0xA0
_DATA = bytes.fromhex("06092a864886f70d010701")
_CERTIFICATE_BAG = bytes.fromhex("060b2a864886f70d010c0a0103")
_X509 = bytes.fromhex("060a2a864886f70d01091601")
_FRIENDLY_NAME = bytes.fromhex("06092a864886f70d010914")
# Java trusts only a certificate that has this attribute.
_TRUSTED_USAGE, _ANY_USAGE = bytes.fromhex("060c6086480186f966adca7b0101"), bytes.fromhex("0604551d2500")


class UnknownStore(Exception):
    """It is damaged, in another format, or under a password of its own."""


def new_store(certificates: Mapping[str, bytes]) -> bytes:
    """Takes each certificate in DER, by its alias."""
    return _jks([_jks_entry(alias, certificate) for alias, certificate in certificates.items()])


def jks_certificates(store: bytes) -> list[bytes]:
    """Takes a store that one of these functions has returned."""
    return [certificate for _, certificate in _jks_entries(store)]


def with_certificate(store: bytes, alias: str, certificate: bytes) -> bytes:
    return _edit(store, certificate, alias)


def without_certificate(store: bytes, certificate: bytes) -> bytes:
    return _edit(store, certificate, None)


def _edit(store: bytes, certificate: bytes, alias: str | None) -> bytes:
    try:
        if store.startswith(_JKS_START):
            kept = [entry for entry, _ in _jks_entries(store) if certificate not in entry]
            return _jks([*kept, _jks_entry(alias, certificate)] if alias else kept)
        return _edit_pkcs12(store, certificate, alias)
    except (ValueError, IndexError, struct.error):
        raise UnknownStore from None


def _jks(entries: list[bytes]) -> bytes:
    body = _JKS_START + struct.pack(">I", len(entries)) + b"".join(entries)
    return body + _jks_digest(body)


def _jks_digest(body: bytes) -> bytes:
    return hashlib.sha1(_SALT + body, usedforsecurity=False).digest()


def _jks_entry(alias: str, certificate: bytes) -> bytes:
    name = alias.encode()
    head = struct.pack(
        f">IH{len(name)}sQH5sI", _TRUSTED_CERTIFICATE, len(name), name, 0, 5, b"X.509", len(certificate)
    )
    return head + certificate


def _jks_entries(store: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields each entry, and the certificate in it."""
    body, at = store[:-_DIGEST_BYTES], len(_JKS_START) + 4
    if _jks_digest(body) != store[-_DIGEST_BYTES:]:
        raise UnknownStore
    while (start := at) < len(body):
        kind, alias_bytes = struct.unpack_from(">IH", body, at)
        if kind != _TRUSTED_CERTIFICATE:
            raise UnknownStore
        at += 6 + alias_bytes + 8  # A date follows the alias.
        at += 2 + struct.unpack_from(">H", body, at)[0]
        [size] = struct.unpack_from(">I", body, at)
        at += 4 + size
        yield body[start:at], body[at - size : at]


def _edit_pkcs12(store: bytes, certificate: bytes, alias: str | None) -> bytes:
    version, content = _children(store)  # One with a password has a third.
    parts = []
    for part in _data_items(content):
        if kept := [bag for bag in _data_items(part) if certificate not in bag]:
            parts.append(_data(*kept))
    if alias:
        value = _der(_SEQUENCE, _X509, _der(_EXPLICIT, _der(_OCTETS, certificate)))
        name = _der(_SEQUENCE, _FRIENDLY_NAME, _der(_SET, _der(_BMP_STRING, alias.encode("utf-16-be"))))
        trust = _der(_SEQUENCE, _TRUSTED_USAGE, _der(_SET, _ANY_USAGE))
        parts.append(
            _data(_der(_SEQUENCE, _CERTIFICATE_BAG, _der(_EXPLICIT, value), _der(_SET, trust, name)))
        )
    return _der(_SEQUENCE, version, _data(*parts))


def _data(*items: bytes) -> bytes:
    """Returns a ContentInfo that holds a list."""
    return _der(_SEQUENCE, _DATA, _der(_EXPLICIT, _der(_OCTETS, _der(_SEQUENCE, *items))))


def _data_items(content_info: bytes) -> list[bytes]:
    kind, explicit = _children(content_info)
    if kind != _DATA:
        raise UnknownStore
    [octets] = _children(explicit)
    [items] = _children(octets)
    return _children(items)


def _der(tag: int, *children: bytes) -> bytes:
    size = len(content := b"".join(children))
    digits = size.to_bytes((size.bit_length() + 7) // 8)
    return bytes([tag, size] if size < 0x80 else [tag, 0x80 | len(digits), *digits]) + content


def _children(value: bytes) -> list[bytes]:
    (at, end), children = _content_span(value, 0), []
    while at < end:
        children.append(value[at : (at := _content_span(value, at)[1])])
    return children


def _content_span(data: bytes, at: int) -> tuple[int, int]:
    size, start = data[at + 1], at + 2
    if size & 0x80:
        start += size & 0x7F
        size = int.from_bytes(data[at + 2 : start])
    if start + size > len(data):
        raise UnknownStore
    return start, start + size
