"""Fills a sandbox's working copies of volumes, and saves them. A volume's stored form is a tar."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from space.guest.protocol import volume_directory
from space.model.errors import (
    CapacityUnavailable,
    Conflict,
    FailedPrecondition,
    Forbidden,
    GuestError,
    SpaceError,
)
from space.model.limits import MIB
from space.model.text import printable
from space.model.volumes import copy_timeout_s
from space.rpc.agent.calls import REPLY_ERRORS
from space.rpc.agent.client import AgentClient
from space.rpc.agent.files import FilesClient
from space.rpc.worker import calls
from space.rpc.worker.messages import SavedVolume, SnapshotRef, VolumeAttachment
from space.worker.machines.machine import Machine
from space.worker.node.launcher import Launcher
from space.worker.node.machine_manager import MachineManager
from space.worker.pool.warm_pools import WarmPools
from space.worker.sandboxes.disk_boot import DiskBoot, reader_limit
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.sandboxes.sandbox_machine import SandboxMachine
from space.worker.storage import object_keys, snapshots
from space.worker.storage.disk_buffer import DiskBuffer, read_parts
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.snapshot_cache import SnapshotCache

T = TypeVar("T")

# Headers take room in the archive that they do not on the disk.
_ARCHIVE_HEADROOM_MIB = 1024

# Every error that a guest can cause. Any other is the host's, and loses no data.
_GUEST_ERRORS = (GuestError, *REPLY_ERRORS)
_GONE = SavedVolume(None, "its working copy was gone")


@dataclass
class VolumeManager:
    _sandboxes: SandboxRegistry
    _machines: MachineManager
    _launcher: Launcher
    _pools: WarmPools
    _disks: DiskBoot
    _cache: SnapshotCache
    _storage: ObjectStorage
    _buffer: DiskBuffer

    def __post_init__(self) -> None:
        self._readers = reader_limit()

    async def mount(self, call: calls.MountVolumes) -> str | None:
        token, mounts = call.token, call.mounts
        async with self._sandboxes.locked(token):
            machine = self._sandboxes.get(token.sandbox_id).machine
            # Empty them all first: a fetch may fail, and must leave no old copy that looks current.
            for mount in (each for each in mounts if each.is_outdated):
                emptying = FilesClient(machine.agent).prepare_volume(
                    machine.record.spec.shape, mount.index, empties=True
                )
                await with_deadline(machine, mount, emptying)
            warnings = [
                await with_deadline(machine, mount, self._mount(machine, mount, call.owner))
                for mount in mounts
            ]
            return "; ".join(filter(None, warnings)) or None

    async def save(self, call: calls.SaveVolumes) -> list[SavedVolume]:
        mounts, cause = call.mounts, call.cause
        async with self._sandboxes.locked(call.token) as sandbox, self._buffer.store.scratch() as scratch:
            if sandbox and sandbox.record.ended and not sandbox.machine.disk:
                sandbox = None  # Its files are gone.
            try:
                found = await self._read_all(sandbox, None if sandbox else call.fallback, mounts, scratch)
                # None is stored until all have been read, so that a refusal leaves every one as it was.
                for mount, outcome in found.items():
                    if outcome.failure and outcome is not _GONE and not cause:
                        raise GuestError(f"{mount.name}: {outcome.failure}")
                return [await self._store(mount, found[mount], scratch) for mount in mounts]
            except Exception:
                # A sandbox past its lifetime waits, stopped, for the next attempt.
                if sandbox and not sandbox.record.ended and cause != "max_lifetime":
                    with suppress(SpaceError):
                        await sandbox.resume()
                        await sandbox.machine.agent.set_commands_paused(False)
                raise

    async def _mount(self, machine: Machine, mount: VolumeAttachment, owner: str) -> str | None:
        files = FilesClient(machine.agent)
        is_filled = await files.prepare_volume(machine.record.spec.shape, mount.index)
        if mount.is_saved and not is_filled:
            async with self._buffer.store.scratch() as scratch:
                saved = await self._storage.fetch_volume(mount.volume_id, mount.last_save, scratch)
                try:
                    await files.unpack(
                        volume_directory(mount.index),
                        read_parts(saved),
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
        if (process := await files.mount(mount.index, mount.path, mount.is_read_only, owner)) is None:
            return None
        return (
            f"process {printable(process)} was using {mount.path} before volume {mount.name} was mounted "
            "there, so what it writes may go to the sandbox's own disk and be lost with it. "
            "Restart that process, or mount the volume elsewhere"
        )

    async def _read_all(
        self,
        sandbox: SandboxMachine | None,
        fallback: SnapshotRef | None,
        mounts: list[VolumeAttachment],
        scratch: Path,
    ) -> dict[VolumeAttachment, SavedVolume]:
        """The guest is asked first, which is faster. What it does not give is read from its disk."""
        found, no_room = dict.fromkeys(mounts, _GONE), None
        for source in (self._from_guest, self._from_disk):
            if not (unread := [mount for mount in mounts if found[mount].failure]):
                break
            try:
                async with source(sandbox, fallback) as machine:
                    for mount in unread:
                        if machine and (outcome := await self._read(machine, mount, scratch)):
                            found[mount] = outcome
            except GuestError as error:
                found |= dict.fromkeys(unread, SavedVolume(None, error.message))
            except CapacityUnavailable as error:
                if not fallback:
                    raise
                no_room = error  # The snapshot cannot be restored now, but a reader needs no admission.
        if no_room and any(outcome.failure for outcome in found.values()):
            raise no_room  # The guest may yet give what the disk did not.
        return found

    async def _read(self, machine: Machine, mount: VolumeAttachment, scratch: Path) -> SavedVolume | None:
        try:
            size = await with_deadline(
                machine, mount, pack(machine, mount, self._buffer, scratch / mount.volume_id)
            )
            return SavedVolume(size) if size else None
        except _GUEST_ERRORS as error:
            return SavedVolume(None, error.message)

    async def _store(self, mount: VolumeAttachment, read: SavedVolume, scratch: Path) -> SavedVolume:
        if read.failure:
            return read
        number = await self._storage.store_volume(mount.volume_id, scratch / mount.volume_id)
        return replace(read, number=number)

    @asynccontextmanager
    async def _from_guest(
        self, sandbox: SandboxMachine | None, fallback: SnapshotRef | None
    ) -> AsyncIterator[Machine | None]:
        """Yields the guest with its commands stopped. One that is restored only for this has no network."""
        if sandbox and not sandbox.record.ended:
            await sandbox.resume()
            yield await _stop_commands(sandbox.machine)
        elif fallback:
            await self._storage.fetch_dependencies(fallback.spec)
            async with self._cache.use(fallback) as snapshot:
                if snapshots.has_only_files(snapshot):
                    yield None
                    return
                machine = await self._pools.with_eviction(
                    partial(self._launcher.restore, fallback.spec, snapshot, None)
                )
            try:
                yield await _stop_commands(machine)
            finally:
                await self._machines.destroy(machine)
        else:
            yield None

    @asynccontextmanager
    async def _from_disk(
        self, sandbox: SandboxMachine | None, fallback: SnapshotRef | None
    ) -> AsyncIterator[Machine | None]:
        """Yields a small machine with a copy of the sandbox's disk, and a kernel and an agent of its own."""
        async with AsyncExitStack() as stack:
            if sandbox and (disk := sandbox.machine.disk):
                await stack.enter_async_context(self._readers.hold(object_keys.required().owner))
                with suppress(Conflict, GuestError):  # It has ended, and writes no more.
                    await sandbox.pause()  # It syncs first, if its agent still can.
                    await sandbox.sync_disk()
                yield await stack.enter_async_context(self._disks.reader(sandbox.record.spec, disk))
            elif fallback and (
                disk := snapshots.disk_of(await stack.enter_async_context(self._cache.use(fallback)))
            ):
                await stack.enter_async_context(self._readers.hold(object_keys.required().owner))
                yield await stack.enter_async_context(self._disks.reader(fallback.spec, disk))
            else:
                yield None


