"""Makes a stored directory again, checking every byte."""

import os
from pathlib import Path

from space.model.digests import digest_of_bytes
from space.storage.chunks import unpack
from space.storage.manifests import CHUNKS, MAX_MANIFEST_BYTES, Manifest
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

    def fetch(place: tuple[str, int, str]) -> None:
        name, offset, chunk = place
        data = _chunk(objects, key, chunk, (entry := manifest.entries[name]).chunk_bytes)
        if len(data) != min(entry.chunk_bytes, entry.size - offset):
            raise Damaged(f"the manifest of {key} is damaged: a chunk has the wrong size")
        with (target / name).open("r+b") as file:
            file.seek(offset)
            file.write(data)

    places = (
        (name, position * entry.chunk_bytes, chunk)
        for name, entry in manifest.entries.items()
        if entry.kind in ("file", "program")
        for position, chunk in entry.chunks.items()
    )
    for_each(fetch, places)


def _chunk(objects: Objects, key: str, chunk: str, max_bytes: int) -> bytes:
    for _ in range(2):  # The first fault may have been the network's.
        if (packed := objects.get(f"{CHUNKS}/{chunk}", 2 * max_bytes)) is None:
            raise Damaged(f"chunk {chunk} of {key} is missing from the object store")
        if data := unpack(packed, chunk, max_bytes):
            return data
    raise Damaged(f"chunk {chunk} of {key} is corrupt in the object store")
