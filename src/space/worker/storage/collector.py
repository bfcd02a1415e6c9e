"""Keeps the files that a node can make or fetch again within one budget, and the disk above its reserve."""

import asyncio
import logging
import os
import secrets
import stat
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from space.linux import files
from space.model import eviction
from space.model.errors import SpaceError
from space.model.eviction import Entry
from space.model.limits import MIB
from space.rpc.worker.messages import DiskUsage, KindUsage, MachineSpec
from space.worker.storage import pins
from space.worker.storage.local_store import LocalStore

_INTERVAL_S = 15
_DEFAULT_SHARE_OF_DISK = 0.25

logger = logging.getLogger(__name__)


class Cache:
    """A directory whose entries the collector may remove.

    A scan calls `paths` first. Only `confirm` and `detach` run on the loop.
    """

    def __init__(self, kind: str, directory: Path) -> None:
        self.kind = kind
        self.directory = directory
        self.trash: Path | None = None
        """Where an entry goes to be removed, if the directory is not in the local store."""

    def paths(self) -> Iterable[Path]:
        return self.directory.glob("[!.]*")

    def used_at(self, path: Path) -> float:
        return path.stat().st_mtime

    def used_by(self, spec: MachineSpec) -> Iterable[Path]:
        """Returns the entries that a sandbox or a pool of this spec pins."""
        return ()

    def is_in_use(self, path: Path) -> bool:
        """For a use that no spec shows."""
        return False

    def needs(self, path: Path) -> Iterable[Path]:
        """Returns the entries, of any cache, that must stay for as long as this one does."""
        return ()

    def is_only_copy(self, path: Path) -> bool:
        return False

    def measure(self, path: Path) -> int:
        """Called once for each entry."""
        return disk_bytes(path)

    async def confirm(self, path: Path) -> bool:
        """Makes any slow check that the entry can be had again, just before it goes."""
        return True

    def detach(self, path: Path, trash: Path) -> bool:
        """Takes the entry out of use in one step, or returns False. The collector then removes `trash`."""
        path.rename(trash)
        return True


@dataclass(frozen=True)
class _Sizes:
    version: Literal[1]
    size_bytes: dict[Path, int]


@dataclass
class _Inventory:
    entries: dict[Path, Entry[Path]] = field(default_factory=dict)
    caches: dict[Path, Cache] = field(default_factory=dict)
    pinned: set[Path] = field(default_factory=set)


