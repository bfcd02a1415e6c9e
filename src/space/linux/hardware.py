"""Facts about this machine."""

import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

from space.model.environment import OperatingSystem, Platform, SnapshotHost
from space.model.errors import HostError

KVM_DEVICE = Path("/dev/kvm")

_X86_INSTRUCTIONS = re.compile(
    r"(s?sse|avx|amx|fma|bmi|sha|xsave|movdir).*|pni|f16c|abm|adx|v?aes|v?pclmulqdq|gfni|popcnt|movbe|cx16"
    r"|rdrand|rdseed|rdtscp|rdpid|fsgsbase|clflushopt|clwb|serialize|pdpe1gb|la57"
)

# In /proc/cpuinfo: the vendor, and then the model. Skylake and Cascade Lake differ only in stepping, while
# the `model name` differs among processors that are the same to a guest.
_CPU_IDENTITY = {
    "x86_64": ("vendor_id", "cpu family", "model", "stepping"),
    "aarch64": ("CPU implementer", "CPU part", "CPU variant", "CPU revision"),
}

Architecture = Literal["x86_64", "aarch64"]


def architecture() -> Architecture:
    match platform.machine():
        case "x86_64":
            return "x86_64"
        case "aarch64":
            return "aarch64"
    raise HostError(f"Space runs on x86_64 and aarch64, not on {platform.machine()}")


def host_platform() -> Platform:
    return Platform(os=OperatingSystem.LINUX, architecture=architecture())


def cores() -> int:
    return len(os.sched_getaffinity(0))


def cpu_features() -> tuple[str, ...]:
    """Returns only instruction sets. x86's other flags vary with the kernel and the microcode."""
    x86 = filter(_X86_INSTRUCTIONS.fullmatch, _field("/proc/cpuinfo", "flags").split())
    return tuple(sorted([*x86, *_field("/proc/cpuinfo", "Features").split()]))


def cpu_model() -> str:
    return _field("/proc/cpuinfo", "model name") or architecture()


def snapshot_host(cpuinfo: str = "/proc/cpuinfo") -> SnapshotHost:
    vendor, *model = _CPU_IDENTITY[architecture()]
    return SnapshotHost(
        cpu_vendor=_field(cpuinfo, vendor),
        cpu_model=" ".join(f"{name.split()[-1]} {_field(cpuinfo, name)}" for name in model),
        kernel=".".join(map(str, kernel_series(platform.release()))),
    )


def kernel_series(release: str) -> tuple[int, ...]:
    """(6, 12) for 6.12.48+deb13-amd64."""
    return tuple(map(int, re.findall(r"\d+", release)[:2]))


def timestamp_counter_mhz() -> int:
    """On x86 the kernel derives BogoMIPS from the counter; `cpu MHz` would follow the load instead."""
    return round(float(_field("/proc/cpuinfo", "bogomips") or 0) / 2)


def memory_mib(which: Literal["MemTotal", "MemAvailable"]) -> int:
    return int(_field("/proc/meminfo", which).split()[0]) // 1024


def memory_stalled_percent() -> float:
    """The share of the last 10 s in which all work waited for memory. 0 if the kernel does not count it."""
    with suppress(OSError):
        if found := re.search(r"full avg10=([\d.]+)", Path("/proc/pressure/memory").read_text()):
            return float(found[1])
    return 0


def _field(path: str, name: str) -> str:
    with Path(path).open() as lines:
        for line in lines:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return ""
