"""The steps from which the control plane makes a sandbox's operations. `space.rpc.worker.calls` has each."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from space.installation import Installation
from space.linux import files, hardware
from space.model.errors import STOPPING, CapacityUnavailable, GuestError, HostError, SpaceError
from space.model.ids import hostname_of
from space.rpc.worker import calls
from space.rpc.worker.messages import DiskSource, FencingToken, SnapshotRef, StartPath, StoredSnapshot
from space.worker.machines.machine import Machine
from space.worker.node import host_mounts
from space.worker.node.launcher import Launcher
from space.worker.pool.warm_pools import WarmPools
from space.worker.sandboxes.disk_boot import DiskBoot
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.sandboxes.sandbox_machine import SandboxMachine
from space.worker.sandboxes.shared_volumes import SharedVolumes
from space.worker.storage import snapshots
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.snapshot_cache import SnapshotCache

logger = logging.getLogger(__name__)


@dataclass
class LifecycleSteps:
    _sandboxes: SandboxRegistry
    _pools: WarmPools
    _launcher: Launcher
    _cache: SnapshotCache
    _storage: ObjectStorage
    _disks: DiskBoot
    _volumes: SharedVolumes
    _installation: Installation

    def __post_init__(self) -> None:
        self._captures = asyncio.Semaphore(hardware.cores())
        self._thawing = asyncio.Lock()

    async def start(self, call: calls.Start) -> StartPath:
        token = FencingToken(call.sandbox_id, call.generation, pod_ref=call.pod, keys=call.keys)
        spec = call.spec
        async with self._sandboxes.locked(token) as sandbox:
            if sandbox:
                return sandbox.record.start_path
            self._require_not_stopping()
            await self._launcher.require_host_mounts(spec)
            await self._storage.fetch_template(spec.template)
            machine = await self._start_from_template(call, hostname_of(token.sandbox_id))
            if not machine.record.has_identity:
                machine.record.start_path = StartPath.POOL
            await self._sandboxes.install(token, machine)
            return machine.record.start_path

    async def pause(self, call: calls.Pause) -> None:
        async with self._sandboxes.locked(call.token):
            await self._pause(self._sandboxes.get(call.token.sandbox_id))

    async def resume(self, call: calls.Resume) -> None:
        async with self._sandboxes.locked(call.token):
            await self._sandboxes.get(call.token.sandbox_id).resume()

    async def capture(self, call: calls.CaptureSnapshot) -> str | None:
        async with self._sandboxes.locked(call.token):
            if call.source:
                async with self._copying(call.source, call.snapshot_id) as copy:
                    return "they were lost when it was suspended" if snapshots.has_only_files(copy) else None
            return await self._capture(self._sandboxes.get(call.token.sandbox_id), call.snapshot_id)

    async def capture_disk(self, call: calls.CaptureDisk) -> str | None:
        async with self._sandboxes.locked(call.token):
            if call.source:
                async with self._copying(call.source, call.snapshot_id) as copy:
                    snapshots.drop_processes(copy)
                return None
            sandbox = self._sandboxes.get(call.token.sandbox_id)
            if not (disk := sandbox.machine.disk):  # Its files are in its memory.
                return await self._capture(sandbox, call.snapshot_id)
            async with self._cache.adding(call.snapshot_id, 0) as target:
                warning = await sandbox.capture_disk(disk, target)
                snapshots.seal(target, sandbox.record.spec)
            return warning

    async def resize(self, call: calls.Resize) -> str | None:
        async with self._sandboxes.locked(call.token):
            sandbox = self._sandboxes.get(call.token.sandbox_id)
            if not sandbox.can_resize(call.shape):
                return "its runtime cannot make this change to a running sandbox"
            if sandbox.record.spec.shape == call.shape:
                return None
            try:
                return await self._replace_with_resized(call, sandbox)
            except CapacityUnavailable as full:
                return f"there is no room for a second copy of the sandbox: {full.message}"
            finally:
                if self._sandboxes.find(sandbox.id) is sandbox:
                    with suppress(SpaceError):  # The observer tries again.
                        await sandbox.resume()

    async def store(self, call: calls.StoreSnapshot) -> StoredSnapshot:
        async with self._sandboxes.locked(call.token):
            return await self._cache.store(call.snapshot_id)

    async def restore(self, call: calls.RestoreSnapshot) -> bool:
        token, saved = call.token, call.snapshot
        async with self._sandboxes.locked(token) as sandbox:
            if sandbox and _was_started_by(token, sandbox):
                return not sandbox.record.disk_source
            self._require_not_stopping()
            await self._storage.fetch_dependencies(saved.spec)
            with host_mounts.explaining_restore(saved.spec):
                await self._launcher.require_host_mounts(saved.spec)
                try:
                    machine = await self._restore(call, sandbox)
                except (GuestError, HostError, FileNotFoundError) as error:
                    if not saved.digest:
                        raise
                    # Only the object store's copy is checked.
                    logger.warning("cannot restore %s, so it is fetched again: %s", saved.id, error)
                    machine = await self._restore(call, sandbox, force=True)
            machine.record.has_identity = True
            await self._sandboxes.install(token, machine)
            return not machine.record.disk_source

    async def start_from_disk(self, call: calls.StartFromDisk) -> DiskSource:
        token, spec = call.token, call.spec
        async with self._sandboxes.locked(token) as sandbox:
            if sandbox and _was_started_by(token, sandbox) and sandbox.record.disk_source:
                return sandbox.record.disk_source
            self._require_not_stopping()
            if sandbox:
                await self._sandboxes.stop(sandbox, "it was to be started anew")
            await self._storage.fetch_template(spec.template)
            hostname = hostname_of(token.sandbox_id)
            if call.has_own_disk and sandbox and (disk := sandbox.machine.disk):
                machine, source = await self._disks.boot(spec, disk, hostname), DiskSource.OWN
            elif call.fallback:
                async with self._cache.use(call.fallback) as snapshot:
                    machine = await self._disks.boot_from_snapshot(spec, snapshot, hostname)
                source = DiskSource.SNAPSHOT
            else:
                machine, source = await self._start_from_template(call, hostname), DiskSource.TEMPLATE
            machine.record.disk_source = source
            await self._sandboxes.install(token, machine)
            return source

    async def delete_snapshot(self, call: calls.DeleteSnapshot) -> None:
        await self._cache.remove(call.snapshot_id)
        if call.may_be_stored:
            await self._storage.delete_snapshot(call.snapshot_id)

    async def _start_from_template(self, call: calls.Start | calls.StartFromDisk, hostname: str) -> Machine:
        async with self._volumes.use(call.shared_volumes, call.spec.shape) as volumes:
            return await self._pools.acquire(call.spec, hostname, volumes)

    async def _pause(self, sandbox: SandboxMachine) -> None:
        # A frozen machine must run, and so grow, to be paused. The room that is left allows for one.
        async with self._thawing if sandbox.waits_for_memory else nullcontext():
            await sandbox.pause()

    async def _capture(self, sandbox: SandboxMachine, snapshot_id: str) -> str | None:
        required_mib = await asyncio.to_thread(sandbox.capture_mib)
        async with self._captures, self._cache.adding(snapshot_id, required_mib) as target:
            files_only_reason = await sandbox.capture(target)
            snapshots.seal(target, sandbox.record.spec)
        self._record_for_shutdown(sandbox.id, files_only_reason)
        return files_only_reason

    @asynccontextmanager
    async def _copying(self, source: SnapshotRef, snapshot_id: str) -> AsyncIterator[Path]:
        async with self._cache.use(source) as original, self._cache.adding(snapshot_id, 0) as copy:
            snapshots.link(original, copy)
            yield copy

    async def _replace_with_resized(self, call: calls.Resize, sandbox: SandboxMachine) -> str | None:
        """The old machine stays, paused, until its copy runs. So no failure or crash costs a process."""
        self._require_not_stopping()
        spec = replace(sandbox.record.spec, shape=call.shape)
        await self._pause(sandbox)
        async with self._cache.scratch(await asyncio.to_thread(sandbox.capture_mib)) as snapshot:
            async with self._captures:
                if files_only_reason := await sandbox.capture(snapshot):
                    return files_only_reason
            snapshots.seal(snapshot, spec)
            machine = await self._pools.with_eviction(
                partial(
                    self._launcher.restore, spec, snapshot, None, call.token.generation, expect_gateway=True
                )
            )
            machine.record.has_identity = True
            await self._sandboxes.install(call.token, machine)
        return None

    def _record_for_shutdown(self, sandbox_id: str, files_only_reason: str | None) -> None:
        """Leaves the warning in a file for `space down`, since a joined host has no database."""
        if self._installation.is_joined and self._installation.is_stopping():
            (path := self._installation.files_only_dir / sandbox_id).unlink(missing_ok=True)
            if files_only_reason:
                path.parent.mkdir(exist_ok=True)
                files.write_atomically(path, files_only_reason.encode(errors="replace"), durable=False)

    def _require_not_stopping(self) -> None:
        if self._installation.is_stopping():
            raise CapacityUnavailable("the server is being stopped", reason=STOPPING)

    async def _restore(
        self, call: calls.RestoreSnapshot, sandbox: SandboxMachine | None, *, force: bool = False
    ) -> Machine:
        token, saved = call.token, call.snapshot
        # The snapshot is fetched before the machine that it replaces is touched.
        async with self._cache.use(saved, force=force) as snapshot:
            if sandbox:
                await self._sandboxes.stop(sandbox, "it was being rolled back, which failed")
            has_only_files = snapshots.has_only_files(snapshot)
            hostname = hostname_of(token.sandbox_id) if call.is_new or has_only_files else None
            restore = partial(
                self._launcher.restore, saved.spec, snapshot, hostname, token.generation, expect_gateway=True
            )
            machine = await self._pools.with_eviction(restore)
            machine.record.disk_source = DiskSource.SNAPSHOT if has_only_files else None
            return machine


def _was_started_by(token: FencingToken, sandbox: SandboxMachine) -> bool:
    return sandbox.record.made_by == token.operation_id and not sandbox.record.ended
