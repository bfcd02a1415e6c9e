"""Boots and restores machines. A virtual machine serves a sandbox only after a restore."""

import asyncio
import errno
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from space.linux import hardware
from space.model.errors import CapacityUnavailable, FailedPrecondition, InvalidRequest
from space.model.host_mounts import HostMountRequest
from space.rpc.worker.messages import MachineSpec
from space.worker.machines import start_command
from space.worker.machines.machine import Machine
from space.worker.node import host_mounts
from space.worker.node.capacity import BOOT_MIB
from space.worker.node.environments import Runtimes
from space.worker.node.machine_manager import MachineManager
from space.worker.runtimes.interface import Runtime
from space.worker.storage import overlay, snapshots
from space.worker.storage.template_files import TemplateFiles
from space.worker.storage.volume_images import VolumeImage

_RESOURCE_ERRORS = (errno.ENOSPC, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.EAGAIN)
_PREPARE_TIMEOUT_S = 1500
_BOOT_TIMEOUT_S = 300
_RESTORE_TIMEOUT_S = 120
# Where the runtime reads the whole snapshot before it runs.
_SLOWEST_BYTES_PER_S = 10 * 1024 * 1024
_SLOWEST_SCAN_MIB_PER_S = 100

logger = logging.getLogger(__name__)


