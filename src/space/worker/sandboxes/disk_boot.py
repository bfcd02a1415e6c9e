"""Boots a sandbox from the files that it had, possibly in another environment."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from space.guest.protocol import MAX_CHUNK_BYTES
from space.linux import hardware
from space.model.errors import CapacityUnavailable, FailedPrecondition, GuestError, InvalidRequest
from space.model.limits import MIB
from space.model.text import printable
from space.rpc.agent.client import Attachment, CommandSpec
from space.rpc.agent.replies import Gap, OutputEvent, ProcessExit
from space.rpc.worker.messages import MachineSpec
from space.worker.machines import start_command
from space.worker.machines.machine import Machine
from space.worker.node.fair_semaphore import FairSemaphore
from space.worker.node.launcher import Launcher
from space.worker.node.machine_manager import MachineManager
from space.worker.pool.warm_pools import WarmPools
from space.worker.storage import overlay, snapshots
from space.worker.storage.local_store import LocalStore
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.template_files import TemplateFiles

_PYTHON = [
    "/.space/lib/loader",
    "--library-path",
    "/.space/lib",
    "/.space/bin/interpreter",
    "-I",
    "-S",
    "-Xutf8",
]
_TIMEOUT_S = 3600
_HEADROOM_MIB = 1024
_MIN_READER_MIB, _MAX_READER_MIB = 256, 1024


@dataclass
class DiskBoot:
    _machines: MachineManager
    _launcher: Launcher
    _pools: WarmPools
    _storage: ObjectStorage
    _store: LocalStore
    _templates: TemplateFiles

    async def boot(self, spec: MachineSpec, disk: Path, hostname: str) -> Machine:
        """Boots from a copy of `disk`, which stays unchanged."""

        async def prepare(machine: Machine) -> None:
            manifest = self._templates.manifest(spec.template)
            # The start command's user or directory may be gone, and the files are still wanted.
            with suppress(InvalidRequest, FailedPrecondition):
                await start_command.run(machine, manifest)

        async with self._store.scratch() as scratch:
            booted = scratch / "booted"
            disk = await _repaired(disk, spec, scratch)
            await self._pools.with_eviction(
                partial(self._launcher.boot_and_save, spec, booted, disk=disk, prepare=prepare)
            )
            return await self._pools.with_eviction(partial(self._launcher.restore, spec, booted, hostname))

    @asynccontextmanager
    async def reader(self, spec: MachineSpec, disk: Path) -> AsyncIterator[Machine]:
        """Yields a small machine with a copy of the disk, in which only the agent runs.

        It bypasses admission, so the caller must hold a `reader_limit`.
        """
        # Packing keeps the name of every file that has hard links, and a larger sandbox tends to have more.
        memory_mib = min(max(spec.shape.memory_mib // 2, _MIN_READER_MIB), _MAX_READER_MIB)
        small = replace(spec, shape=replace(spec.shape, vcpu=1, memory_mib=memory_mib), host_mounts=())
        async with self._store.scratch() as scratch:
            machine = await self._launcher.boot_reader(small, await _repaired(disk, spec, scratch))
        try:
            yield machine
        finally:
            await self._machines.destroy(machine)

    @asynccontextmanager
    async def restored(self, spec: MachineSpec, snapshot: Path) -> AsyncIterator[Machine]:
        """Like `reader`, for a snapshot that has no disk. The copy has no network, and its commands stop."""
        machine = await self._pools.with_eviction(partial(self._launcher.restore, spec, snapshot, None))
        try:
            await machine.agent.set_commands_paused(True)
            yield machine
        finally:
            await self._machines.destroy(machine)

    async def boot_from_snapshot(self, spec: MachineSpec, snapshot: Path, hostname: str) -> Machine:
        if disk := snapshots.disk_of(snapshot):
            return await self.boot(spec, disk, hostname)
        # Only the kernel that made a snapshot of format gvisor-1 can read its files.
        saved_spec = snapshots.spec_of(snapshot)
        await self._storage.fetch_dependencies(saved_spec)
        async with self._store.scratch() as scratch, AsyncExitStack() as undo, asyncio.timeout(_TIMEOUT_S):
            with (scratch / "changes").open("w+b") as changes:
                source = await self._pools.with_eviction(
                    partial(self._launcher.restore, saved_spec, snapshot, None)
                )
                try:
                    await source.unless_ended(self._export(source, changes))
                finally:
                    await self._machines.destroy(source)
                changes.seek(0)
                machine = await self._pools.acquire(spec, hostname)
                undo.push_async_callback(self._machines.destroy, machine)
                await machine.agent.correct_clock()  # Its clock was stopped in the pool.
                await machine.unless_ended(_import(machine, changes))
            await machine.agent.resume(hostname)
            undo.pop_all()
        return machine

    async def _export(self, machine: Machine, changes: BinaryIO) -> None:
        # Headers, and the holes of sparse files, take room in the archive that they do not on the disk.
        max_bytes = (2 * machine.record.spec.shape.storage_mib + _HEADROOM_MIB) * MIB

        def write(data: bytes) -> None:
            if changes.tell() > max_bytes:
                raise GuestError(f"the sandbox's files, with their holes, exceed {max_bytes // MIB} MiB")
            if self._store.free_mib() < _HEADROOM_MIB:
                raise CapacityUnavailable(
                    "the host's disk has no room for the sandbox's files", resource="disk"
                )
            changes.write(data)

        async with machine.agent.attach(_process_id(), _command("export")) as attachment:
            await _wait_success(attachment, write)


def reader_limit() -> FairSemaphore:
    """Returns a new limit on reader machines. Each use has its own, so that it delays no other."""
    return FairSemaphore(2 + hardware.cores() // 4)


async def _repaired(disk: Path, spec: MachineSpec, scratch: Path) -> Path:
    """Returns a disk that is safe to mount. A virtual machine's own kernel repairs its disk."""
    return await overlay.repaired_copy(disk, spec.shape, scratch) if disk.name == overlay.DISK else disk


async def _import(machine: Machine, changes: BinaryIO) -> None:
    async def feed() -> None:
        while data := changes.read(MAX_CHUNK_BYTES):
            await attachment.feed(data)
        await attachment.feed(b"")

    async with machine.agent.attach(_process_id(), _command("import")) as attachment:
        feeding = asyncio.ensure_future(feed())
        try:
            await _wait_success(attachment, lambda _: None)
        finally:
            feeding.cancel()
            await asyncio.gather(feeding, return_exceptions=True)


async def _wait_success(attachment: Attachment, on_stdout: Callable[[bytes], None]) -> None:
    stderr = b""
    while not isinstance(event := await attachment.next(), ProcessExit):
        if isinstance(event, Gap):
            raise GuestError("some of the sandbox's files were lost on their way")
        if isinstance(event, OutputEvent) and event.stream == "stdout":
            on_stdout(event.data)
        elif isinstance(event, OutputEvent):
            stderr = (stderr + event.data)[-500:]
    if event.exit_code:
        last_line = stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise GuestError(
            f"the sandbox's files could not be carried over: {printable(last_line) or event.status}"
        )


def _command(verb: str) -> CommandSpec:
    return CommandSpec(
        [*_PYTHON, "-m", "space.guest.changes", verb], {}, "/", "root", None, stdin=verb == "import"
    )


def _process_id() -> str:
    return f"changes-{secrets.token_hex(4)}"
