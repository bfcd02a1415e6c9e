"""Removes the chunks that no manifest names, while any number of hosts go on writing.

Each side announces itself and only then looks for the other, so at least one of them sees the other:
a writer puts its manifest in `pending/`, and then waits out any sweep that names one of its chunks;
a collector puts its victims in `sweeps/`, and then spares those that a manifest has come to name.
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from itertools import islice

from space.storage.encryption import chunks_named_by
from space.storage.manifests import CHUNKS, MAX_MANIFEST_BYTES, PENDING, SHELVES, SWEEPS
from space.storage.objects import STAGING, Full, ObjectInfo, Objects
from space.storage.parallel import each, for_each

_CHUNKS_AT_A_TIME = 200_000
_DELETES_FOR_S = 10
# Longer than that, plus the longest that a delete can be on its way.
_SWEEP_EXPIRES = timedelta(seconds=120)
_ABANDONED_AFTER = timedelta(hours=24)


@dataclass(frozen=True)
class Name:
    """Of a writer or collector. A host has one run at a time."""

    host: str
    run: str = field(default_factory=lambda: secrets.token_hex(8))
    notices: set[str] = field(default_factory=set, compare=False)
    """Of the uploads that it has in progress."""

    def __str__(self) -> str:
        return f"{self.host}-{self.run}"

    @contextmanager
    def uploading(self) -> Iterator[str]:
        """The key of the upload's notice."""
        self.notices.add(notice := f"{PENDING}/{self}-{secrets.token_hex(8)}")
        try:
            yield notice
        finally:
            self.notices.remove(notice)


def wait_for_sweeps(objects: Objects, notice: str, chunks: set[str]) -> None:
    """`notice` is the caller's manifest in `pending/`."""
    for sweep in list(objects.listing(SWEEPS)):
        named = objects.get(sweep.key, MAX_MANIFEST_BYTES)
        if not named or not chunks.isdisjoint(named.decode(errors="replace").split()):
            # Two times from the store, since our clock may differ from its.
            age = own.modified - sweep.modified if (own := objects.find(notice)) else timedelta()
            deadline = time.monotonic() + (_SWEEP_EXPIRES - age).total_seconds()
            while time.monotonic() < deadline and objects.find(sweep.key):
                time.sleep(0.1)


def clear_earlier_runs(objects: Objects, name: Name) -> None:
    """What this host announced and died before finishing. Otherwise others would wait for it to expire."""
    for folder in (PENDING, SWEEPS):
        for left in list(objects.listing(folder)):
            if left.key.startswith(f"{folder}/{name.host}-") and not left.key.startswith(f"{folder}/{name}"):
                objects.delete(left.key)


def collect(objects: Objects, collector: Name) -> int:
    """How many chunks it removed."""
    for folder in (PENDING, SWEEPS, STAGING):
        for left in list(objects.listing(folder)):
            # An upload that loses the store cannot take its notice back.
            has_failed = left.key.startswith(f"{PENDING}/{collector}-") and left.key not in collector.notices
            if has_failed or left.modified < datetime.now(UTC) - _ABANDONED_AFTER:
                objects.delete(left.key)
    removed, listing = 0, objects.listing(CHUNKS)
    while victims := {chunk.key.removeprefix(f"{CHUNKS}/") for chunk in islice(listing, _CHUNKS_AT_A_TIME)}:
        seen: set[ObjectInfo] = set()
        _spare(objects, victims, seen)
        while victims and (count := _sweep(objects, f"{SWEEPS}/{collector}", victims, seen)):
            removed += count
    return removed


def _sweep(objects: Objects, marker: str, victims: set[str], seen: set[ObjectInfo]) -> int:
    deadline = time.monotonic() + _DELETES_FOR_S

    def remove(chunk: str) -> None:
        if time.monotonic() < deadline:
            objects.delete(f"{CHUNKS}/{chunk}")
            victims.discard(chunk)

    try:
        objects.put(marker, "\n".join(victims).encode())
    except Full:
        objects.put(marker, b"")  # It takes no room, and stands for every chunk.
    _spare(objects, victims, seen)
    before = len(victims)
    for_each(remove, list(victims))
    # Not after a failure, when a delete may still be on its way.
    objects.delete(marker)
    return before - len(victims)


def _spare(objects: Objects, victims: set[str], seen: set[ObjectInfo]) -> None:
    """A manifest that cannot be read stops the collection, since it might name any chunk."""

    def named_by(listed: ObjectInfo) -> set[str]:
        raw = objects.get(listed.key, MAX_MANIFEST_BYTES)
        return set() if raw is None else chunks_named_by(listed.key, raw)

    # Pending first: a writer removes its notice only once its manifest is on a shelf.
    for folder in (PENDING, *SHELVES):
        unread = [listed for listed in objects.listing(folder) if listed not in seen or not listed.version]
        for chunks in each(named_by, unread):
            victims -= chunks
        seen.update(unread)
