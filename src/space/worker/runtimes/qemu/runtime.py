"""QEMU's microvm: on KVM where that works, and emulated everywhere else."""

import asyncio
import os
import re
import socket
import stat
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

from space.images import kernel, programs
from space.images.builder import ImageBuilder
from space.linux import hardware, memory
from space.linux.commands import Argv, run
from space.linux.jail import Jail, allowing_devices, as_user
from space.model.environment import Environment, RuntimeBinding, SnapshotProfile
from space.model.limits import MIB
from space.model.runtimes import Isolation
from space.model.shape import Shape
from space.rpc.worker.messages import MachineSpec
from space.worker.machines import network
from space.worker.machines.slot import Slot, short_path
from space.worker.runtimes import vm, vm_probe
from space.worker.runtimes.interface import Runtime
from space.worker.runtimes.qemu import board, discard, monitor
from space.worker.storage.template_files import TemplateFiles

_OVERHEAD_MIB = 96
_EMULATED_PROBE_TIMEOUT_S = 180
_PROBE_SHAPE = Shape(1, 256, 0)
_FORMAT_WITHOUT_BALLOON = "qemu-2"

Wrapper = Callable[[list[str]], Argv]


class Qemu(Runtime):
    name = "qemu"
    isolations = (Isolation.HARDWARE_VM, Isolation.EMULATED_VM)
    # Names what board.py presents too: a snapshot restores only into the board that it was taken on.
    snapshot_formats = (_FORMAT_WITHOUT_BALLOON, "qemu-3")
    has_disk_image = True
    max_vcpu = 255

    @classmethod
    def install(cls, builder: ImageBuilder, isolation: Isolation) -> Environment:
        kvm = isolation is Isolation.HARDWARE_VM
        if kvm:
            vm.require_kvm()
        # Not the host's own QEMU: before 8.2 it cannot map a snapshot without the right to write to it.
        packages = builder.debian.unpacked("QEMU", [board.board().package, "util-linux"])
        root = builder.derive("QEMU jail", packages, _build_root, board.__file__)
        version = re.findall(
            r"version (\S+)", run(["chroot", root, board.board().program, "--version"]).decode()
        )[0]
        portable = SnapshotProfile(format=cls.snapshot_formats[-1], cpu_features=())
        return Environment(
            schema_version=2 if kvm else 1,
            host=hardware.host_platform(),
            runtime=RuntimeBinding(name=cls.name, version=version, binaries=builder.artifacts.add(root)),
            guest=hardware.host_platform(),
            boot=vm.boot_profile(builder, *board.kernel_arguments(kvm)),
            isolation=isolation,
            snapshot=vm.kvm_snapshot_profile(cls.snapshot_formats[-1]) if kvm else portable,
        )

    def probe(self) -> None:
        with tempfile.TemporaryDirectory(dir=self.settings.data_dir) as scratch, ExitStack() as listeners:
            directory = Path(scratch)
            booting, restoring = self._jail(self._boot_files()), self._jail({})
            for name in ("memory", "state"):
                (directory / name).touch()
                booting.write(directory / name, f"/{name}")
                restoring.read(directory / name, f"/{name}")
            os.truncate(directory / "memory", _PROBE_SHAPE.memory_mib * MIB)

            def vmm(name: str, jail: Jail, options: list[str]) -> vm_probe.Vmm:
                listener = listeners.enter_context(socket.socket(socket.AF_UNIX))
                with short_path(directory / name) as address:
                    listener.bind(address)
                listener.listen()
                if self._kvm:
                    jail.device(hardware.KVM_DEVICE)
                argv = self._machine(_PROBE_SHAPE) + options + board.monitor(listener.fileno())
                jail.options("--die-with-parent", "--unshare-net")
                return vm_probe.Vmm(jail.command(argv), [listener.fileno()])

            linux = board.booting((*self.environment.boot.arguments, kernel.PROBE_ARGUMENT))
            asyncio.run(
                vm_probe.expect_restore(
                    booting=vmm("first", booting, board.memory(_PROBE_SHAPE, board.SHARED) + linux),
                    save=lambda: _save(directory / "first"),
                    restoring=vmm("second", restoring, _incoming(_PROBE_SHAPE, board.READ_ONLY)),
                    load=lambda: _load_snapshot(directory / "second"),
                    boot_timeout_s=self.settings.kvm_probe_s if self._kvm else _EMULATED_PROBE_TIMEOUT_S,
                )
            )

    @property
    def accelerator(self) -> str:
        return "kvm" if self._kvm else "tcg"

    def memory_mib(self, shape: Shape) -> int:
        cache_mib = 0 if self._kvm else board.TRANSLATION_CACHE_MIB
        return shape.memory_mib + vm.page_tables_mib(shape) + _OVERHEAD_MIB + cache_mib

    async def boot(self, slot: Slot, spec: MachineSpec, templates: TemplateFiles) -> None:
        await templates.clone_disk(spec.template, spec.shape, slot.directory / "disk")
        os.truncate(slot.give("memory"), spec.shape.memory_mib * MIB)
        jail = self._jail(self._boot_files())
        jail.write(slot.give("memory"), "/memory").write(slot.give("state"), "/state")
        options = board.memory(spec.shape, board.SHARED) + board.booting(self.environment.boot.arguments)
        self.launch(slot, spec.shape, self._confinement(slot, jail), options)

    async def save(self, slot: Slot, spec: MachineSpec) -> list[str]:
        await _save(slot.directory / "monitor")
        return ["memory", "state", "disk"]

    async def restore(self, slot: Slot, spec: MachineSpec, templates: TemplateFiles, snapshot: Path) -> None:
        await templates.clone_saved_disk(snapshot / "disk", slot.directory / "disk")
        jail = self._jail(vm.restore_files(self.environment, self.artifacts, snapshot))
        jail.write(slot.give(vm.NEXT_STATE), f"/{vm.NEXT_STATE}")
        with discard.descriptors(snapshot / "memory") as (stdin, seccomp):
            wrap = self._confinement(slot, jail.options("--seccomp", str(seccomp)))
            self.launch(slot, spec.shape, wrap, _incoming(spec.shape, board.DISCARDABLE), [seccomp], stdin)
        await _load_snapshot(slot.directory / "monitor")

    async def pause(self, slot: Slot) -> None:
        async with monitor.connect(slot.directory / "monitor") as qemu:
            await qemu.execute("stop")

    async def resume(self, slot: Slot) -> None:
        async with monitor.connect(slot.directory / "monitor") as qemu:
            await qemu.execute("cont")

    def capture_mib(self, slot: Slot, spec: MachineSpec, origin: Path) -> int:
        return memory.written_bytes(memory.find_mapping(slot.cgroup.pids(), origin / "memory")) // MIB

    async def capture(self, slot: Slot, spec: MachineSpec, origin: Path, target: Path) -> None:
        async with monitor.connect(slot.directory / "monitor") as qemu:
            await qemu.save_devices(vm.NEXT_STATE)
        await vm.capture(slot, origin, target)

    @property
    def _kvm(self) -> bool:
        return self.environment.isolation is Isolation.HARDWARE_VM

    def _machine(self, shape: Shape) -> list[str]:
        has_pic = self._kvm or self.environment.snapshot.format == _FORMAT_WITHOUT_BALLOON
        return board.machine(shape, self._kvm) + ([] if has_pic else board.without_pic())

    def _boot_files(self) -> dict[str, Path]:
        return vm.boot_files(self.environment, self.artifacts)

    def _jail(self, read_only: dict[str, Path]) -> Jail:
        jail = Jail().own_processes().tree(self.binaries)
        for name, path in read_only.items():
            jail.read(path, f"/{name}")
        return jail.device(Path("/dev/null"))

    def _confinement(self, slot: Slot, jail: Jail) -> Wrapper:
        jail.write(slot.give("disk"), "/disk")
        if self._kvm:
            # A node of its own, so that the host's /dev/kvm need not be opened to anyone.
            os.mknod(slot.directory / "kvm", stat.S_IFCHR, hardware.KVM_DEVICE.stat().st_rdev)
            jail.device(slot.give("kvm"), hardware.KVM_DEVICE)
        return lambda argv: allowing_devices(slot.directory, jail.command(as_user(slot.uid, slot.uid, argv)))

    async def load_guest(self, slot: Slot, shape: Shape, wrap: Wrapper) -> None:
        self.launch(slot, shape, wrap, _incoming(shape, board.READ_ONLY))
        await _load_snapshot(slot.directory / "monitor")

    def launch(
        self,
        slot: Slot,
        shape: Shape,
        wrap: Wrapper,
        options: list[str],
        pass_fds: Sequence[int] = (),
        stdin: int = subprocess.DEVNULL,
    ) -> None:
        with slot.listen("monitor") as listener, os.fdopen(network.open_tap(slot.network), "rb", 0) as tap:
            fds = (tap.fileno(), listener.fileno(), *pass_fds)
            argv = self._machine(shape) + options
            argv += board.devices(tap.fileno()) + board.monitor(listener.fileno())
            if self.environment.snapshot.format != _FORMAT_WITHOUT_BALLOON:
                argv += board.balloon()
            slot.launch(wrap(argv), max_file_bytes=vm.max_file_bytes(shape), pass_fds=fds, stdin=stdin)


def _incoming(shape: Shape, mapping: str) -> list[str]:
    return [*board.memory(shape, mapping), "-incoming", "defer"]


async def _save(monitor_path: Path) -> None:
    async with monitor.connect(monitor_path) as qemu:
        await qemu.execute("stop")
        await qemu.save_devices("state")


async def _load_snapshot(monitor_path: Path) -> None:
    async with monitor.connect(monitor_path) as qemu:
        await qemu.load_devices("state")
        await qemu.execute("cont")


def _build_root(packages: Path, root: Path) -> None:
    programs.copy_programs(packages, [board.board().program, "/usr/bin/setpriv"], root)
    (root / "firmware").mkdir()
    for name in board.board().firmware:
        programs.copy_out(packages, f"/usr/share/{name}", root / "firmware" / Path(name).name)
