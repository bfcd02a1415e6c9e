"""Chunks, each named by the sha256 of its content."""

import hashlib
from contextlib import suppress

import zstandard

from space.model.limits import MIB
from space.storage.manifests import CHUNKS
from space.storage.objects import Damaged, Objects

_MAX_REMEMBERED = 500_000


def unpack(packed: bytes, chunk: str, max_bytes: int) -> bytes | None:
    """None if it is corrupt."""
    with suppress(zstandard.ZstdError):
        # As a stream, since the size that a frame declares is not to be trusted.
        data = zstandard.ZstdDecompressor(max_window_size=8 * MIB).stream_reader(packed).read(max_bytes)
        if hashlib.sha256(data).hexdigest() == chunk:
            return data
    return None


class SoundChunks:
    """Nothing is built on a chunk until this writer has written or read that very version of it."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def is_stored(self, objects: Objects, chunk: str, max_bytes: int) -> bool:
        if not (found := objects.find(f"{CHUNKS}/{chunk}")):
            return False
        if found.version and hash((chunk, found.version)) in self._seen:
            return True
        with suppress(Damaged):
            if unpack(objects.get(found.key, 2 * max_bytes) or b"", chunk, max_bytes):
                self._remember(chunk, found.version)
                return True
        return False

    def store(self, objects: Objects, chunk: str, data: bytes) -> None:
        self._remember(chunk, objects.put(f"{CHUNKS}/{chunk}", zstandard.compress(data, 1)))

    def _remember(self, chunk: str, version: str | None) -> None:
        if len(self._seen) >= _MAX_REMEMBERED:
            self._seen.clear()
        self._seen.add(hash((chunk, version)))
