"""Starts a runtime with no jail and all its files ready: the baseline for a start."""

from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from space.images import programs
from space.linux import files
from space.linux.commands import Argv
from space.rpc.worker.messages import MachineSpec
from space.worker.machines.slot import Slot
from space.worker.runtimes import vm
from space.worker.runtimes.firecracker import Firecracker, api
from space.worker.runtimes.interface import Runtime
from space.worker.runtimes.qemu import Qemu, board
from space.worker.storage.template_files import TemplateFiles

Start = Callable[[], Awaitable[None]]


async def prepare(
    runtime: Runtime, slot: Slot, spec: MachineSpec, templates: TemplateFiles, snapshot: Path | None
) -> Start:
    """Returns a function that restores `snapshot`, or else boots. Other runtimes than VMMs stay confined."""
    if not isinstance(runtime, Firecracker | Qemu):
        if snapshot:
            return partial(runtime.restore, slot, spec, templates, snapshot)
        return partial(runtime.boot, slot, spec, templates)

    # The slot's directory gets what a jail would have in its root.
    if snapshot:
        shared = vm.restore_files(runtime.environment, runtime.artifacts, snapshot)
        files.clone(snapshot / "disk", slot.directory / "disk")
    else:
        shared = vm.boot_files(runtime.environment, runtime.artifacts)
        await templates.clone_disk(spec.template, spec.shape, slot.directory / "disk")
    for name, path in shared.items():
        (slot.directory / name).symlink_to(path)
    if isinstance(runtime, Firecracker):
        return _firecracker(runtime, slot, spec, snapshot)
    return _qemu(runtime, slot, spec, snapshot)


def _firecracker(runtime: Firecracker, slot: Slot, spec: MachineSpec, snapshot: Path | None) -> Start:
    async def start() -> None:
        argv: Argv = [runtime.binaries / "firecracker", "--api-sock", "api"]
        slot.launch(argv, max_file_bytes=vm.max_file_bytes(spec.shape))
        async with api.connect(slot.directory / "api") as client:
            await (runtime.load_guest(client) if snapshot else runtime.boot_guest(client, spec.shape))

    return start


def _qemu(runtime: Qemu, slot: Slot, spec: MachineSpec, snapshot: Path | None) -> Start:
    (slot.directory / "firmware").symlink_to(runtime.binaries / "firmware")
    program = programs.in_place(runtime.binaries, board.board().program)

    def unconfined(argv: list[str]) -> Argv:
        return [*program, *argv[1:]]

    async def boot() -> None:
        runtime.launch(slot, spec.shape, unconfined, board.booting(runtime.environment.boot.arguments))

    return partial(runtime.load_guest, slot, spec.shape, unconfined) if snapshot else boot
