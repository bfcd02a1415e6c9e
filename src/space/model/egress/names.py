"""Host names, in the one spelling in which they are compared."""

import re

import idna

_LABEL = re.compile(r"[a-z0-9_]([a-z0-9_-]{0,61}[a-z0-9_])?")
# Resolvers read these as addresses: 2130706433, 0x7f.1.
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_MAX_CHARS = 253


def normal_name(text: str) -> str:
    """Returns a name in lower-case ASCII, with no trailing dot. Raises ValueError if it is not a name."""
    name = text.removesuffix(".")
    if not name.isascii() and len(name) <= _MAX_CHARS:
        try:
            name = idna.encode(name, uts46=True).decode().removesuffix(".")
        except UnicodeError:
            raise ValueError("is not a valid international host name") from None
    name = name.lower() if name.isascii() else ""
    labels = name.split(".")
    if len(name) > _MAX_CHARS or not all(map(_LABEL.fullmatch, labels)) or _NUMBER.fullmatch(labels[-1]):
        raise ValueError("is not a host name, such as example.com")
    return name


def split_authority(text: str) -> tuple[str, int | None]:
    """Splits a Host header into its name or IPv4 address and its port. Raises ValueError."""
    if not (match := re.fullmatch(r"([!-9;-~]+)(?::([0-9]{1,5}))?", text)):
        raise ValueError("is not a host and port")
    host = match[1] if re.fullmatch(r"([0-9]{1,3}\.){3}[0-9]{1,3}", match[1]) else normal_name(match[1])
    return host, int(match[2]) if match[2] else None
