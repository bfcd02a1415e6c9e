"""Stores a directory. It becomes visible whole, when its manifest is written, or not at all."""

import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from space.model.digests import digest_of_bytes
from space.storage import garbage
from space.storage.chunks import SoundChunks
from space.storage.cutting import MAX_CHUNK_BYTES, cut
from space.storage.manifests import CHUNKS, Chunk, Entry, Manifest
from space.storage.objects import Damaged, Objects, StoreError, Unreachable
from space.storage.parallel import each, for_each

_ZEROS = bytes(MAX_CHUNK_BYTES)


@dataclass(frozen=True)
class Uploaded:
    digest: str
    """The manifest's."""
    data_bytes: int


def upload(
    objects: Objects, key: str, contents: Mapping[str, Path], writer: garbage.Name, sound: SoundChunks
) -> Uploaded:
    """`contents` names files and whole directories, none of which may change meanwhile."""
    paths = dict(contents)
    for name, top in contents.items():
        paths |= {f"{name}/{path.relative_to(top)}": path for path in top.rglob("*")}
    entries = {name: _describe(path) for name, path in sorted(paths.items())}
    manifest = Manifest(version=1, entries=entries)
    places = {chunk.sha256: (paths[name], chunk) for name, entry in entries.items() for chunk in entry.chunks}

    def store(place: tuple[Path, Chunk]) -> None:
        path, chunk = place
        if not sound.is_stored(objects, chunk):
            data = _read(path, chunk.offset, chunk.size)
            if hashlib.sha256(data).hexdigest() != chunk.sha256:
                raise Damaged(f"{path.name} changed while it was being stored")
            sound.store(objects, chunk, data)

    # See `garbage` for why these steps come in this order.
    with writer.uploading() as notice:
        objects.put(notice, raw := manifest.encode())
        try:
            garbage.wait_for_sweeps(objects, notice, set(places))
            for_each(store, places.values())
            objects.settle(CHUNKS)
            if not objects.find(notice):
                raise Unreachable("the upload took so long that its chunks may have been collected")
            objects.put(key, raw)
            objects.settle(key.partition("/")[0])
        finally:
            with suppress(StoreError):  # The next collection removes it, then.
                objects.delete(notice)
    return Uploaded(digest_of_bytes(raw), manifest.data_bytes)


def _describe(path: Path) -> Entry:
    if path.is_symlink():
        return Entry(kind="link", target=str(path.readlink()))
    if path.is_dir():
        return Entry(kind="directory")

    def name(pieces: list[tuple[int, int]]) -> list[Chunk]:
        read = ((offset, _read(path, offset, size)) for offset, size in pieces)
        return [
            Chunk(at, len(data), hashlib.sha256(data).hexdigest())
            for at, data in read
            if not _ZEROS.startswith(data)
        ]

    status, pieces = path.stat(), cut(path)
    # In runs, since a thread for each chunk would cost more than hashing it.
    runs = iter(lambda: list(islice(pieces, 32)), [])
    chunks = [chunk for named in each(name, runs) for chunk in named]
    return Entry(kind="program" if status.st_mode & 0o100 else "file", size=status.st_size, chunks=chunks)


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb", 0) as file:
        return os.pread(file.fileno(), size, offset)
