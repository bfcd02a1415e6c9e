"""The fields of tar's headers.

`tarfile` is not used: it takes a damaged header for the end of the archive, and bounds nothing.
"""

import struct
from collections.abc import Iterator
from enum import Enum

from .limits import BadArchive

BLOCK = 512
XATTR = b"SCHILY.xattr."
# Name, mode, uid, gid, size, mtime, checksum, type, link target, magic, (names and devices), prefix.
LAYOUT = struct.Struct("100s8s8s8s12s12s8sc100s8s80x155s12x")
USTAR = b"ustar\x0000"
MAX_OCTAL_ID = 8**7 - 1
MAX_OCTAL_SIZE = MAX_MTIME = 8**11 - 1

_CORRUPT_PAX = "the tar has a corrupt PAX header"


class MemberType(Enum):
    FILE = b"0"
    HARD_LINK = b"1"
    SYMLINK = b"2"
    DEVICE = b"3"
    DIRECTORY = b"5"
    FIFO = b"6"


def padded(size: int) -> int:
    return size + -size % BLOCK


def checksum(block: bytes) -> int:
    return sum(block.replace(b"\0", b"")) - sum(block[148:156]) + 8 * ord(" ")


def is_header(block: bytes) -> bool:
    try:
        return len(block) == BLOCK and number(block[148:156]) == checksum(block)
    except BadArchive:
        return False


def text(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


def number(field: bytes) -> int:
    if field[0] & 0x80:  # GNU's base 256.
        return int.from_bytes(field[1:], "big") + ((field[0] & 0x3F) << 8 * (len(field) - 1))
    digits = text(field.lstrip(b" \0")).rstrip()
    if digits.strip(b"01234567"):
        raise BadArchive("the tar has a corrupt header")
    return int(digits or b"0", 8)


def decimal(digits: bytes) -> int:
    if not digits.isdigit() or len(digits) > 20:
        raise BadArchive(_CORRUPT_PAX)
    return int(digits)


def records(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    start = 0
    while start < len(data) and data[start]:
        digits = data[start : start + 21].partition(b" ")[0]
        end = start + decimal(digits)
        key, equals, value = data[start + len(digits) + 1 : end].partition(b"=")
        if end > len(data) or not equals or b"\0" in key or not value.endswith(b"\n"):
            raise BadArchive(_CORRUPT_PAX)
        yield key, value[:-1]
        start = end


def record(key: bytes, value: bytes) -> bytes:
    rest = b" %s=%s\n" % (key, value)
    # The length counts its own digits.
    return b"%d%s" % (len(rest) + len(str(len(rest) + len(str(len(rest))))), rest)
