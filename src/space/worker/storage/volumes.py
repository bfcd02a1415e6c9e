"""Fills a sandbox's working copies of volumes, and saves them. A volume's stored form is a tar."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from space.guest.protocol import volume_directory
from space.model.errors import (
    Conflict,
    FailedPrecondition,
    Forbidden,
    GuestError,
    InvalidRequest,
    NotFound,
    RateLimited,
    SpaceError,
)
from space.model.limits import MIB
from space.rpc.agent.files import FilesClient
from space.rpc.worker.messages import (
    Cause,
    FencingToken,
    SavedVolume,
    SnapshotRef,
    VolumeAttachment,
    VolumeId,
)
from space.worker.machines.launcher import Launcher
from space.worker.machines.machine import Machine
from space.worker.machines.manager import MachineManager
from space.worker.pool.warm_pools import WarmPools
from space.worker.sandboxes.disk_boot import DiskBoot
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.sandboxes.sandbox_machine import SandboxMachine
from space.worker.storage import snapshots
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.snapshot_cache import SnapshotCache
from space.worker.storage.spool import DiskBuffer, parts_of

T = TypeVar("T")

# Headers take room in the archive that they do not on the disk.
_ARCHIVE_ROOM_MIB = 1024
# So that a guest cannot put its own deletion off by trickling.
_SLOWEST_MIB_PER_S = 2
_LEAST_S = 600

# All that a guest can bring about. Anything else is the host's, and costs no data.
_GUESTS_FAULTS = (GuestError, InvalidRequest, NotFound, Conflict, Forbidden, RateLimited, FailedPrecondition)
_GONE = SavedVolume(None, "its working copy was gone")


class VolumeManager:
    """`space.rpc.worker.client` says what each call does."""

    def __init__(
        self,
        sandboxes: SandboxRegistry,
        machines: MachineManager,
        launcher: Launcher,
        pools: WarmPools,
        disks: DiskBoot,
        cache: SnapshotCache,
        archive: ObjectStorage,
        spool: DiskBuffer,
    ) -> None:
        self._sandboxes = sandboxes
        self._machines = machines
        self._launcher = launcher
        self._pools = pools
        self._disks = disks
        self._cache = cache
        self._archive = archive
        self._spool = spool

    async def mount_volumes(self, turn: FencingToken, mounts: list[VolumeAttachment], owner: str) -> None:
        async with self._sandboxes.in_turn(turn):
            machine = self._sandboxes.get(turn.sandbox_id).machine
            # All before any is fetched, which may fail, and must leave no old copy that looks current.
            for mount in (each for each in mounts if each.is_outdated):
                emptying = FilesClient(machine.agent).prepare_volume(
                    machine.record.spec.shape, mount.index, empties=True
                )
                await in_time(machine, mount, emptying)
            for mount in mounts:
                await in_time(machine, mount, self._mount(machine, mount, owner))

    async def save_volumes(
        self, turn: FencingToken, mounts: list[VolumeAttachment], fallback: SnapshotRef | None, cause: Cause
    ) -> list[SavedVolume]:
        async with self._sandboxes.in_turn(turn) as resident, self._spool.store.scratch() as scratch:
            # A machine that has left no disk has no files.
            own = resident if resident and (not resident.record.ended or resident.machine.disk) else None
            try:
                found = await self._read_all(own, None if own else fallback, mounts, scratch)
                # None is stored until all have been read, so that a refusal leaves every one as it was.
                for mount, outcome in found.items():
                    if outcome.failure and outcome is not _GONE and not cause:
                        raise GuestError(f"{mount.name}: {outcome.failure}")
                return [await self._store(mount, found[mount], scratch) for mount in mounts]
            except Exception:
                # One whose time is up waits, stopped, for the next attempt.
                if own and not own.record.ended and cause != "max_lifetime":
                    with suppress(SpaceError):
                        await own.resume()
                        await own.machine.agent.set_commands_paused(False)
                raise

    async def forget_volume(self, volume_id: VolumeId) -> None:
        await self._archive.delete_volume(volume_id)

    async def _mount(self, machine: Machine, mount: VolumeAttachment, owner: str) -> None:
        files = FilesClient(machine.agent)
        is_filled = await files.prepare_volume(machine.record.spec.shape, mount.index)
        if mount.is_saved and not is_filled:
            async with self._spool.store.scratch() as scratch:
                saved = await self._archive.fetch_volume(mount.volume_id, mount.last_save, scratch)
                try:
                    await files.unpack(
                        volume_directory(mount.index),
                        parts_of(saved),
                        keeps_owners=True,
                        restamps=True,
                        is_exact=True,
                    )
                except FailedPrecondition:
                    raise FailedPrecondition(
                        f"on this runtime the files of volume {mount.name} do not fit; make it larger"
                    ) from None
                except Forbidden as error:  # gVisor makes no devices.
                    raise FailedPrecondition(
                        f"this runtime cannot hold volume {mount.name}: {error.message}"
                    ) from None
        await files.mount(mount.index, mount.path, mount.is_read_only, owner)

    async def _read_all(
        self,
        own: SandboxMachine | None,
        fallback: SnapshotRef | None,
        mounts: list[VolumeAttachment],
        scratch: Path,
    ) -> dict[VolumeAttachment, SavedVolume]:
        """The guest is asked first, which is faster. What it does not give is read from its disk."""
        found = dict.fromkeys(mounts, _GONE)
        for source in (self._guest, self._reader):
            if not (unread := [mount for mount in mounts if found[mount].failure]):
                break
            try:
                async with source(own, fallback) as machine:
                    for mount in unread:
                        if machine and (outcome := await self._read(machine, mount, scratch)):
                            found[mount] = outcome
            except GuestError as error:
                found |= dict.fromkeys(unread, SavedVolume(None, error.message))
        return found

    async def _read(self, machine: Machine, mount: VolumeAttachment, scratch: Path) -> SavedVolume | None:
        try:
            size = await in_time(machine, mount, pack(machine, mount, self._spool, scratch / mount.volume_id))
            return SavedVolume(size) if size else None
        except _GUESTS_FAULTS as error:
            return SavedVolume(None, error.message)

    async def _store(self, mount: VolumeAttachment, read: SavedVolume, scratch: Path) -> SavedVolume:
        if read.failure:
            return read
        number = await self._archive.store_volume(mount.volume_id, scratch / mount.volume_id)
        return replace(read, number=number)

    @asynccontextmanager
    async def _guest(
        self, own: SandboxMachine | None, fallback: SnapshotRef | None
    ) -> AsyncIterator[Machine | None]:
        """With its commands stopped. One that is restored only for this has no network."""
        if own and not own.record.ended:
            await own.resume()
            yield await _held(own.machine)
        elif fallback:
            await self._archive.fetch_needs(fallback.spec)
            async with self._cache.holding(fallback) as snapshot:
                machine = await self._pools.making_room(
                    partial(self._launcher.restore, fallback.spec, snapshot, None)
                )
            try:
                yield await _held(machine)
            finally:
                await self._machines.destroy(machine)
        else:
            yield None

    @asynccontextmanager
    async def _reader(
        self, own: SandboxMachine | None, fallback: SnapshotRef | None
    ) -> AsyncIterator[Machine | None]:
        """A small machine with a copy of the sandbox's disk, and a kernel and an agent of its own."""
        async with AsyncExitStack() as stack:
            if own and (disk := own.machine.disk):
                with suppress(Conflict, GuestError):  # It has ended, and writes no more.
                    await own.pause()  # It syncs first, if its agent still can.
                    await own.sync_disk()
                yield await stack.enter_async_context(self._disks.reading(own.record.spec, disk))
            elif fallback and (
                disk := snapshots.disk_of(await stack.enter_async_context(self._cache.holding(fallback)))
            ):
                yield await stack.enter_async_context(self._disks.reading(fallback.spec, disk))
            else:
                yield None


async def _held(machine: Machine) -> Machine:
    try:
        await machine.agent.set_commands_paused(True)
    except _GUESTS_FAULTS as error:
        raise GuestError(error.message) from None
    return machine


async def pack(machine: Machine, mount: VolumeAttachment, spool: DiskBuffer, tar: Path) -> int | None:
    """The archive's size, or None if the machine has no working copy."""
    files, shape = FilesClient(machine.agent), machine.record.spec.shape
    if not await files.prepare_volume(shape, mount.index):
        return None
    most_bytes = (2 * shape.volumes_mib[mount.index] + _ARCHIVE_ROOM_MIB) * MIB
    async with files.pack(volume_directory(mount.index), is_exact=True) as parts:
        return await spool.keep(parts, tar, most_bytes, "its files")


async def in_time(machine: Machine, mount: VolumeAttachment, work: Coroutine[Any, Any, T]) -> T:
    within_s = _LEAST_S + machine.record.spec.shape.volumes_mib[mount.index] // _SLOWEST_MIB_PER_S
    try:
        async with asyncio.timeout(within_s):
            return await machine.unless_ended(work)
    except TimeoutError:
        raise GuestError(f"the sandbox took more than {within_s} s over volume {mount.name}") from None
