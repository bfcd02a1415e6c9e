"""Reads a TLS ClientHello: RFC 8446, section 4.1.2. `ssl` would tell its name only in mid-handshake."""

from dataclasses import dataclass

from space.model.egress.names import normal_name

HANDSHAKE = b"\x16"
MAX_BYTES = 32 * 1024

_SERVER_NAME, _ALPN = 0, 16
_MAX_RECORDS = 64


@dataclass(frozen=True)
class ClientHello:
    name: str | None
    offers_http2: bool


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self._offset = 0

    def __bool__(self) -> bool:
        return self._offset < len(self._data)

    def take(self, size: int) -> bytes:
        self._offset += size
        if self._offset > len(self._data):
            raise ValueError("a field runs past its end")
        return self._data[self._offset - size : self._offset]

    def vector(self, length_bytes: int) -> bytes:
        return self.take(int.from_bytes(self.take(length_bytes)))


def parse(data: bytes) -> ClientHello | int:
    """Returns the ClientHello that `data` starts with, or the length that it needs. Raises ValueError."""
    message, offset = b"", 0
    for _ in range(_MAX_RECORDS):
        end = offset + 5 + (int.from_bytes(data[offset + 3 : offset + 5]) if len(data) >= offset + 5 else 0)
        if end > MAX_BYTES or data[offset : offset + 1] not in (HANDSHAKE, b""):
            break
        if len(data) < end:
            return end
        message, offset = message + data[offset + 5 : end], end
        if len(message) >= 4 + int.from_bytes(message[1:4]):
            return _parse_message(_Reader(message))
    raise ValueError("it is not a ClientHello of a usual size")


def _parse_message(message: _Reader) -> ClientHello:
    if message.take(1) != b"\x01":
        raise ValueError("it is not a ClientHello")
    body = _Reader(message.vector(3))
    body.take(34)  # The version and the random.
    for length_bytes in (1, 2, 1):  # The session, ciphers and compression.
        body.vector(length_bytes)
    listed = _Reader(body.vector(2) if body else b"")
    extensions: dict[int, bytes] = {}
    while listed:
        # With two of a kind, an origin might read the other one.
        if (kind := int.from_bytes(listed.take(2))) in extensions:
            raise ValueError("an extension is repeated")
        extensions[kind] = listed.vector(2)

    name = None
    if _SERVER_NAME in extensions:
        names = _Reader(_Reader(extensions[_SERVER_NAME]).vector(2))
        kind_of_name, text = names.take(1), names.vector(2).decode("ascii")
        if kind_of_name != b"\0" or names:
            raise ValueError("it must name one host")
        # Some clients send an address here, though they should not. That names nothing.
        name = None if text.replace(".", "").isdecimal() else normal_name(text)

    protocols = _Reader(_Reader(extensions[_ALPN]).vector(2) if _ALPN in extensions else b"")
    offers_http2 = False
    while protocols:
        offers_http2 |= protocols.vector(1) == b"h2"
    return ClientHello(name, offers_http2)