async def _stop_commands(machine: Machine) -> Machine:
    try:
        await machine.agent.set_commands_paused(True)
    except _GUEST_ERRORS as error:
        raise GuestError(error.message) from None
    return machine


async def pack(
    machine: Machine, mount: VolumeAttachment, buffer: DiskBuffer, tar: Path, agent: AgentClient | None = None
) -> int | None:
    """Writes the volume to `tar`. Returns its size, or None if the machine has no working copy."""
    files, shape = FilesClient(agent or machine.agent), machine.record.spec.shape
    if not await files.prepare_volume(shape, mount.index):
        return None
    max_bytes = (2 * shape.volumes_mib[mount.index] + _ARCHIVE_HEADROOM_MIB) * MIB
    async with files.pack(volume_directory(mount.index), is_exact=True) as parts:
        return await buffer.write(parts, tar, max_bytes, "its files")


async def with_deadline(machine: Machine, mount: VolumeAttachment, work: Coroutine[Any, Any, T]) -> T:
    timeout_s = copy_timeout_s(machine.record.spec.shape.volumes_mib[mount.index])
    try:
        async with asyncio.timeout(timeout_s):
            return await machine.unless_ended(work)
    except TimeoutError:
        raise GuestError(f"the sandbox took more than {timeout_s} s over volume {mount.name}") from None
