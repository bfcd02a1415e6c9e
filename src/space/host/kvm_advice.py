"""Checks this host against Firecracker's advice for production, its docs/prod-host-setup.md.

The jailer, seccomp, cgroups, rate limits and the filtering of traffic are Space's own work. This is the rest.
"""

import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from space.linux.hardware import Architecture, kernel_series

_VULNERABILITIES = "sys/devices/system/cpu/vulnerabilities"
_KVM = "sys/module/kvm/parameters"
_DEFAULT_TIMER_PERIOD_US = 200
_HIGHEST_QUIET_LOG_LEVEL = 4


@dataclass(frozen=True)
class Advice:
    check: str
    risk: str
    remedy: str


@dataclass(frozen=True)
class Host:
    root: Path
    """Holds `proc` and `sys`."""
    architecture: Architecture
    data_dir: Path

    def read(self, name: str) -> str:
        """Returns a file's text, or "" if the kernel lacks the feature."""
        with suppress(OSError):
            return (self.root / name).read_text(errors="replace").strip()
        return ""

    @property
    def kernel(self) -> tuple[int, ...]:
        return kernel_series(self.read("proc/sys/kernel/osrelease"))


def advice_for(host: Host) -> list[Advice]:
    checks = (_processor, _smt, _ksm, _swap, _ecc, _jail_paths, _timers, _arm_counter, _console, _slow_starts)
    return [advice for check in checks for advice in check(host)]


def _processor(host: Host) -> Iterator[Advice]:
    states = {
        path.name: host.read(f"{_VULNERABILITIES}/{path.name}")
        for path in sorted((host.root / _VULNERABILITIES).glob("*"))
    }
    # Also "Mitigation: ...; BHI: Vulnerable" and "VMX: vulnerable". SMT has a check of its own.
    exposed = [name for name, state in states.items() if re.search("(?i)(?<!SMT )vulnerable", state)]
    if exposed:
        yield Advice(
            "cpu",
            f"the kernel reports the processor as vulnerable to {', '.join(exposed)}",
            "update the kernel and the microcode (intel-microcode or amd64-microcode, or the firmware), "
            "take options such as `mitigations=off` off the kernel's command line, and reboot",
        )


def _smt(host: Host) -> Iterator[Advice]:
    if host.read("sys/devices/system/cpu/smt/active") == "1":
        yield Advice(
            "smt",
            "sandboxes on two threads of one core can spy on each other",
            "add `nosmt` to the kernel's command line and reboot, which halves the number of processors",
        )


def _ksm(host: Host) -> Iterator[Advice]:
    if host.read("sys/kernel/mm/ksm/run") == "1":
        yield Advice(
            "ksm",
            "the kernel merges equal pages, so a sandbox can learn what another has in memory",
            "run `echo 2 >/sys/kernel/mm/ksm/run`, and disable the service that starts it, such as ksmtuned",
        )


def _swap(host: Host) -> Iterator[Advice]:
    def is_safe(device: str) -> bool:
        block = f"sys/class/block/{device.removeprefix('/dev/')}"
        if device.startswith("/dev/zram"):
            return host.read(f"{block}/backing_dev") in ("", "none")
        return host.read(f"{block}/dm/uuid").startswith("CRYPT-")

    devices = [line.split()[0] for line in host.read("proc/swaps").splitlines()[1:]]
    if unsafe := [device for device in devices if not is_safe(device)]:
        yield Advice(
            "swap",
            f"guests' memory can be left behind in {', '.join(unsafe)}",
            "run `swapoff -a` and take swap out of /etc/fstab, unless the disk beneath it is encrypted",
        )


def _ecc(host: Host) -> Iterator[Advice]:
    is_virtual = "hypervisor" in host.read("proc/cpuinfo").split()  # It cannot see its memory's kind.
    if not is_virtual and not any(host.root.glob("sys/devices/system/edac/mc/mc[0-9]*")):
        yield Advice(
            "ecc",
            "the kernel sees no error-correcting memory, which helps against Rowhammer",
            "use memory with ECC and target row refresh; `dmidecode -t memory` says what is fitted",
        )


def _jail_paths(host: Host) -> Iterator[Advice]:
    """The jailer trusts its program and its root, and both are in the data directory."""
    for directory in (host.data_dir, *host.data_dir.parents):
        with suppress(FileNotFoundError):
            status = (host.root / directory.relative_to("/")).stat()
            is_shared = status.st_mode & stat.S_IWOTH or (status.st_mode & stat.S_IWGRP and status.st_gid)
            if status.st_uid or (is_shared and not status.st_mode & stat.S_ISVTX):
                yield Advice(
                    "jailer",
                    f"a user other than root can change {directory}, and so the programs that root runs",
                    "set SPACE_DATA_DIR to a place whose parents only root can write to",
                )
                return


def _timers(host: Host) -> Iterator[Advice]:
    period_us = host.read(f"{_KVM}/min_timer_period_us")
    if period_us and int(period_us) <= _DEFAULT_TIMER_PERIOD_US:
        yield Advice(
            "kvm-pit",
            f"a guest's timer may fire every {period_us} us, in a kernel thread outside its processor limit",
            "put `options kvm min_timer_period_us=500` in /etc/modprobe.d/kvm.conf and reboot",
        )


def _arm_counter(host: Host) -> Iterator[Advice]:
    if host.architecture == "aarch64" and host.kernel < (6, 4):
        yield Advice("counter", "guests can read the host's physical counter", "use Linux 6.4 or later")


def _console(host: Host) -> Iterator[Advice]:
    is_serial = re.search(r"(?m)^tty(S|AMA)\d", host.read("proc/consoles"))
    levels = host.read("proc/sys/kernel/printk").split()
    if is_serial and levels and int(levels[0]) > _HIGHEST_QUIET_LOG_LEVEL:
        yield Advice(
            "console",
            "the kernel logs to a serial console, which slows each start of a sandbox",
            "add `quiet loglevel=1` to the kernel's command line and reboot",
        )


def _slow_starts(host: Host) -> Iterator[Advice]:
    if host.architecture != "x86_64" or host.kernel != (6, 1):
        return
    mounts = host.read("proc/mounts")
    if "favordynmods" in mounts or host.read(f"{_KVM}/nx_huge_pages") == "never":
        return
    if host.read(f"{_VULNERABILITIES}/itlb_multihit") == "Not affected":
        remedy = "put `options kvm nx_huge_pages=never` in /etc/modprobe.d/kvm.conf and reboot"
    elif " /sys/fs/cgroup cgroup2 " in mounts:
        remedy = "run `mount -o remount,favordynmods /sys/fs/cgroup` at each boot"
    else:
        remedy = "add `cgroup_favordynmods=true` to the kernel's command line and reboot"
    yield Advice("kvm", "Linux 6.1 is slow to create each virtual machine", remedy)
