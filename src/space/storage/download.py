"""Makes a stored directory again, checking every byte."""

import os
from pathlib import Path

from space.model.digests import digest_of_bytes
from space.storage.chunks import key_of, max_packed_bytes, unpack
from space.storage.manifests import MAX_MANIFEST_BYTES, Chunk, Manifest
from space.storage.objects import Damaged, Objects
from space.storage.parallel import for_each


def read_manifest(objects: Objects, key: str, digest: str | None = None) -> Manifest:
    if (raw := objects.get(key, MAX_MANIFEST_BYTES)) is None:
        raise Damaged(f"the object store has no {key}")
    manifest = Manifest.decode(raw, key)
    if digest and digest_of_bytes(raw) != digest:
        raise Damaged(f"the manifest of {key} is damaged: it does not match its digest")
    return manifest


def download(objects: Objects, key: str, manifest: Manifest, target: Path) -> None:
    """Into an empty directory, which the caller removes after a failure."""
    for name, entry in sorted(manifest.entries.items()):
        path = target / name
        if entry.kind == "directory":
            path.mkdir()
        elif entry.kind == "link":
            path.symlink_to(entry.target or ".")
        else:
            path.touch(0o555 if entry.kind == "program" else 0o444, exist_ok=False)
            os.truncate(path, entry.size)

    def fetch(place: tuple[str, Chunk]) -> None:
        name, chunk = place
        with (target / name).open("r+b") as file:
            file.seek(chunk.offset)
            file.write(_content(objects, key, chunk))

    plain = ((name, entry) for name, entry in manifest.entries.items() if entry.kind in ("file", "program"))
    for_each(fetch, ((name, chunk) for name, entry in plain for chunk in entry.chunks))


def _content(objects: Objects, key: str, chunk: Chunk) -> bytes:
    for _ in range(2):  # The first fault may have been the network's.
        if (packed := objects.get(key_of(chunk), max_packed_bytes(chunk))) is None:
            raise Damaged(f"chunk {chunk.sha256} of {key} is missing from the object store")
        if data := unpack(packed, chunk):
            return data
    raise Damaged(f"chunk {chunk.sha256} of {key} is corrupt in the object store")
