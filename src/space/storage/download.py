"""Downloads a stored directory, and verifies every byte."""

import os
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from space.linux import files
from space.model.digests import digest_of_bytes
from space.model.object_keys import ObjectKeys
from space.storage.chunks import key_of, max_packed_bytes, unpack
from space.storage.encryption import Codec, decode_manifest
from space.storage.manifests import MAX_MANIFEST_BYTES, Chunk, DirectoryManifest
from space.storage.objects import Damaged, Missing, Objects
from space.storage.parallel import for_each


@dataclass(frozen=True)
class StoredDirectory:
    """A stored directory whose manifest has been read."""

    objects: Objects
    key: str
    codec: Codec
    manifest: DirectoryManifest = field(repr=False)
    plain: bytes = field(repr=False)
    """The manifest as it was first written. Re-encryption keeps it, and so its digest."""

    @property
    def data_bytes(self) -> int:
        return self.manifest.data_bytes

    def only(self, names: Collection[str]) -> "StoredDirectory":
        """Narrows it to these files at its top, which it must have."""
        if missing := set(names) - self.manifest.entries.keys():
            raise Damaged(f"{self.key} in the object store lacks {min(missing)}")
        entries = {name: self.manifest.entries[name] for name in names}
        return replace(self, manifest=self.manifest.model_copy(update={"entries": entries}))

    def is_same(self, other: "StoredDirectory") -> bool:
        return (self.key, self.codec.key_id, self.plain) == (other.key, other.codec.key_id, other.plain)

    def read(self, chunk: Chunk) -> bytes:
        key, problem = key_of(chunk, self.codec), "is corrupt in"
        for _ in range(2):  # The first fault may have been the network's.
            if (stored := self.objects.get(key, max_packed_bytes(chunk))) is None:
                problem = "is missing from"
                break
            if data := unpack(stored, chunk, self.codec):
                return data
        raise Damaged(f"chunk {self.codec.name_of(chunk)} of {self.key} {problem} the object store")


def read_manifest(
    objects: Objects, key: str, keys: ObjectKeys | None, digest: str | None = None
) -> StoredDirectory:
    """Reads a stored directory's manifest. Without keys, it reads plaintext."""
    if (stored := objects.get(key, MAX_MANIFEST_BYTES)) is None:
        raise Missing(f"the object store has no {key}")
    plaintext, codec = decode_manifest(key, stored, keys)
    manifest = DirectoryManifest.decode(plaintext, key)
    if digest and digest_of_bytes(plaintext) != digest:
        raise Damaged(f"the manifest of {key} is damaged: it does not match its digest")
    return StoredDirectory(objects, key, codec, manifest, plaintext)


def download_latest(found: StoredDirectory, find: Callable[[], StoredDirectory], target: Path) -> None:
    """Downloads `found`. If a new save or re-encryption removes its chunks, goes on with `find()`."""
    while True:
        try:
            return download(found, target)
        except Damaged:
            if found.is_same(found := find()):
                raise
        for path in list(target.iterdir()):
            files.remove(path)


def download(found: StoredDirectory, target: Path) -> None:
    """Downloads into an empty directory, which the caller removes after a failure."""
    manifest = found.manifest
    for name, entry in sorted(manifest.entries.items()):
        path = target / name
        if entry.kind == "directory":
            path.mkdir()
        elif entry.kind == "link":
            path.symlink_to(entry.target or ".")
        else:
            path.touch(0o755 if entry.kind == "program" else 0o644, exist_ok=False)
            os.truncate(path, entry.size)

    def fetch(place: tuple[str, Chunk]) -> None:
        name, chunk = place
        with (target / name).open("r+b") as file:
            file.seek(chunk.offset)
            file.write(found.read(chunk))

    regular = [(name, entry) for name, entry in manifest.entries.items() if entry.kind in ("file", "program")]
    for_each(fetch, ((name, chunk) for name, entry in regular for chunk in entry.chunks))
    for name, _ in regular:  # Read-only at the end, since only root can write to such a file.
        (target / name).chmod((target / name).stat().st_mode & 0o555)