class Launcher:
    def __init__(self, machines: MachineManager, runtimes: Runtimes, templates: TemplateFiles) -> None:
        self._machines = machines
        self._runtimes = runtimes
        self._templates = templates
        # More at once would only make each slower, until all of them missed their deadlines.
        self._boots = asyncio.Semaphore(hardware.cores())
        self._restores = asyncio.Semaphore(2 * hardware.cores())

    async def restore(
        self,
        spec: MachineSpec,
        snapshot: Path,
        hostname: str | None,
        epoch: int = 0,
        *,
        expect_gateway: bool = False,
        is_base: bool = False,
        volumes: Sequence[VolumeImage] = (),
    ) -> Machine:
        """Returns a running machine with its own entropy and the right time."""
        runtime = self._runtimes.get(spec.environment)
        spec = snapshots.checked_spec(snapshot, spec)
        templates = self._templates.with_volumes(volumes)
        if snapshots.has_only_files(snapshot):
            async with self._starting(spec) as machine:
                if expect_gateway:
                    machine.slot.expect_gateway()
                async with self._boots:
                    await _boot(runtime, machine, templates.with_disk(snapshot / overlay.DISK))
                await machine.agent.resume(hostname, epoch)
                machine.record.has_identity = hostname is not None
                manifest = self._templates.manifest(spec.template)
                # A sandbox's own files are wanted even if this fails.
                with nullcontext() if is_base else suppress(InvalidRequest, FailedPrecondition):
                    await start_command.run(machine, manifest)
                return machine
        await runtime.prepare_template(spec, self._templates)
        size_bytes = sum(path.stat().st_blocks for path in snapshot.iterdir()) * 512
        starting = self._starting(spec, expected_mib=snapshots.memory_mib(snapshot), is_wake=hostname is None)
        async with self._restores, starting as machine:
            snapshots.link(snapshot, machine.origin)
            if expect_gateway:
                machine.slot.expect_gateway()
            async with asyncio.timeout(_RESTORE_TIMEOUT_S + size_bytes / _SLOWEST_BYTES_PER_S):
                await machine.unless_ended(runtime.restore(machine.slot, spec, templates, machine.origin))
                await machine.unless_ended(machine.agent.resume(hostname, epoch))
            machine.record.has_identity = hostname is not None
            return machine

    async def require_host_mounts(self, spec: MachineSpec) -> None:
        """Without this, a machine starts even so, and has an empty directory in place of one that is gone."""
        await host_mounts.check(self._runtimes.get(spec.environment), map(HostMountRequest, spec.host_mounts))

    def serves_after_boot(self, spec: MachineSpec) -> bool:
        runtime = self._runtimes.get(spec.environment)
        return runtime.serves_after_boot and runtime.has_overlay

    async def boot(
        self,
        spec: MachineSpec,
        hostname: str,
        prepare: Callable[[Machine], Coroutine[Any, Any, None]],
        volumes: Sequence[VolumeImage],
    ) -> Machine:
        """Boots the template for one sandbox, with no snapshot. Only if `serves_after_boot`."""
        await self._templates.unpack(spec.template)  # A long unpacking must not hold up other boots.
        async with AsyncExitStack() as stack:
            async with self._boots:
                machine = await stack.enter_async_context(self._starting(spec))
                await _boot(
                    self._runtimes.get(spec.environment),
                    machine,
                    self._templates.with_volumes(volumes),
                    is_new=True,
                )
            await machine.unless_ended(prepare(machine))
            await machine.unless_ended(machine.agent.resume(hostname))
        machine.record.has_identity = True
        return machine

    async def boot_and_save(
        self,
        spec: MachineSpec,
        snapshot: Path,
        *,
        disk: Path | None = None,
        prepare: Callable[[Machine], Awaitable[None]] | None = None,
    ) -> None:
        """Boots the template, or a copy of `disk`, and saves the machine as `snapshot`."""
        runtime = self._runtimes.get(spec.environment)
        if disk and not (runtime.has_disk_image or (runtime.has_overlay and disk.name == overlay.DISK)):
            raise FailedPrecondition(
                f"runtime {runtime.name} cannot start from a virtual machine's disk", field="runtime"
            )
        templates = self._templates.with_disk(disk) if disk else self._templates
        async with AsyncExitStack() as stack:
            # Not held while a template takes its time to get ready.
            async with self._boots:
                machine = await stack.enter_async_context(self._starting(spec))
                await _boot(runtime, machine, templates)
            await machine.agent.resume(None)
            if prepare:
                await prepare(machine)
            files_only_reason = await machine.agent.freeze()
            machine.record.ended = "saved as a base snapshot"
            async with asyncio.timeout(_BOOT_TIMEOUT_S + spec.shape.memory_mib / _SLOWEST_SCAN_MIB_PER_S):
                if files_only_reason and runtime.has_overlay:
                    names = await _save_files(runtime, machine, files_only_reason)
                else:
                    names = await runtime.save(machine.slot, spec)
            # The runtime must be gone before its files are shared.
            machine.request_stop(machine.record.ended)
            await machine.wait_ended()
            await asyncio.to_thread(
                snapshots.publish, [machine.directory / name for name in names], spec, snapshot
            )
        await self._machines.destroy(machine)

    async def boot_reader(self, spec: MachineSpec, disk: Path) -> Machine:
        """Boots a machine that saves volumes. It starts even on a full host, from the host's reserve."""
        async with self._boots, self._starting(spec, check_capacity=False) as machine:
            await _boot(self._runtimes.get(spec.environment), machine, self._templates.with_disk(disk))
            await machine.agent.resume(None)
            return machine

    @asynccontextmanager
    async def _starting(
        self,
        spec: MachineSpec,
        *,
        check_capacity: bool = True,
        expected_mib: int = BOOT_MIB,
        is_wake: bool = False,
    ) -> AsyncIterator[Machine]:
        runtime = self._runtimes.get(spec.environment)
        runtime.check_shape(spec.shape)
        if spec.host_mounts and not runtime.shares_directories:
            raise FailedPrecondition(f"runtime {runtime.name} cannot mount host directories", field="runtime")
        try:
            async with self._machines.starting(
                spec, runtime, check_capacity=check_capacity, expected_mib=expected_mib, is_wake=is_wake
            ) as machine:
                yield machine
        except OSError as error:
            if error.errno in _RESOURCE_ERRORS:
                raise CapacityUnavailable(f"the host is full: {error.strerror}") from error
            raise


async def _save_files(runtime: Runtime, machine: Machine, reason: str) -> list[str]:
    logger.warning("each sandbox of template %s will have to boot: %s", machine.record.spec.template, reason)
    await runtime.pause(machine.slot)
    await runtime.sync_disk(machine.slot, machine.record.spec.shape)
    return [overlay.DISK]


async def _boot(
    runtime: Runtime, machine: Machine, templates: TemplateFiles, *, is_new: bool = False
) -> None:
    async with asyncio.timeout(_PREPARE_TIMEOUT_S):
        await machine.unless_ended(runtime.boot(machine.slot, machine.record.spec, templates))
    (await machine.connect(_BOOT_TIMEOUT_S)).close()
    await host_mounts.attach(machine, is_required=is_new)
