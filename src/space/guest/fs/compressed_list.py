"""A list that takes little memory, for the entries of an archive: there may be millions.

A temporary file would not do: some runtimes cannot save a guest that holds a deleted file open.
"""

import json
import zlib
from collections.abc import Iterator
from typing import Any

_BLOCK_BYTES = 64 * 1024


class CompressedList:
    """Holds values that JSON can, and gives them back as JSON does: a tuple as a list."""

    def __init__(self) -> None:
        self._blocks: list[bytes] = []
        self._latest = bytearray()

    def append(self, value: object) -> None:
        self._latest += f"{json.dumps(value)},".encode()
        if len(self._latest) >= _BLOCK_BYTES:
            self._blocks.append(zlib.compress(self._latest, level=1))
            self._latest.clear()

    def __iter__(self) -> Iterator[Any]:
        for block in self._blocks:
            yield from _decode(zlib.decompress(block))
        yield from _decode(self._latest)

    def __reversed__(self) -> Iterator[Any]:
        yield from reversed(_decode(self._latest))
        for block in reversed(self._blocks):
            yield from reversed(_decode(zlib.decompress(block)))


def _decode(block: bytes | bytearray) -> list[Any]:
    values: list[Any] = json.loads(b"[" + block[:-1] + b"]")
    return values
