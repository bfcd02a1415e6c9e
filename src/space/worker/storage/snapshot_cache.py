"""Sandboxes' snapshots on this host, so that a wake here is a restore and not a download."""

import asyncio
import os
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from space.linux import files
from space.linux.processes import boot_id
from space.model.errors import CapacityUnavailable, HostError, OperationFailed
from space.model.limits import MIB
from space.rpc.worker.messages import SnapshotRef, StoredSnapshot
from space.settings import Settings
from space.worker.storage import snapshots
from space.worker.storage.local_store import LocalStore
from space.worker.storage.object_storage import ObjectStorage

# In each snapshot that the object store has too, and which can therefore be dropped from here.
_DIGEST = ".digest"


class SnapshotCache:
    def __init__(self, settings: Settings, store: LocalStore, archive: ObjectStorage) -> None:
        self._directory = store.snapshots_dir
        self._most_mib = settings.snapshot_cache_mib
        self._reserve_mib = settings.disk_reserve_mib
        self._store = store
        self._archive = archive
        self._promised_mib = 0
        self._in_use: Counter[Path] = Counter()
        self._fetches: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # Nothing here is synced, so nothing is trusted after the host has gone down.
        boot = self._directory / f".{boot_id()}"
        if not boot.exists():
            for left in self._directory.iterdir():
                files.remove(left)
            boot.touch()

    @asynccontextmanager
    async def adding(self, snapshot_id: str, needs_mib: int) -> AsyncIterator[Path]:
        """A directory to fill. It replaces any snapshot of that id."""
        await self.trim(spare_mib=needs_mib + self._promised_mib)
        if (free_mib := self._store.free_mib() - self._promised_mib) < self._reserve_mib + needs_mib:
            raise CapacityUnavailable(
                f"the host's disk is full: a snapshot needs {needs_mib} MiB beyond the reserve "
                f"of {self._reserve_mib}, and {max(free_mib, 0)} are free",
                resource="disk",
            )
        self._promised_mib += needs_mib
        try:
            async with self._store.scratch() as scratch:
                yield scratch
                await self.remove(snapshot_id)
                scratch.rename(self._directory / snapshot_id)
        finally:
            self._promised_mib -= needs_mib

    @asynccontextmanager
    async def holding(self, saved: SnapshotRef, *, anew: bool = False) -> AsyncIterator[Path]:
        """Its directory, downloaded if need be."""
        with self._using(saved.id) as snapshot:
            async with self._fetches.setdefault(saved.id, asyncio.Lock()):
                if saved.digest and (anew or _digest_of(snapshot) != saved.digest):
                    manifest = await self._archive.manifest_of(saved.id, saved.digest)
                    async with self.adding(saved.id, manifest.data_bytes // MIB) as target:
                        await self._archive.fetch_snapshot(saved.id, manifest, target)
                        (target / _DIGEST).write_text(saved.digest)
            if not snapshot.exists():
                raise OperationFailed("the snapshot was only on the host, which has since gone down")
            os.utime(snapshot)
            yield snapshot

    async def store(self, snapshot_id: str) -> StoredSnapshot:
        with self._using(snapshot_id) as snapshot:
            stored = await self._archive.store_snapshot(snapshot_id, snapshot, snapshots.spec_of(snapshot))
            with suppress(OSError):  # It is then fetched again, which is no reason to fail.
                (snapshot / _DIGEST).write_text(stored.digest)
        await self.trim()
        return stored

    async def remove(self, snapshot_id: str) -> None:
        """Machines that run from it keep their own links."""
        with suppress(FileNotFoundError):
            doomed = (self._directory / snapshot_id).rename(self._store.scratch_dir / secrets.token_hex(8))
            await asyncio.to_thread(files.remove, doomed)

    async def trim(self, spare_mib: int = 0) -> None:
        """Drops the longest unused, until the rest fit and the disk has this much beyond its reserve."""
        sizes = await asyncio.to_thread(self._sizes_mib)
        for snapshot in list(sizes):
            is_short = self._store.free_mib() < self._reserve_mib + spare_mib
            if not is_short and sum(sizes.values()) <= self._most_mib:
                return
            if snapshot not in self._in_use and _digest_of(snapshot):
                await self.remove(snapshot.name)
                del sizes[snapshot]
                if is_short:
                    with suppress(HostError):
                        await asyncio.to_thread(self._store.give_back)

    def _sizes_mib(self) -> dict[Path, int]:
        """Oldest first. A file's size is shared among its names, of which a template's image has many."""
        found = []
        for snapshot in self._directory.glob("[!.]*"):
            with suppress(FileNotFoundError):
                blocks = sum(
                    status.st_blocks // status.st_nlink
                    for status in map(Path.stat, snapshot.iterdir())
                    if status.st_nlink
                )
                found.append((snapshot.stat().st_mtime, snapshot, blocks * 512 // MIB))
        return {snapshot: size_mib for _, snapshot, size_mib in sorted(found)}

    @contextmanager
    def _using(self, snapshot_id: str) -> Iterator[Path]:
        snapshot = self._directory / snapshot_id
        self._in_use += Counter([snapshot])
        try:
            yield snapshot
        finally:
            self._in_use -= Counter([snapshot])


def _digest_of(snapshot: Path) -> str | None:
    with suppress(FileNotFoundError):
        return (snapshot / _DIGEST).read_text()
    return None
