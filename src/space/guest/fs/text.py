"""Reads a file as text: its encoding, whether it is binary, and its lines."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from space.guest.fs.writing import require_regular
from space.guest.protocol import CallError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_SNIFFED_LENGTH = 8000  # As in git.
BLOCK_BYTES = 128 * 1024


class BinaryFile(CallError):
    def __init__(self, path: str) -> None:
        super().__init__("invalid_request", f"{path[-300:]} is a binary file, not text", reason="binary")


class LongLine(NamedTuple):
    start: str


def require_regular_path(path: str) -> None:
    """Call it before opening a path of unknown type. Opening a device or a pipe has effects of its own."""
    require_regular(path, os.stat(path))  # noqa: PTH116


@contextmanager
def open_regular(path: str) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        require_regular(path, os.fstat(fd))
        yield fd
    finally:
        os.close(fd)


def find_encoding(start: bytes, named: str | None) -> str:
    """A byte order mark decides, and stays in the decoded text. Without one or a name, it is UTF-8."""
    try:
        "a".encode(named or "utf-8")
    except (LookupError, UnicodeError):
        raise CallError("invalid_request", f"there is no encoding {named!r}", field="encoding") from None
    marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
    return marked or codecs.lookup(named or "utf-8").name


def is_binary(text: str) -> bool:
    return "\0" in text[:_SNIFFED_LENGTH]


def wrong_encoding(path: str, encoding: str) -> CallError:
    return CallError("invalid_request", f"{path[-300:]} is not valid {encoding}", field="encoding")


def read_blocks(
    path: str, max_line_chars: int, encoding: str | None = None
) -> Iterator[str | LongLine | None]:
    """Yields runs of whole lines, each ending in LF alone, with U+FFFD for what cannot be decoded.

    A line that is much longer than `max_line_chars` is never held whole. None stands for each block of its
    remainder, so that the caller can give up on a line that never ends.
    """
    rest, is_skipping = "", False
    for text in _decode(path, encoding):
        if is_skipping:
            _, newline, text = text.partition("\n")
            is_skipping = not newline
            yield None
        if end := text.rfind("\n") + 1:
            yield (rest + text[:end]).replace("\r\n", "\n")
            rest = text[end:]
        elif len(rest := rest + text) > max_line_chars + 1:  # The last may be the CR of a line ending.
            yield LongLine(rest)
            rest, is_skipping = "", True
    if rest:
        yield rest + "\n"


def _decode(path: str, named: str | None) -> Iterator[str]:
    with open_regular(path) as fd:
        encoding = find_encoding(raw := os.read(fd, BLOCK_BYTES), named)
        decoder = codecs.getincrementaldecoder(encoding)("replace")
        try:
            if is_binary(text := decoder.decode(raw)):
                raise BinaryFile(path)
            yield text.removeprefix("\ufeff")
            while raw:
                raw = os.read(fd, BLOCK_BYTES)
                yield decoder.decode(raw, not raw)
        except UnicodeError:
            raise wrong_encoding(path, encoding) from None
