"""Chunks, each named by the sha256 of its content."""

import hashlib
from contextlib import suppress

import zstandard

from space.model.limits import MIB
from space.storage.manifests import CHUNKS, Chunk
from space.storage.objects import Damaged, Objects

_MAX_REMEMBERED = 500_000


def key_of(chunk: Chunk) -> str:
    return f"{CHUNKS}/{chunk.sha256}"


def max_packed_bytes(chunk: Chunk) -> int:
    return 2 * chunk.size + 1024


def unpack(packed: bytes, chunk: Chunk) -> bytes | None:
    """None if it is corrupt."""
    with suppress(zstandard.ZstdError):
        # As a stream, since the size that a frame declares is not to be trusted.
        data = zstandard.ZstdDecompressor(max_window_size=8 * MIB).stream_reader(packed).read(chunk.size)
        if (len(data), hashlib.sha256(data).hexdigest()) == (chunk.size, chunk.sha256):
            return data
    return None


class SoundChunks:
    """Nothing is built on a chunk until this writer has written or read that very version of it."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def is_stored(self, objects: Objects, chunk: Chunk) -> bool:
        if not (found := objects.find(key_of(chunk))):
            return False
        if found.version and hash((chunk.sha256, found.version)) in self._seen:
            return True
        with suppress(Damaged):
            if unpack(objects.get(found.key, max_packed_bytes(chunk)) or b"", chunk):
                self._remember(chunk, found.version)
                return True
        return False

    def store(self, objects: Objects, chunk: Chunk, data: bytes) -> None:
        self._remember(chunk, objects.put(key_of(chunk), zstandard.compress(data, 1)))

    def _remember(self, chunk: Chunk, version: str | None) -> None:
        if len(self._seen) >= _MAX_REMEMBERED:
            self._seen.clear()
        self._seen.add(hash((chunk.sha256, version)))
