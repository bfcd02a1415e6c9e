"""Starts a sandbox anew with the files that it had, in what may be another environment."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

from space.guest.protocol import MAX_CHUNK_BYTES
from space.model.errors import CapacityUnavailable, FailedPrecondition, GuestError, InvalidRequest
from space.model.limits import MIB
from space.model.text import printable
from space.rpc.agent.client import Attachment, CommandSpec
from space.rpc.agent.replies import Gap, OutputEvent, ProcessExit
from space.rpc.worker.messages import MachineSpec
from space.worker.machines import start_command
from space.worker.machines.launcher import Launcher
from space.worker.machines.machine import Machine
from space.worker.machines.manager import MachineManager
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
_WITHIN_S = 3600
_ROOM_MIB = 1024
_READER_MIB = 256


class DiskBoot:
    def __init__(
        self,
        machines: MachineManager,
        launcher: Launcher,
        pools: WarmPools,
        archive: ObjectStorage,
        store: LocalStore,
        templates: TemplateFiles,
    ) -> None:
        self._templates = templates
        self._machines = machines
        self._launcher = launcher
        self._pools = pools
        self._archive = archive
        self._store = store

    async def boot(self, spec: MachineSpec, disk: Path, hostname: str) -> Machine:
        """The image itself is left as it is."""

        async def prepare(machine: Machine) -> None:
            manifest = self._templates.manifest(spec.template)
            # Its user or its directory may be gone, and the files are still wanted.
            with suppress(InvalidRequest, FailedPrecondition):
                await start_command.launch(machine.agent, manifest)
                await machine.unless_ended(start_command.wait_ready(machine.agent, manifest))

        async with self._store.scratch() as scratch:
            booted = scratch / "booted"
            disk = await _sound(disk, spec, scratch)
            await self._pools.making_room(
                partial(self._launcher.boot_and_save, spec, booted, disk=disk, prepare=prepare)
            )
            return await self._pools.making_room(partial(self._launcher.restore, spec, booted, hostname))

    @asynccontextmanager
    async def reading(self, spec: MachineSpec, disk: Path) -> AsyncIterator[Machine]:
        """A small machine with a copy of the disk, in which only the agent runs."""
        small = replace(spec, shape=replace(spec.shape, vcpu=1, memory_mib=_READER_MIB))
        async with self._store.scratch() as scratch:
            machine = await self._launcher.boot_reader(small, await _sound(disk, spec, scratch))
        try:
            yield machine
        finally:
            await self._machines.destroy(machine)

    async def take_over(self, spec: MachineSpec, snapshot: Path, hostname: str) -> Machine:
        if disk := snapshots.disk_of(snapshot):
            return await self.boot(spec, disk, hostname)
        # Only the kernel that made a snapshot of format gvisor-1 can read its files.
        earlier = snapshots.spec_of(snapshot)
        await self._archive.fetch_needs(earlier)
        async with self._store.scratch() as scratch, AsyncExitStack() as undo, asyncio.timeout(_WITHIN_S):
            with (scratch / "changes").open("w+b") as changes:
                source = await self._pools.making_room(
                    partial(self._launcher.restore, earlier, snapshot, None)
                )
                try:
                    await source.unless_ended(self._export(source, changes))
                finally:
                    await self._machines.destroy(source)
                changes.seek(0)
                machine = await self._pools.obtain(spec, hostname)
                undo.push_async_callback(self._machines.destroy, machine)
                await machine.agent.correct_clock()  # It stood still in the pool.
                await machine.unless_ended(_import(machine, changes))
            await machine.agent.resume(hostname)
            undo.pop_all()
        return machine

    async def _export(self, machine: Machine, changes: BinaryIO) -> None:
        # Headers, and the holes of sparse files, take room in the archive that they do not on the disk.
        most_bytes = (2 * machine.record.spec.shape.storage_mib + _ROOM_MIB) * MIB

        def keep(data: bytes) -> None:
            if changes.tell() > most_bytes:
                raise GuestError(f"the sandbox's files, with their holes, exceed {most_bytes // MIB} MiB")
            if self._store.free_mib() < _ROOM_MIB:
                raise CapacityUnavailable(
                    "the host's disk has no room for the sandbox's files", resource="disk"
                )
            changes.write(data)

        async with machine.agent.attach(_name(), _command("export")) as attachment:
            await _finish(attachment, keep)


async def _sound(disk: Path, spec: MachineSpec, scratch: Path) -> Path:
    """A virtual machine's own kernel sees to its disk."""
    return await overlay.repaired_copy(disk, spec.shape, scratch) if disk.name == overlay.DISK else disk


async def _import(machine: Machine, changes: BinaryIO) -> None:
    async def feed() -> None:
        while data := changes.read(MAX_CHUNK_BYTES):
            await attachment.feed(data)
        await attachment.feed(b"")

    async with machine.agent.attach(_name(), _command("import")) as attachment:
        feeding = asyncio.ensure_future(feed())
        try:
            await _finish(attachment, lambda _: None)
        finally:
            feeding.cancel()
            await asyncio.gather(feeding, return_exceptions=True)


async def _finish(attachment: Attachment, keep: Callable[[bytes], None]) -> None:
    complaint = b""
    while not isinstance(event := await attachment.next(), ProcessExit):
        if isinstance(event, Gap):
            raise GuestError("some of the sandbox's files were lost on their way")
        if isinstance(event, OutputEvent) and event.stream == "stdout":
            keep(event.data)
        elif isinstance(event, OutputEvent):
            complaint = (complaint + event.data)[-500:]
    if event.exit_code:
        last_line = complaint.decode(errors="replace").strip().rpartition("\n")[2]
        raise GuestError(
            f"the sandbox's files could not be carried over: {printable(last_line) or event.status}"
        )


def _command(verb: str) -> CommandSpec:
    return CommandSpec(
        [*_PYTHON, "-m", "space.guest.changes", verb], {}, "/", "root", None, stdin=verb == "import"
    )


def _name() -> str:
    return f"changes-{secrets.token_hex(4)}"
