"""Chunks, each named by its content and its key."""

import hashlib
from contextlib import suppress

import zstandard

from space.model.limits import MIB
from space.storage.encryption import Codec
from space.storage.manifests import CHUNKS, Chunk
from space.storage.objects import Damaged, Objects

_MAX_CACHED = 500_000


def key_of(chunk: Chunk, codec: Codec) -> str:
    return f"{CHUNKS}/{codec.name_of(chunk)}"


def max_packed_bytes(chunk: Chunk) -> int:
    return 2 * chunk.size + 1024


def unpack(stored: bytes, chunk: Chunk, codec: Codec) -> bytes | None:
    """Returns a chunk's data, or None if it is corrupt. It checks the sum too: any node may have the key."""
    if not (packed := codec.decode_chunk(chunk, stored)):
        return None
    with suppress(zstandard.ZstdError):
        # As a stream, since the size that a frame declares is not to be trusted.
        data = zstandard.ZstdDecompressor(max_window_size=8 * MIB).stream_reader(packed).read(chunk.size)
        if (len(data), hashlib.sha256(data).hexdigest()) == (chunk.size, chunk.sha256):
            return data
    return None


class VerifiedChunks:
    """Reuses a stored chunk only after this writer has written or read that very version of it."""

    def __init__(self) -> None:
        self._seen: set[int] = set()

    def is_stored(self, objects: Objects, chunk: Chunk, codec: Codec) -> bool:
        if not (found := objects.find(key_of(chunk, codec))):
            return False
        if found.version and hash((found.key, found.version)) in self._seen:
            return True
        with suppress(Damaged):
            if unpack(objects.get(found.key, max_packed_bytes(chunk)) or b"", chunk, codec):
                self._remember(found.key, found.version)
                return True
        return False

    def store(self, objects: Objects, chunk: Chunk, codec: Codec, data: bytes) -> None:
        key = key_of(chunk, codec)
        self._remember(key, objects.put(key, codec.encode_chunk(chunk, zstandard.compress(data, 1))))

    def _remember(self, key: str, version: str | None) -> None:
        if len(self._seen) >= _MAX_CACHED:
            self._seen.clear()
        self._seen.add(hash((key, version)))
