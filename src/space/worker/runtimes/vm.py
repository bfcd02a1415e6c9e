"""What the virtual machine runtimes share: one kernel, initramfs and system image, and their files' names."""

import asyncio
import os
from pathlib import Path

from space.images.artifacts import Artifacts
from space.images.builder import ImageBuilder
from space.linux import files, hardware, memory
from space.model.environment import BootProfile, Environment, SnapshotProfile
from space.model.errors import HostError
from space.model.limits import MIB
from space.model.shape import Shape
from space.worker.machines.slot import Slot

NEXT_STATE = "next-state"
"""Where a restored VMM writes its devices' state."""

_MAPPING = "mapping.json"
_MAX_STATE_BYTES = 16 * MIB
# With `quiet`, the console still shows a panic or a halt. A panic ends the machine at once.
_ARGUMENTS = ("quiet", "panic=-1", "cryptomgr.notests", "net.ifnames=0")


def require_kvm() -> None:
    """Checks that /dev/kvm opens. Only a probe shows that KVM works."""
    try:
        os.close(os.open(hardware.KVM_DEVICE, os.O_RDWR))
    except OSError as error:
        raise HostError(f"cannot open {hardware.KVM_DEVICE}: {error.strerror}") from None


def boot_profile(builder: ImageBuilder, *arguments: str) -> BootProfile:
    return BootProfile(
        kernel=builder.kernel,
        initramfs=builder.initramfs,
        system_image=builder.system_image,
        arguments=(*_ARGUMENTS, *arguments),
    )


def kvm_snapshot_profile(snapshot_format: str) -> SnapshotProfile:
    """Binds a snapshot to this kind of host, as Firecracker's docs/snapshotting/versioning.md asks.

    QEMU with `-cpu host` saves the same state.
    """
    return SnapshotProfile(
        format=snapshot_format, cpu_features=hardware.cpu_features(), host=hardware.snapshot_host()
    )


def boot_files(environment: Environment, artifacts: Artifacts) -> dict[str, Path]:
    boot = environment.boot
    digests = {"kernel": boot.kernel, "initramfs": boot.initramfs, "system": boot.system_image}
    return {name: artifacts.path(digest) for name, digest in digests.items() if digest}


def restore_files(environment: Environment, artifacts: Artifacts, snapshot: Path) -> dict[str, Path]:
    system = artifacts.path(environment.boot.system_image)
    return {"system": system, "memory": snapshot / "memory", "state": snapshot / "state"}


def record_mapping(slot: Slot, snapshot: Path) -> None:
    """For a VMM that maps over its guest's freed memory. Once the guest has run, it is too late to look."""
    mapping = memory.find_mapping(slot.cgroup.pids(), snapshot / "memory")
    files.write_record(slot.directory / _MAPPING, mapping, durable=False)


async def capture(slot: Slot, origin: Path, target: Path) -> None:
    """Copies a machine whose VMM has saved its devices.

    Memory is the origin's plus the pages written since.
    """

    def copy() -> None:
        with (slot.directory / NEXT_STATE).open("rb") as state:
            (target / "state").write_bytes(state.read(_MAX_STATE_BYTES))
        files.clone(slot.directory / "disk", target / "disk")
        files.clone(origin / "memory", target / "memory")
        if (slot.directory / _MAPPING).exists():
            mapping = files.read_record(slot.directory / _MAPPING, memory.Mapping)
        else:
            mapping = memory.find_mapping(slot.cgroup.pids(), origin / "memory")
        if mapping.pid not in slot.cgroup.pids():
            raise HostError("the runtime ended while it was being saved")
        memory.write_changes(mapping, origin / "memory", target / "memory")

    await asyncio.to_thread(copy)


def page_tables_mib(shape: Shape) -> int:
    return shape.memory_mib // 128


def max_file_bytes(shape: Shape) -> int:
    return max(shape.storage_mib, shape.memory_mib) * MIB
