"""Firecracker under its jailer."""

import asyncio
import json
import os
import shlex
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from space.images import kernel
from space.images.builder import ImageBuilder
from space.linux import hardware
from space.linux.commands import Argv, run
from space.linux.jail import NOBODY, Jail, allowing_devices
from space.model.environment import Environment, RuntimeBinding
from space.model.limits import MIB
from space.model.runtimes import Isolation
from space.model.shape import Shape
from space.rpc.worker.messages import MachineSpec
from space.worker.machines import network
from space.worker.machines.slot import Slot
from space.worker.runtimes import vm, vm_probe
from space.worker.runtimes.firecracker import api, release
from space.worker.runtimes.interface import Runtime
from space.worker.storage.template_files import TemplateFiles

_KERNEL_ARGUMENTS = {
    "x86_64": ("console=ttyS0", "reboot=k", "pci=off", "i8042.noaux", "i8042.nomux", "i8042.dumbkbd"),
    "aarch64": ("console=ttyS0", "reboot=k", "pci=off"),
}
# The jailer's own scheme: BASE/PROGRAM/ID/root.
_JAIL_ROOT = Path("/jails/firecracker/sandbox/root")
_JAILER_DIRECTORIES = (".", "dev", "dev/net", "run")
_DIFF_FILE = "difference"
_OVERHEAD_MIB = 48
# A full snapshot writes every page. A larger guest boots with its writes tracked, which is slower, and is
# saved as a diff: that of a booted guest is complete.
_MAX_FULL_SNAPSHOT_MIB = 8192
_FORMAT_WITHOUT_BALLOON = "9.0.0"