class Collector:
    def __init__(
        self,
        store: LocalStore,
        caches: list[Cache],
        specs_in_use: Callable[[], set[MachineSpec]],
        *,
        budget_mib: int | None,
        reserve_mib: int,
    ) -> None:
        default_bytes = int(store.total_bytes() * _DEFAULT_SHARE_OF_DISK)
        self._budget_bytes = default_bytes if budget_mib is None else budget_mib * MIB
        self._reserve_mib = reserve_mib
        self._store = store
        self._caches = caches
        self._specs_in_use = specs_in_use
        self._collecting = asyncio.Lock()
        self._scanning = asyncio.Lock()
        self._exhausted_until = 0.0
        self._pinned_at: dict[Path, float] = {}
        self._sizes: dict[Path, int] = {}
        with suppress(OSError, SpaceError):
            self._sizes = files.read_record(store.sizes_file, _Sizes).size_bytes

    async def run(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_S)  # First, so that a new worker has been told its pools.
            try:
                await self.collect()
            except (OSError, SpaceError) as error:
                logger.warning("cannot collect the disk cache: %s", error)
            except Exception:  # The end of this loop would end the worker.
                logger.exception("cannot collect the disk cache")

    async def collect(self, *, everything: bool = False) -> int:
        """Shrinks the cache to its budget, or to what is in use. Returns the size of what it removed."""
        async with self._collecting:
            return await self._evict(0 if everything else self._budget_bytes, 0)

    async def make_room(self, spare_mib: int = 0) -> None:
        """Evicts until `spare_mib` is free beyond the reserve, or nothing more can go."""

        def short_bytes() -> int:
            return max(self._reserve_mib + spare_mib - self._store.free_mib(), 0) * MIB

        # Measured anew each time, since removing blocks that another file shares frees nothing.
        while short_bytes():
            async with self._collecting:
                if not (short := short_bytes()) or (began := time.monotonic()) < self._exhausted_until:
                    return
                if not await self._evict(self._budget_bytes, short):
                    # Or a disk that stays short would keep a core scanning.
                    self._exhausted_until = began + min(10 * (time.monotonic() - began), _INTERVAL_S)
                    return
                with suppress(SpaceError):
                    await asyncio.to_thread(self._store.give_back)

    async def usage(self) -> DiskUsage:
        with pins.watching() as pinned:
            found = await self._scan()
        unused = eviction.removable(found.entries, found.pinned | pinned)
        kinds = {}
        for kind in dict.fromkeys(cache.kind for cache in self._caches):
            sizes = {
                path: entry.size_bytes
                for path, entry in found.entries.items()
                if found.caches[path].kind == kind
            }
            unused_bytes = sum(sizes[path] for path in unused & sizes.keys())
            kinds[kind] = KindUsage(len(sizes), sum(sizes.values()), unused_bytes)
        store = self._store
        others = {
            "sandboxes": store.machines_dir,
            "snapshots": store.snapshots_dir,
            "uploads": store.blobs_dir,
        }
        for kind, directory in others.items():
            kinds[kind] = await asyncio.to_thread(_measure_now, directory)
        return DiskUsage(
            free_bytes=max(store.free_mib(), 0) * MIB,
            budget_bytes=self._budget_bytes,
            cached_bytes=eviction.cached_bytes(found.entries),
            kinds=kinds,
        )

    async def _evict(self, budget_bytes: int, short_bytes: int) -> int:
        removed_bytes = 0
        # What a call pins stays pinned until the end, since the call may leave a machine or an entry that
        # needs it, and that the scan did not see.
        with pins.watching() as pinned:
            found = await self._scan()
            pinned |= found.pinned
            entries = found.entries
            self._pinned_at = {path: at for path, at in self._pinned_at.items() if path in entries}
            self._pinned_at |= dict.fromkeys(pinned & entries.keys(), time.time())
            excess_bytes = max(eviction.cached_bytes(entries) - budget_bytes, short_bytes)
            dependents = Counter(needed for entry in entries.values() for needed in entry.needs)
            for path in eviction.order(entries, pinned) if excess_bytes > 0 else ():
                if not dependents[path] and await self._remove(path, found.caches[path], pinned):
                    dependents.subtract(entries[path].needs)
                    removed_bytes += entries[path].size_bytes
                    if removed_bytes >= excess_bytes:
                        break
        if removed_bytes:
            logger.info("removed %d MiB from the disk cache", removed_bytes // MIB)
        return removed_bytes

    async def _remove(self, path: Path, cache: Cache, pinned: set[Path]) -> bool:
        trash = cache.trash or self._store.scratch_dir / secrets.token_hex(8)
        try:
            if path in pinned or not await cache.confirm(path):
                return False
            # Nothing is awaited between this check and the entry's end.
            if path in pinned or not cache.detach(path, trash):
                return False
            await asyncio.to_thread(files.remove, trash)
        except FileNotFoundError:  # Its template has just been deleted.
            pass
        except (OSError, SpaceError) as error:
            logger.warning("cannot remove %s: %s", path, error)
            return False
        return True

    async def _scan(self) -> _Inventory:
        specs = self._specs_in_use()
        async with self._scanning:
            return await asyncio.to_thread(self._list, specs)

    def _list(self, specs: set[MachineSpec]) -> _Inventory:
        found = _Inventory()
        for cache in self._caches:
            for path in cache.paths():
                with suppress(FileNotFoundError):
                    found.entries[path] = Entry(
                        size_bytes=self._sizes.get(path) or max(cache.measure(path), 1),
                        used_at=max(cache.used_at(path), self._pinned_at.get(path, 0)),
                        needs=frozenset(cache.needs(path)),
                        is_only_copy=cache.is_only_copy(path),
                    )
                    found.caches[path] = cache
                    if cache.is_in_use(path):
                        found.pinned.add(path)
            for spec in specs:
                found.pinned.update(cache.used_by(spec))
        if (sizes := {path: entry.size_bytes for path, entry in found.entries.items()}) != self._sizes:
            self._sizes = sizes
            with suppress(OSError):  # A full disk must not stop the collection.
                files.write_record(self._store.sizes_file, _Sizes(1, sizes), durable=False)
        return found


def disk_bytes(*paths: Path) -> int:
    """Returns the blocks of these files and trees. A file with several links counts once."""
    blocks, unseen = {}, list(map(str, paths))
    while unseen:
        with suppress(OSError):  # It has gone, or its path is too long.
            status = os.lstat(path := unseen.pop())
            blocks[status.st_ino] = status.st_blocks
            if stat.S_ISDIR(status.st_mode):
                unseen += (entry.path for entry in os.scandir(path))
    return sum(blocks.values()) * 512


def _measure_now(directory: Path) -> KindUsage:
    """For what changes, and is not the collector's to remove."""
    paths = list(directory.glob("[!.]*"))
    return KindUsage(len(paths), disk_bytes(*paths), 0)
