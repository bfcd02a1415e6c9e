"""The steps from which the control plane makes a sandbox's operations. Every one is safe to repeat."""

import asyncio
import logging
from functools import partial

from space.installation import Installation
from space.linux import files, hardware
from space.model.errors import CapacityUnavailable, GuestError, HostError
from space.model.ids import hostname_of
from space.rpc.worker.messages import (
    DiskSource,
    FencingToken,
    MachineSpec,
    SnapshotId,
    SnapshotRef,
    StartPath,
    StoredSnapshot,
)
from space.worker.machines.launcher import Launcher
from space.worker.machines.machine import Machine
from space.worker.pool.warm_pools import WarmPools
from space.worker.sandboxes.disk_boot import DiskBoot
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.sandboxes.sandbox_machine import SandboxMachine
from space.worker.storage import snapshots
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.snapshot_cache import SnapshotCache

logger = logging.getLogger(__name__)


class LifecycleSteps:
    """`space.rpc.worker.client` says what each does."""

    def __init__(
        self,
        sandboxes: SandboxRegistry,
        pools: WarmPools,
        launcher: Launcher,
        cache: SnapshotCache,
        archive: ObjectStorage,
        disks: DiskBoot,
        installation: Installation,
    ) -> None:
        self._sandboxes = sandboxes
        self._pools = pools
        self._launcher = launcher
        self._cache = cache
        self._archive = archive
        self._disks = disks
        self._captures = asyncio.Semaphore(hardware.cores())
        self._installation = installation

    async def start(self, turn: FencingToken, spec: MachineSpec) -> StartPath:
        async with self._sandboxes.in_turn(turn) as resident:
            if resident:
                return resident.record.start_path
            self._require_open()
            await self._archive.fetch_template(spec.template)
            machine = await self._pools.obtain(spec, hostname_of(turn.sandbox_id))
            if not machine.record.has_identity:
                machine.record.start_path = StartPath.POOL
            await self._sandboxes.install(turn, machine)
            return machine.record.start_path

    async def pause(self, turn: FencingToken) -> None:
        async with self._sandboxes.in_turn(turn):
            await self._sandboxes.get(turn.sandbox_id).pause()

    async def resume(self, turn: FencingToken) -> None:
        async with self._sandboxes.in_turn(turn):
            await self._sandboxes.get(turn.sandbox_id).resume()

    async def capture(
        self, turn: FencingToken, snapshot_id: SnapshotId, source: SnapshotRef | None
    ) -> str | None:
        async with self._sandboxes.in_turn(turn):
            if source:
                async with (
                    self._cache.holding(source) as original,
                    self._cache.adding(snapshot_id, 0) as copy,
                ):
                    snapshots.link(original, copy)
                    return "they were lost when it was suspended" if snapshots.has_only_files(copy) else None
            resident = self._sandboxes.get(turn.sandbox_id)
            spec, machine = resident.record.spec, resident.machine
            # A disk image is cloned, which takes no room. Files that are kept otherwise are copied.
            needs_mib = spec.shape.memory_mib + (0 if machine.disk else machine.size_mib())
            async with self._captures, self._cache.adding(snapshot_id, needs_mib) as target:
                why_only_files = await resident.capture(target)
                snapshots.seal(target, spec)
            self._note_for_shutdown(turn.sandbox_id, why_only_files)
            return why_only_files

    async def store(self, turn: FencingToken, snapshot_id: SnapshotId) -> StoredSnapshot:
        async with self._sandboxes.in_turn(turn):
            return await self._cache.store(snapshot_id)

    async def restore(self, turn: FencingToken, saved: SnapshotRef, is_new: bool) -> bool:
        async with self._sandboxes.in_turn(turn) as resident:
            if resident and _has_made(turn, resident):
                return not resident.record.disk_source
            self._require_open()
            await self._archive.fetch_needs(saved.spec)
            try:
                machine = await self._restore(turn, resident, saved, is_new)
            except (GuestError, HostError, FileNotFoundError) as error:
                if not saved.digest:
                    raise
                # Only the object store's copy is checked.
                logger.warning("cannot restore %s, so it is fetched anew: %s", saved.id, error)
                machine = await self._restore(turn, resident, saved, is_new, anew=True)
            machine.record.has_identity = True
            await self._sandboxes.install(turn, machine)
            return not machine.record.disk_source

    async def start_from_disk(
        self, turn: FencingToken, spec: MachineSpec, fallback: SnapshotRef | None, has_own: bool
    ) -> DiskSource:
        async with self._sandboxes.in_turn(turn) as resident:
            if resident and _has_made(turn, resident) and resident.record.disk_source:
                return resident.record.disk_source
            self._require_open()
            if resident:
                await self._sandboxes.stop(resident, "it was to be started anew")
            await self._archive.fetch_template(spec.template)
            hostname = hostname_of(turn.sandbox_id)
            if has_own and resident and (disk := resident.machine.disk):
                machine, source = await self._disks.boot(spec, disk, hostname), DiskSource.OWN
            elif fallback:
                async with self._cache.holding(fallback) as snapshot:
                    machine = await self._disks.take_over(spec, snapshot, hostname)
                source = DiskSource.SNAPSHOT
            else:
                machine, source = await self._pools.obtain(spec, hostname), DiskSource.TEMPLATE
            machine.record.disk_source = source
            await self._sandboxes.install(turn, machine)
            return source

    async def forget(self, snapshot_id: SnapshotId, may_be_stored: bool) -> None:
        await self._cache.remove(snapshot_id)
        if may_be_stored:
            await self._archive.delete_snapshot(snapshot_id)

    def _note_for_shutdown(self, sandbox_id: str, why_only_files: str | None) -> None:
        """A joined host has no database in which `space down` could read the operation's warning."""
        if self._installation.is_joined and self._installation.is_stopping():
            (note := self._installation.files_only_dir / sandbox_id).unlink(missing_ok=True)
            if why_only_files:
                note.parent.mkdir(exist_ok=True)
                files.write_atomically(note, why_only_files.encode(errors="replace"), durable=False)

    def _require_open(self) -> None:
        if self._installation.is_stopping():
            raise CapacityUnavailable("the server is being stopped")

    async def _restore(
        self,
        turn: FencingToken,
        resident: SandboxMachine | None,
        saved: SnapshotRef,
        is_new: bool,
        *,
        anew: bool = False,
    ) -> Machine:
        # The snapshot is at hand before the machine that it replaces is touched.
        async with self._cache.holding(saved, anew=anew) as snapshot:
            if resident:
                await self._sandboxes.stop(resident, "it was being rolled back, which failed")
            has_only_files = snapshots.has_only_files(snapshot)
            hostname = hostname_of(turn.sandbox_id) if is_new or has_only_files else None
            restore = partial(
                self._launcher.restore,
                saved.spec,
                snapshot,
                hostname,
                turn.generation,
                expecting_gateway=True,
            )
            machine = await self._pools.making_room(restore)
            machine.record.disk_source = DiskSource.SNAPSHOT if has_only_files else None
            return machine


def _has_made(turn: FencingToken, resident: SandboxMachine | None) -> bool:
    return bool(resident and resident.record.made_by == turn.operation_id and not resident.record.ended)
