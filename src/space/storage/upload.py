"""Stores a directory. It becomes visible whole, when its manifest is written, or not at all."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from space.model.digests import digest_of_bytes
from space.model.errors import FailedPrecondition
from space.model.limits import MIB
from space.model.object_keys import ObjectKeys
from space.storage import garbage
from space.storage.chunking import MAX_CHUNK_BYTES, cut
from space.storage.chunks import VerifiedChunks
from space.storage.download import StoredDirectory
from space.storage.encryption import codec_for
from space.storage.manifests import CHUNKS, MAX_MANIFEST_BYTES, Chunk, DirectoryManifest, ManifestEntry
from space.storage.objects import Damaged, Objects, StoreError, Unreachable
from space.storage.parallel import for_each, parallel_map

_ZEROS = bytes(MAX_CHUNK_BYTES)


@dataclass(frozen=True)
class Uploaded:
    digest: str
    """The manifest's."""
    data_bytes: int


@dataclass(frozen=True)
class DescribedFile:
    """A file whose chunks are known, so that it is read only for those that the store lacks."""

    path: Path
    entry: ManifestEntry


Contents = Mapping[str, Path | DescribedFile]


def upload(
    objects: Objects,
    key: str,
    contents: Contents,
    keys: ObjectKeys | None,
    writer: garbage.RunId,
    verified: VerifiedChunks,
) -> Uploaded:
    """`contents` names files and whole directories, none of which may change meanwhile.

    Without keys, it writes plaintext.
    """
    known = {name: each.entry for name, each in contents.items() if isinstance(each, DescribedFile)}
    paths = {name: each.path if isinstance(each, DescribedFile) else each for name, each in contents.items()}
    for name, top in list(paths.items()):
        paths |= {f"{name}/{path.relative_to(top)}": path for path in top.rglob("*")}
    entries = {name: known.get(name) or describe(path) for name, path in sorted(paths.items())}
    manifest = DirectoryManifest(version=1, entries=entries)

    def read(name: str, chunk: Chunk) -> bytes:
        data = _read(paths[name], chunk.offset, chunk.size)
        if hashlib.sha256(data).hexdigest() != chunk.sha256:
            raise Damaged(f"{paths[name].name} changed while it was being stored")
        return data

    _write(objects, key, manifest, plaintext := manifest.encode(), read, keys, writer, verified)
    return Uploaded(digest_of_bytes(plaintext), manifest.data_bytes)


def copy(
    source: StoredDirectory,
    objects: Objects,
    key: str,
    keys: ObjectKeys,
    writer: garbage.RunId,
    verified: VerifiedChunks,
) -> None:
    """Copies a directory under the current key, a chunk at a time, and takes no disk on the host."""

    def read(_: str, chunk: Chunk) -> bytes:
        return source.read(chunk)

    _write(objects, key, source.manifest, source.plain, read, keys, writer, verified)


def _write(
    objects: Objects,
    key: str,
    manifest: DirectoryManifest,
    plaintext: bytes,
    read: Callable[[str, Chunk], bytes],
    keys: ObjectKeys | None,
    writer: garbage.RunId,
    verified: VerifiedChunks,
) -> None:
    codec, entries = codec_for(keys), manifest.entries.items()
    places = {codec.name_of(chunk): (name, chunk) for name, entry in entries for chunk in entry.chunks}

    def store(place: tuple[str, Chunk]) -> None:
        name, chunk = place
        if not verified.is_stored(objects, chunk, codec):
            verified.store(objects, chunk, codec, read(name, chunk))

    raw = codec.encode_manifest(key, plaintext, set(places))
    if len(raw) > MAX_MANIFEST_BYTES:  # It could not be read back.
        raise FailedPrecondition(
            f"{manifest.data_bytes // MIB} MiB of data is too much to store at once: "
            f"the list of its chunks exceeds {MAX_MANIFEST_BYTES // MIB} MiB"
        )
    # See `garbage` for why these steps come in this order.
    with writer.uploading() as pending_key:
        objects.put(pending_key, raw)
        try:
            garbage.wait_for_sweeps(objects, pending_key, set(places))
            for_each(store, places.values())
            objects.sync(CHUNKS)
            if not objects.find(pending_key):
                raise Unreachable("the upload took so long that its chunks may have been collected")
            objects.put(key, raw)
            objects.sync(key.rpartition("/")[0])
        finally:
            with suppress(StoreError):  # The next collection removes it, then.
                objects.delete(pending_key)


def describe(path: Path) -> ManifestEntry:
    if path.is_symlink():
        return ManifestEntry(kind="link", target=str(path.readlink()))
    if path.is_dir():
        return ManifestEntry(kind="directory")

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
    chunks = [chunk for named in parallel_map(name, runs) for chunk in named]
    return ManifestEntry(
        kind="program" if status.st_mode & 0o100 else "file", size=status.st_size, chunks=chunks
    )


def _read(path: Path, offset: int, size: int) -> bytes:
    with path.open("rb", 0) as file:
        return os.pread(file.fileno(), size, offset)
