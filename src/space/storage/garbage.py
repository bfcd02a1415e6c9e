"""Removes the chunks that no manifest names, while any number of hosts go on writing.

Each side announces itself and only then looks for the other, so at least one of them sees the other:
a writer puts its manifest in `pending/`, and then waits out any sweep that names one of its chunks;
a collector puts its candidates in `sweeps/`, and then keeps those that a manifest has come to name.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import islice

from space.storage.encryption import chunks_named_by
from space.storage.manifests import CHUNKS, MANIFEST_FOLDERS, MAX_MANIFEST_BYTES, PENDING, SWEEPS
from space.storage.objects import STAGING, Full, ObjectInfo, Objects
from space.storage.parallel import for_each, parallel_map

_CHUNKS_AT_A_TIME = 200_000
_DELETES_FOR_S = 10
# Longer than that, plus the longest that a delete can be on its way.
_SWEEP_EXPIRES = timedelta(seconds=120)
_ABANDONED_AFTER = timedelta(hours=24)


@dataclass(frozen=True)
class RunId:
    """Identifies a writer or a collector. A host has one run at a time."""

    host: str
    run: str = field(default_factory=lambda: secrets.token_hex(8))
    pending_keys: set[str] = field(default_factory=set, compare=False)
    """The keys in `pending/` of its uploads in progress."""

    def __str__(self) -> str:
        return f"{self.host}-{self.run}"

    @contextmanager
    def uploading(self) -> Iterator[str]:
        """Yields the key in `pending/` for one upload."""
        self.pending_keys.add(pending_key := f"{PENDING}/{self}-{secrets.token_hex(8)}")
        try:
            yield pending_key
        finally:
            self.pending_keys.remove(pending_key)


def wait_for_sweeps(objects: Objects, pending_key: str, chunks: set[str]) -> None:
    """Waits for the sweeps that name any of `chunks`. `pending_key` is the caller's pending manifest."""
    for sweep in list(objects.listing(SWEEPS)):
        named = objects.get(sweep.key, MAX_MANIFEST_BYTES)
        if not named or not chunks.isdisjoint(named.decode(errors="replace").split()):
            # Two times from the store, since our clock may differ from its.
            age = own.modified - sweep.modified if (own := objects.find(pending_key)) else timedelta()
            deadline = time.monotonic() + (_SWEEP_EXPIRES - age).total_seconds()
            while time.monotonic() < deadline and objects.find(sweep.key):
                time.sleep(0.1)


def clear_earlier_runs(objects: Objects, name: RunId) -> None:
    """Removes the markers of this host's dead runs, which others would otherwise wait out."""
    for folder in (PENDING, SWEEPS):
        for marker in list(objects.listing(folder)):
            if marker.key.startswith(f"{folder}/{name.host}-") and not marker.key.startswith(
                f"{folder}/{name}"
            ):
                objects.delete(marker.key)


def collect(objects: Objects, collector: RunId) -> int:
    """Removes unreferenced chunks, and returns how many."""
    for folder in (PENDING, SWEEPS, STAGING):
        for marker in list(objects.listing(folder)):
            # An upload that loses the store cannot remove its pending manifest.
            has_failed = (
                marker.key.startswith(f"{PENDING}/{collector}-") and marker.key not in collector.pending_keys
            )
            if has_failed or marker.modified < datetime.now(UTC) - _ABANDONED_AFTER:
                objects.delete(marker.key)
    removed, listing = 0, objects.listing(CHUNKS)
    while candidates := {
        chunk.key.removeprefix(f"{CHUNKS}/") for chunk in islice(listing, _CHUNKS_AT_A_TIME)
    }:
        seen: set[ObjectInfo] = set()
        _exclude_referenced(objects, candidates, seen)
        while candidates and (count := _sweep(objects, f"{SWEEPS}/{collector}", candidates, seen)):
            removed += count
    return removed


def _sweep(objects: Objects, marker: str, candidates: set[str], seen: set[ObjectInfo]) -> int:
    deadline = time.monotonic() + _DELETES_FOR_S

    def remove(chunk: str) -> None:
        if time.monotonic() < deadline:
            objects.delete(f"{CHUNKS}/{chunk}")
            candidates.discard(chunk)

    try:
        objects.put(marker, "\n".join(candidates).encode())
    except Full:
        objects.put(marker, b"")  # It takes no room, and stands for every chunk.
    _exclude_referenced(objects, candidates, seen)
    before = len(candidates)
    for_each(remove, list(candidates))
    # Not after a failure, when a delete may still be on its way.
    objects.delete(marker)
    return before - len(candidates)


def _exclude_referenced(objects: Objects, candidates: set[str], seen: set[ObjectInfo]) -> None:
    """Drops the candidates that a manifest names. An unreadable one stops the collection: it may name any."""

    def named_by(listed: ObjectInfo) -> set[str]:
        raw = objects.get(listed.key, MAX_MANIFEST_BYTES)
        return set() if raw is None else chunks_named_by(listed.key, raw)

    # Pending first: a writer removes its pending manifest only once the final one is stored.
    for folder in (PENDING, *MANIFEST_FOLDERS):
        unread = [listed for listed in objects.listing(folder) if listed not in seen or not listed.version]
        for chunks in parallel_map(named_by, unread):
            candidates -= chunks
        seen.update(unread)