class Firecracker(Runtime):
    name = "firecracker"
    isolations = (Isolation.HARDWARE_VM,)
    snapshot_formats = (*release.EARLIER_SNAPSHOT_VERSIONS, release.SNAPSHOT_VERSION)
    has_disk_image = True
    max_vcpu = 32

    @classmethod
    def install(cls, builder: ImageBuilder, isolation: Isolation) -> Environment:
        vm.require_kvm()
        programs = release.programs(builder)
        return Environment(
            schema_version=2,
            host=hardware.host_platform(),
            runtime=RuntimeBinding(
                name=cls.name, version=release.version_of(programs), binaries=builder.artifacts.add(programs)
            ),
            guest=hardware.host_platform(),
            boot=vm.boot_profile(builder, *_KERNEL_ARGUMENTS[hardware.architecture()]),
            isolation=isolation,
            snapshot=vm.kvm_snapshot_profile(release.SNAPSHOT_VERSION),
        )

    def probe(self) -> None:
        config = {
            "boot-source": self._boot_source(kernel.PROBE_ARGUMENT),
            "machine-config": {"vcpu_count": 1, "mem_size_mib": 256},
            "drives": [],
        }
        with tempfile.TemporaryDirectory(dir=self.settings.data_dir) as scratch:
            (first := Path(scratch, "first")).mkdir()
            (second := Path(scratch, "second")).mkdir()
            (first / "config").write_text(json.dumps(config))

            async def load() -> None:
                async with api.connect(second / "api") as firecracker:
                    await _load_snapshot(firecracker)
                    await firecracker.call("PATCH", "/vm", state="Resumed")

            asyncio.run(
                vm_probe.expect_restore(
                    booting=self._probe_vmm(first, self._boot_files(), "--config-file", "config"),
                    save=lambda: _save(first / "api"),
                    restoring=self._probe_vmm(second, {name: first / name for name in ("state", "memory")}),
                    load=load,
                    boot_timeout_s=self.settings.kvm_probe_s,
                )
            )

    @property
    def accelerator(self) -> str:
        return "kvm"

    def memory_mib(self, shape: Shape) -> int:
        return shape.memory_mib + vm.page_tables_mib(shape) + _OVERHEAD_MIB

    async def boot(self, slot: Slot, spec: MachineSpec, templates: TemplateFiles) -> None:
        await templates.clone_disk(spec.template, spec.shape, slot.directory / "disk")
        async with self._jailed(
            slot, spec.shape, self._boot_files(), ("disk", "memory", "state")
        ) as firecracker:
            await self.boot_guest(firecracker, spec.shape)

    async def save(self, slot: Slot, spec: MachineSpec) -> list[str]:
        await _save(slot.directory / "jail/api", is_diff=spec.shape.memory_mib > _MAX_FULL_SNAPSHOT_MIB)
        # A full snapshot has every page, and most have never been touched.
        await asyncio.to_thread(run, ["fallocate", "--dig-holes", slot.directory / "memory"], timeout_s=300)
        return ["memory", "state", "disk"]

    async def restore(self, slot: Slot, spec: MachineSpec, templates: TemplateFiles, snapshot: Path) -> None:
        await templates.clone_saved_disk(snapshot / "disk", slot.directory / "disk")
        shared = vm.restore_files(self.environment, self.artifacts, snapshot)
        async with self._jailed(slot, spec.shape, shared, ("disk", vm.NEXT_STATE, _DIFF_FILE)) as firecracker:
            await _load_snapshot(firecracker)
            await asyncio.to_thread(vm.record_mapping, slot, snapshot)
            await self._run_loaded(firecracker)

    async def pause(self, slot: Slot) -> None:
        async with api.connect(slot.directory / "jail/api") as firecracker:
            await firecracker.call("PATCH", "/vm", state="Paused")

    async def resume(self, slot: Slot) -> None:
        async with api.connect(slot.directory / "jail/api") as firecracker:
            await firecracker.call("PATCH", "/vm", state="Resumed")

    async def capture(self, slot: Slot, spec: MachineSpec, origin: Path, target: Path) -> None:
        # It will not save its state without some memory. A diff is the smallest, and is not used:
        # it counts from the last attempt, even one that failed. It has freed pages too, so `capture_mib` is
        # the whole of the memory.
        try:
            async with api.connect(slot.directory / "jail/api") as firecracker:
                paths = {"snapshot_path": vm.NEXT_STATE, "mem_file_path": _DIFF_FILE}
                await firecracker.call("PUT", "/snapshot/create", snapshot_type="Diff", **paths)
        finally:
            await asyncio.to_thread(os.truncate, slot.directory / _DIFF_FILE, 0)
        await vm.capture(slot, origin, target)

    def _boot_files(self) -> dict[str, Path]:
        return vm.boot_files(self.environment, self.artifacts)

    def _boot_source(self, *arguments: str) -> dict[str, str]:
        boot_args = " ".join((*self.environment.boot.arguments, *arguments))
        return {"kernel_image_path": "kernel", "initrd_path": "initramfs", "boot_args": boot_args}

    def _jail(self, root: Path, read_only: dict[str, Path]) -> Jail:
        """Returns a jail around the jailer, so that shared files come into its root as read-only mounts."""
        jail = Jail().own_processes().options("--proc", "/proc").read(Path("/sys"))
        jail.read(self.binaries, "/programs").device(root, _JAIL_ROOT)
        for name, path in read_only.items():
            jail.read(path, _JAIL_ROOT / name)
        return jail

    def _probe_vmm(self, root: Path, read_only: dict[str, Path], *options: str) -> vm_probe.Vmm:
        jail = self._jail(root, read_only).options("--die-with-parent", "--unshare-net")
        argv = jail.command(_jailer(NOBODY, *options))
        return vm_probe.Vmm(allowing_devices(root, argv))

    @asynccontextmanager
    async def _jailed(
        self, slot: Slot, shape: Shape, read_only: dict[str, Path], writable: tuple[str, ...]
    ) -> AsyncIterator[api.Api]:
        root = slot.directory / "jail"
        root.mkdir()
        jail = self._jail(root, read_only)
        for name in writable:
            jail.write(slot.give(name), _JAIL_ROOT / name)
        argv = jail.command(_jailer(slot.uid))
        slot.launch(allowing_devices(root, argv), max_file_bytes=vm.max_file_bytes(shape))
        async with api.connect(root / "api") as firecracker:
            # Before any guest runs: the VMM can then neither fill the host with files nor swap its socket.
            for name in _JAILER_DIRECTORIES:
                os.chown(root / name, 0, slot.uid)
                (root / name).chmod(0o750)
            yield firecracker

    async def boot_guest(self, firecracker: api.Api, shape: Shape) -> None:
        await firecracker.call(
            "PUT",
            "/machine-config",
            vcpu_count=shape.vcpu,
            mem_size_mib=shape.memory_mib,
            track_dirty_pages=shape.memory_mib > _MAX_FULL_SNAPSHOT_MIB,
        )
        await firecracker.call("PUT", "/boot-source", **self._boot_source())
        for name, options in (("system", {"is_read_only": True}), ("disk", {"cache_type": "Writeback"})):
            await firecracker.call(
                "PUT", f"/drives/{name}", drive_id=name, path_on_host=name, is_root_device=False, **options
            )
        await firecracker.call(
            "PUT",
            "/network-interfaces/link",
            iface_id="link",
            host_dev_name=network.LINK,
            guest_mac=network.GUEST_MAC,
        )
        if self.environment.snapshot.format != _FORMAT_WITHOUT_BALLOON:
            await firecracker.call(
                "PUT", "/balloon", amount_mib=0, deflate_on_oom=False, free_page_reporting=True
            )
        await firecracker.call("PUT", "/actions", action_type="InstanceStart")

    async def load_guest(self, firecracker: api.Api) -> None:
        await _load_snapshot(firecracker)
        await self._run_loaded(firecracker)

    async def _run_loaded(self, firecracker: api.Api) -> None:
        """Sets the rate limits again first, so that no snapshot keeps an old setting."""
        settings = self.settings
        disk = {
            "bandwidth": _token_bucket(settings.firecracker_disk_mib_per_s * MIB),
            "ops": _token_bucket(settings.firecracker_disk_iops),
        }
        link = {"bandwidth": _token_bucket(settings.firecracker_network_mib_per_s * MIB)}
        for name in ("system", "disk"):
            await firecracker.call("PATCH", f"/drives/{name}", drive_id=name, rate_limiter=disk)
        await firecracker.call(
            "PATCH", "/network-interfaces/link", iface_id="link", rx_rate_limiter=link, tx_rate_limiter=link
        )
        await firecracker.call("PATCH", "/vm", state="Resumed")


