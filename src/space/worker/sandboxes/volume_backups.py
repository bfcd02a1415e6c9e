"""Saves the volumes of a sandbox that keeps running, from a clone of its disk, so each save is consistent."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from space.installation import is_rootless
from space.linux import files
from space.model.errors import ServiceUnavailable, SpaceError
from space.rpc.agent.files import FilesClient
from space.rpc.worker import calls
from space.rpc.worker.messages import MachineSpec, SavedVolume, SnapshotRef, VolumeAttachment
from space.worker.machines.machine import Machine
from space.worker.sandboxes.disk_boot import DiskBoot, reader_limit
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.sandboxes.sandbox_machine import SandboxMachine
from space.worker.sandboxes.volumes import pack, with_deadline
from space.worker.storage import object_keys, snapshots
from space.worker.storage.disk_buffer import DiskBuffer
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.snapshot_cache import SnapshotCache

_NO_DISK = SavedVolume(None, "its files are in its memory; suspend it, and start it from its disk")
_CHANGING = SavedVolume(None, "its files changed as they were read, and a server without root has no clones")


@dataclass
class VolumeBackups:
    _sandboxes: SandboxRegistry
    _disks: DiskBoot
    _cache: SnapshotCache
    _storage: ObjectStorage
    _buffer: DiskBuffer

    def __post_init__(self) -> None:
        self._busy: set[str] = set()
        self._readers = reader_limit()

    async def back_up(self, call: calls.BackUpVolumes) -> dict[str, SavedVolume]:
        sandbox_id, mounts = call.sandbox_id, call.mounts
        if sandbox_id in self._busy:
            return {}
        self._busy.add(sandbox_id)
        # Saves rank by their start, so a delete's or the next writer's wins even if this one ends later.
        started_ns = time.time_ns()
        try:
            with object_keys.using(call.keys):
                if call.snapshot:
                    return await self._back_up_snapshot(call.snapshot, mounts, started_ns)
                sandbox = self._sandboxes.find(sandbox_id)
                return await self._back_up_machine(sandbox, mounts, started_ns) if sandbox else {}
        finally:
            self._busy.remove(sandbox_id)

    async def _back_up_snapshot(
        self, saved: SnapshotRef, mounts: list[VolumeAttachment], started_ns: int
    ) -> dict[str, SavedVolume]:
        marks = {mount.volume_id: saved.id for mount in mounts}
        await self._storage.fetch_dependencies(saved.spec)
        async with self._cache.use(saved) as snapshot:
            if is_rootless():
                async with self._disks.restored(saved.spec, snapshot) as machine:
                    return _with_marks(await self._save_from(machine, mounts, started_ns), marks)
            if not (disk := snapshots.disk_of(snapshot)):
                return _with_marks(dict.fromkeys(marks, _NO_DISK), marks)
            return _with_marks(await self._save(saved.spec, disk, mounts, started_ns), marks)

    async def _back_up_machine(
        self, sandbox: SandboxMachine, mounts: list[VolumeAttachment], started_ns: int
    ) -> dict[str, SavedVolume]:
        """A mark is the disk's last write time, which spares an idle guest any call, and then a digest."""
        if is_rootless():
            return await self._back_up_guest(sandbox, mounts, started_ns)
        if not (disk := sandbox.machine.disk):
            return {mount.volume_id: _NO_DISK for mount in mounts}
        written = str(disk.stat().st_mtime_ns)
        marks, changed = {}, []
        for mount in mounts:
            last_written, _, last_digest = mount.mark.partition(" ")
            if written != last_written:
                digest = await _digest(sandbox, mount)
                marks[mount.volume_id] = f"{written} {digest}"
                changed += [] if digest and digest == last_digest else [mount]
        if not changed:
            return _with_marks({}, marks)
        await sandbox.sync_disk()
        return _with_marks(await self._save(sandbox.record.spec, disk, changed, started_ns), marks)

    async def _back_up_guest(
        self, sandbox: SandboxMachine, mounts: list[VolumeAttachment], started_ns: int
    ) -> dict[str, SavedVolume]:
        """Reads from the running guest. A copy is of one moment only if the digest is the same after it."""
        saved = {}
        for mount in mounts:
            if (digest := await _digest(sandbox, mount)) in ("", mount.mark):
                continue
            async with self._buffer.store.scratch() as scratch:
                tar, started_s = scratch / mount.volume_id, time.monotonic()
                packing = pack(sandbox.machine, mount, self._buffer, tar, sandbox.agent)
                size = await with_deadline(sandbox.machine, mount, packing)
                if await _digest(sandbox, mount) != digest:
                    saved[mount.volume_id] = _CHANGING
                elif size:
                    stored = await self._store(mount, tar, size, started_s, started_ns)
                    saved[mount.volume_id] = replace(stored, mark=digest)
        return saved

    async def _save(
        self, spec: MachineSpec, disk: Path, mounts: list[VolumeAttachment], started_ns: int
    ) -> dict[str, SavedVolume]:
        async with (
            self._cloned(disk) as clone,
            self._readers.hold(object_keys.required().owner),
            self._disks.reader(spec, clone) as machine,
        ):
            return await self._save_from(machine, mounts, started_ns)

    async def _save_from(
        self, machine: Machine, mounts: list[VolumeAttachment], started_ns: int
    ) -> dict[str, SavedVolume]:
        saved = {}
        async with self._buffer.store.scratch() as scratch:
            for mount in mounts:
                tar, started_s = scratch / mount.volume_id, time.monotonic()
                if size := await with_deadline(machine, mount, pack(machine, mount, self._buffer, tar)):
                    saved[mount.volume_id] = await self._store(mount, tar, size, started_s, started_ns)
        return saved

    async def _store(
        self, mount: VolumeAttachment, tar: Path, size: int, started_s: float, started_ns: int
    ) -> SavedVolume:
        number = await self._storage.store_volume(mount.volume_id, tar, started_ns)
        await asyncio.to_thread(tar.unlink)
        return SavedVolume(size, took_s=time.monotonic() - started_s, number=number)

    @asynccontextmanager
    async def _cloned(self, disk: Path) -> AsyncIterator[Path]:
        async with self._buffer.store.scratch() as scratch:
            try:
                await asyncio.to_thread(files.clone, disk, scratch / disk.name)
            except FileNotFoundError:
                raise ServiceUnavailable("the sandbox has left this machine") from None
            yield scratch / disk.name


async def _digest(sandbox: SandboxMachine, mount: VolumeAttachment) -> str:
    """Returns the agent's digest of the volume, or an empty string if the agent gives none."""
    if not sandbox.record.ended and not sandbox.status.is_paused:
        with suppress(SpaceError):
            digesting = FilesClient(sandbox.agent).digest_volume(mount.index)
            return await with_deadline(sandbox.machine, mount, digesting)
    return ""


def _with_marks(saved: dict[str, SavedVolume], marks: dict[str, str]) -> dict[str, SavedVolume]:
    return {each: replace(saved.get(each, SavedVolume(None)), mark=mark) for each, mark in marks.items()}
