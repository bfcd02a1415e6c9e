"""Stores a directory. It becomes visible whole, when its manifest is written, or not at all."""

import errno
import hashlib
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from space.model.digests import digest_of_bytes
from space.storage import garbage
from space.storage.chunks import SoundChunks
from space.storage.manifests import CHUNK_BYTES, CHUNKS, MEMORY_CHUNK_BYTES, PENDING, Entry, Manifest
from space.storage.objects import Damaged, Objects, StoreError, Unreachable
from space.storage.parallel import each, for_each

_ZEROS = bytes(CHUNK_BYTES)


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
    places = {
        chunk: (paths[name], position, entry.chunk_bytes)
        for name, entry in entries.items()
        for position, chunk in entry.chunks.items()
    }

    def store(chunk: str) -> None:
        if not sound.is_stored(objects, chunk, places[chunk][2]):
            data = _read(*places[chunk])
            if hashlib.sha256(data).hexdigest() != chunk:
                raise Damaged(f"{places[chunk][0].name} changed while it was being stored")
            sound.store(objects, chunk, data)

    # See `garbage` for why these steps come in this order.
    raw, notice = manifest.encode(), f"{PENDING}/{writer}-{secrets.token_hex(8)}"
    objects.put(notice, raw)
    try:
        garbage.wait_for_sweeps(objects, notice, set(places))
        for_each(store, places)
        objects.settle(CHUNKS)
        if not objects.find(notice):
            raise Unreachable("the upload took so long that its chunks may have been collected")
        objects.put(key, raw)
        objects.settle(key.partition("/")[0])
    finally:
        with suppress(StoreError):  # It expires.
            objects.delete(notice)
    return Uploaded(digest_of_bytes(raw), manifest.data_bytes)


def _describe(path: Path) -> Entry:
    if path.is_symlink():
        return Entry(kind="link", target=str(path.readlink()))
    if path.is_dir():
        return Entry(kind="directory")

    size = MEMORY_CHUNK_BYTES if path.name == "memory" else CHUNK_BYTES

    def name(positions: range) -> dict[int, str]:
        read = ((position, _read(path, position, size)) for position in positions)
        return {at: hashlib.sha256(data).hexdigest() for at, data in read if not _ZEROS.startswith(data)}

    status = path.stat()
    chunks = {
        at: chunk for named in each(name, _positions_with_data(path, size)) for at, chunk in named.items()
    }
    return Entry(
        kind="program" if status.st_mode & 0o100 else "file",
        size=status.st_size,
        chunk_bytes=size,
        chunks=chunks,
    )


def _positions_with_data(path: Path, chunk_bytes: int) -> Iterator[range]:
    """In runs, since a thread for each chunk would cost more than hashing it."""
    with path.open("rb", 0) as file:
        end = 0
        while True:
            try:
                data = os.lseek(file.fileno(), end * chunk_bytes, os.SEEK_DATA)
            except OSError as error:
                if error.errno == errno.ENXIO:
                    return
                raise
            end = -(-os.lseek(file.fileno(), data, os.SEEK_HOLE) // chunk_bytes)
            yield from (range(at, min(at + 32, end)) for at in range(data // chunk_bytes, end, 32))


def _read(path: Path, position: int, chunk_bytes: int) -> bytes:
    with path.open("rb", 0) as file:
        return os.pread(file.fileno(), chunk_bytes, position * chunk_bytes)
