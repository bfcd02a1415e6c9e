"""The machine that QEMU presents, as command-line options. Files are named from its working directory."""

import shlex
from dataclasses import dataclass

from space.linux import hardware
from space.model.shape import Shape
from space.worker.machines.network import GUEST_MAC

TRANSLATION_CACHE_MIB = 64
SHARED, READ_ONLY, DISCARDABLE = "share=on", "share=off,readonly=on,rom=off", "share=off"
"""Ways to map the memory file. A boot writes it, and a restore does not. The last needs `discard.py`."""
_RAW = "format=raw,if=none,file.locking=off"


@dataclass(frozen=True)
class Board:
    package: str
    program: str
    machine: str
    emulated_cpu: str
    firmware: tuple[str, ...]
    kernel_arguments: tuple[str, ...]


_BOARDS = {
    "x86_64": Board(
        package="qemu-system-x86",
        program="/usr/bin/qemu-system-x86_64",
        machine="microvm,pcie=off,usb=off,rtc=on",
        # QEMU emulates `rep movsb` byte by byte, and a fifth level of page tables in software.
        emulated_cpu="max,erms=off,fsrm=off,fzrm=off,fsrs=off,fsrc=off,la57=off",
        firmware=("seabios/bios-microvm.bin", "qemu/pvh.bin", "qemu/linuxboot_dma.bin", "qemu/kvmvapic.bin"),
        kernel_arguments=("console=ttyS0", "reboot=t"),
    ),
    "aarch64": Board(
        package="qemu-system-arm",
        program="/usr/bin/qemu-system-aarch64",
        machine="virt,gic-version=max",
        emulated_cpu="cortex-a72",
        firmware=(),
        kernel_arguments=("console=ttyAMA0",),
    ),
}


def board() -> Board:
    return _BOARDS[hardware.architecture()]


def kernel_arguments(kvm: bool) -> tuple[str, ...]:
    if kvm:
        return board().kernel_arguments
    # An emulated processor does not speculate, so the guest has nothing to mitigate.
    emulated: tuple[str, ...] = ("mitigations=off",)
    if hardware.architecture() == "x86_64":
        # Calibrating the counter under emulation can hang the boot; it ticks at the host's rate.
        emulated += (
            f"tsc_early_khz={hardware.timestamp_counter_mhz() * 1000}",
            "tsc=reliable",
            "no_timer_check",
        )
    return (*board().kernel_arguments, *emulated)


def machine(shape: Shape, kvm: bool) -> list[str]:
    # A file of devices' state has neither a vmdesc nor a configuration section.
    return shlex.split(f"""
        {board().program} -nodefaults -no-user-config -no-reboot
        -L firmware
        -display none
        -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny
        -machine {board().machine},suppress-vmdesc=on
        -global migration.send-configuration=off
        -accel {"kvm" if kvm else f"tcg,tb-size={TRANSLATION_CACHE_MIB}"}
        -cpu {"host" if kvm else board().emulated_cpu}
        -smp {shape.vcpu}
        -m {shape.memory_mib}M
        -chardev stdio,id=console,signal=off
        -serial chardev:console
    """)


def without_pic() -> list[str]:
    """Nothing programs microvm's 8259, so a timer tick that it latches reaches Linux as a divide error."""
    return ["-machine", "pic=off"] if hardware.architecture() == "x86_64" else []


def booting(arguments: tuple[str, ...]) -> list[str]:
    return ["-kernel", "kernel", "-initrd", "initramfs", "-append", " ".join(arguments)]


def memory(shape: Shape, mapping: str) -> list[str]:
    return shlex.split(f"""
        -object memory-backend-file,id=ram,size={shape.memory_mib}M,mem-path=memory,{mapping}
        -machine memory-backend=ram
    """)


def devices(tap_fd: int) -> list[str]:
    # No host cache, since the guest has its own. A full host is an I/O error, not a silent pause.
    return shlex.split(f"""
        -drive id=system,file=system,{_RAW},readonly=on
        -device virtio-blk-device,drive=system
        -drive id=root,file=disk,{_RAW},cache=none,discard=unmap,werror=report
        -device virtio-blk-device,drive=root
        -netdev tap,id=link,fd={tap_fd}
        -device virtio-net-device,netdev=link,mac={GUEST_MAC}
    """)


def balloon() -> list[str]:
    # A freed page reverts to the snapshot's content. With `page-poison`, a guest could count on zeros.
    return ["-device", "virtio-balloon-device,free-page-reporting=on,page-poison=off"]


def monitor(listener_fd: int) -> list[str]:
    return shlex.split(f"""
        -chardev socket,id=monitor,fd={listener_fd},server=on,wait=off
        -mon chardev=monitor,mode=control
    """)
