"""Sandboxes' snapshots on this host, so that a wake here is a restore and not a download."""

import asyncio
import os
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

from space.linux import files, libc
from space.linux.processes import boot_id
from space.model.errors import CapacityUnavailable, HostError, OperationFailed
from space.model.limits import MIB
from space.rpc.worker.messages import SnapshotRef, StoredSnapshot
from space.settings import Settings
from space.worker.storage import snapshots
from space.worker.storage.local_store import LocalStore
from space.worker.storage.object_storage import ObjectStorage

# Marks a snapshot that the object store has too, and which can therefore be evicted.
_DIGEST = ".digest"


class SnapshotCache:
    def __init__(self, settings: Settings, store: LocalStore, storage: ObjectStorage) -> None:
        self._directory = store.snapshots_dir
        self._max_mib = settings.snapshot_cache_mib
        self._reserve_mib = settings.disk_reserve_mib
        self._store = store
        self._storage = storage
        self._reserved_mib = 0
        self._in_use: Counter[Path] = Counter()
        self._fetches: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        # Nothing here is synced, so nothing is trusted after the host has gone down.
        boot = self._directory / f".{boot_id()}"
        if not boot.exists():
            for leftover in self._directory.iterdir():
                files.remove(leftover)
            boot.touch()

    @asynccontextmanager
    async def adding(self, snapshot_id: str, required_mib: int) -> AsyncIterator[Path]:
        """Yields a directory to fill, which then replaces any snapshot of that id."""
        async with self.scratch(required_mib) as scratch:
            yield scratch
            await self.remove(snapshot_id)
            scratch.rename(self._directory / snapshot_id)

    @asynccontextmanager
    async def scratch(self, required_mib: int) -> AsyncIterator[Path]:
        """Yields a temporary directory, with that much room set aside for it."""
        await self.trim(spare_mib=required_mib + self._reserved_mib)
        if (free_mib := self._store.free_mib() - self._reserved_mib) < self._reserve_mib + required_mib:
            raise CapacityUnavailable(
                f"the host's disk is full: a snapshot needs {required_mib} MiB beyond the reserve "
                f"of {self._reserve_mib}, and {max(free_mib, 0)} are free",
                resource="disk",
            )
        self._reserved_mib += required_mib
        try:
            async with self._store.scratch() as scratch:
                yield scratch
        finally:
            self._reserved_mib -= required_mib

    @asynccontextmanager
    async def use(self, saved: SnapshotRef, *, force: bool = False) -> AsyncIterator[Path]:
        """Yields the snapshot's directory, downloaded if need be, and keeps it from being evicted."""
        with self._pinned(saved.id) as snapshot:
            async with self._fetches.setdefault(saved.id, asyncio.Lock()):
                if saved.digest and (force or _digest_of(snapshot) != saved.digest):
                    manifest = await self._storage.find_snapshot(saved.id, saved.digest)
                    async with self.adding(saved.id, manifest.data_bytes // MIB) as target:
                        await self._storage.fetch_snapshot(saved.id, manifest, target)
                        (target / _DIGEST).write_text(saved.digest)
            if not snapshot.exists():
                raise OperationFailed("the snapshot was only on the host, which has since gone down")
            os.utime(snapshot)
            yield snapshot

    async def store(self, snapshot_id: str) -> StoredSnapshot:
        with self._pinned(snapshot_id) as snapshot:
            stored = await self._storage.store_snapshot(snapshot_id, snapshot, snapshots.spec_of(snapshot))
            # After the upload, whose sync would otherwise wait for this copy too. If the kernel failed to
            # write some of it meanwhile, the upload may have read zeros, so that fails the save.
            for path in snapshot.iterdir():
                await asyncio.to_thread(libc.write_back, path)
            with suppress(OSError):  # It is then fetched again, which is no reason to fail.
                (snapshot / _DIGEST).write_text(stored.digest)
        await self.trim()
        return stored

    async def remove(self, snapshot_id: str) -> None:
        """Removes a snapshot. Machines that run from it keep their own links."""
        with suppress(FileNotFoundError):
            trash = (self._directory / snapshot_id).rename(self._store.scratch_dir / secrets.token_hex(8))
            await asyncio.to_thread(files.remove, trash)

    async def trim(self, spare_mib: int = 0) -> None:
        """Evicts the least recently used, until the rest fit and `spare_mib` is free beyond the reserve."""
        await self._store.make_room(spare_mib)  # What nothing uses goes before what a sandbox may wake from.
        sizes = await asyncio.to_thread(self._sizes_mib)
        for snapshot in list(sizes):
            is_short = self._store.free_mib() < self._reserve_mib + spare_mib
            if not is_short and sum(sizes.values()) <= self._max_mib:
                return
            if snapshot not in self._in_use and _digest_of(snapshot):
                await self.remove(snapshot.name)
                del sizes[snapshot]
                if is_short:
                    with suppress(HostError):
                        await asyncio.to_thread(self._store.give_back)

    def _sizes_mib(self) -> dict[Path, int]:
        """Lists the oldest first.

        A file's size is split among its hard links; a template's image has many.
        """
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
    def _pinned(self, snapshot_id: str) -> Iterator[Path]:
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
