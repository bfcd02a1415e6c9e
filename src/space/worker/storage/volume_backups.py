"""Saves the volumes of a sandbox that goes on, from a clone of its disk. So each save is of one moment."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from uuid import UUID
from weakref import WeakValueDictionary

from space.linux import files, hardware
from space.model.errors import ServiceUnavailable, SpaceError
from space.model.object_keys import ObjectKeys
from space.rpc.agent.files import FilesClient
from space.rpc.worker.messages import MachineSpec, SandboxId, SavedVolume, SnapshotRef, VolumeAttachment
from space.worker.sandboxes.disk_boot import DiskBoot
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.sandboxes.sandbox_machine import SandboxMachine
from space.worker.storage import object_keys, snapshots
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.snapshot_cache import SnapshotCache
from space.worker.storage.spool import DiskBuffer
from space.worker.storage.volumes import in_time, pack

_NO_DISK = SavedVolume(None, "its files are in its memory; suspend it, and start it from its disk")


class VolumeBackups:
    def __init__(
        self,
        sandboxes: SandboxRegistry,
        disks: DiskBoot,
        cache: SnapshotCache,
        archive: ObjectStorage,
        spool: DiskBuffer,
    ) -> None:
        self._sandboxes = sandboxes
        self._disks = disks
        self._cache = cache
        self._archive = archive
        self._spool = spool
        self._busy: set[str] = set()
        self._readers = asyncio.Semaphore(2 + hardware.cores() // 4)
        # One at a time for each organization, so that none can take them all.
        self._turns: WeakValueDictionary[UUID, asyncio.Lock] = WeakValueDictionary()

    async def back_up_volumes(
        self,
        sandbox_id: SandboxId,
        mounts: list[VolumeAttachment],
        snapshot: SnapshotRef | None,
        keys: ObjectKeys,
    ) -> dict[str, SavedVolume]:
        """`space.rpc.worker.client` says what it does."""
        if sandbox_id in self._busy:
            return {}
        self._busy.add(sandbox_id)
        began_ns = (
            time.time_ns()
        )  # A delete's save, or the next writer's, outranks this even if it ends first.
        try:
            with object_keys.using(keys):
                if snapshot:
                    return await self._of_snapshot(snapshot, mounts, began_ns)
                resident = self._sandboxes.find(sandbox_id)
                return await self._of_machine(resident, mounts, began_ns) if resident else {}
        finally:
            self._busy.remove(sandbox_id)

    async def _of_snapshot(
        self, saved: SnapshotRef, mounts: list[VolumeAttachment], began_ns: int
    ) -> dict[str, SavedVolume]:
        marks = {mount.volume_id: saved.id for mount in mounts}
        await self._archive.fetch_needs(saved.spec)
        async with self._cache.holding(saved) as snapshot:
            if not (disk := snapshots.disk_of(snapshot)):
                return _marked(dict.fromkeys(marks, _NO_DISK), marks)
            return _marked(await self._save(saved.spec, disk, mounts, began_ns), marks)

    async def _of_machine(
        self, resident: SandboxMachine, mounts: list[VolumeAttachment], began_ns: int
    ) -> dict[str, SavedVolume]:
        """A mark is the time of the disk's last write, which spares an idle guest, and then a digest."""
        if not (disk := resident.machine.disk):
            return {mount.volume_id: _NO_DISK for mount in mounts}
        written = str(disk.stat().st_mtime_ns)
        marks, changed = {}, []
        for mount in mounts:
            last_written, _, last_digest = mount.mark.partition(" ")
            if written != last_written:
                digest = await _digest(resident, mount)
                marks[mount.volume_id] = f"{written} {digest}"
                changed += [] if digest and digest == last_digest else [mount]
        if not changed:
            return _marked({}, marks)
        await resident.sync_disk()
        return _marked(await self._save(resident.record.spec, disk, changed, began_ns), marks)

    async def _save(
        self, spec: MachineSpec, disk: Path, mounts: list[VolumeAttachment], began_ns: int
    ) -> dict[str, SavedVolume]:
        saved, turn = {}, self._turns.setdefault(object_keys.required().owner, asyncio.Lock())
        async with (
            self._cloned(disk) as clone,
            turn,
            self._readers,
            self._disks.reading(spec, clone) as machine,
        ):
            for mount in mounts:
                tar, began_s = clone.with_name(mount.volume_id), time.monotonic()
                if size := await in_time(machine, mount, pack(machine, mount, self._spool, tar)):
                    number = await self._archive.store_volume(mount.volume_id, tar, began_ns)
                    saved[mount.volume_id] = SavedVolume(
                        size, took_s=time.monotonic() - began_s, number=number
                    )
                    await asyncio.to_thread(tar.unlink)
        return saved

    @asynccontextmanager
    async def _cloned(self, disk: Path) -> AsyncIterator[Path]:
        async with self._spool.store.scratch() as scratch:
            try:
                await asyncio.to_thread(files.clone, disk, scratch / disk.name)
            except FileNotFoundError:
                raise ServiceUnavailable("the sandbox has left this machine") from None
            yield scratch / disk.name


async def _digest(resident: SandboxMachine, mount: VolumeAttachment) -> str:
    """Empty if its agent cannot say."""
    if not resident.record.ended and not resident.status.is_paused:
        with suppress(SpaceError):
            digesting = FilesClient(resident.agent).digest_volume(mount.index)
            return await in_time(resident.machine, mount, digesting)
    return ""


def _marked(saved: dict[str, SavedVolume], marks: dict[str, str]) -> dict[str, SavedVolume]:
    return {each: replace(saved.get(each, SavedVolume(None)), mark=mark) for each, mark in marks.items()}