async def _save(socket: Path, *, is_diff: bool = False) -> None:
    async with api.connect(socket) as firecracker:
        await firecracker.call("PATCH", "/vm", state="Paused")
        paths = {"snapshot_path": "state", "mem_file_path": "memory"}
        await firecracker.call(
            "PUT", "/snapshot/create", snapshot_type="Diff" if is_diff else "Full", **paths
        )


async def _load_snapshot(firecracker: api.Api) -> None:
    """The memory file is mapped privately."""
    memory = {"backend_type": "File", "backend_path": "memory"}
    await firecracker.call(
        "PUT", "/snapshot/load", snapshot_path="state", mem_backend=memory, track_dirty_pages=True
    )


def _jailer(uid: int, *options: str) -> Argv:
    """Returns the jailer's command line.

    It inherits the slot's cgroup and network, so needs no such options.
    """
    return shlex.split(
        f"/programs/jailer --id {_JAIL_ROOT.parts[3]} --chroot-base-dir {_JAIL_ROOT.parents[2]} "
        f"--exec-file /programs/firecracker --uid {uid} --gid {uid} "
        f"-- --api-sock api --level Warning {shlex.join(options)}"
    )


def _token_bucket(size: int) -> dict[str, int]:
    return {"size": size, "refill_time": 1000}
