"""`space doctor` on Firecracker's advice for production hosts, with made-up /proc and /sys trees."""

import os
from pathlib import Path

import pytest

from space.host.doctor import kvm_host
from space.host.kvm_advice import Host

pytestmark = pytest.mark.usefixtures("requires_root")  # A sound host's directories belong to root.

CPU, KVM = "sys/devices/system/cpu", "sys/module/kvm/parameters"
FLAWS, RELEASE, SWAPS = f"{CPU}/vulnerabilities", "proc/sys/kernel/osrelease", "proc/swaps"
EDAC = "sys/devices/system/edac/mc/mc0/mc_name"
SWAP = "Filename\tType\tSize\tUsed\tPriority\n"
SERIAL = {"proc/consoles": "tty0   -WU (EC p  )  4:1\nttyS0   -W- (E  p a)  4:64\n"}
OLD = {RELEASE: "6.1.0-40-amd64"}
SOUND = {
    RELEASE: "6.12.48+deb13-amd64",
    SWAPS: SWAP,
    EDAC: "Skylake Socket#0 IMC#0",
    "proc/cpuinfo": "flags\t: fpu vmx",
    "proc/consoles": "tty0   -WU (EC p  )  4:1",
    "proc/sys/kernel/printk": "7\t4\t1\t7",
    "proc/mounts": "cgroup2 /sys/fs/cgroup cgroup2 rw,nosuid,nsdelegate 0 0",
    "sys/kernel/mm/ksm/run": "0",
    f"{CPU}/smt/active": "0",
    f"{FLAWS}/itlb_multihit": "Not affected",
    f"{FLAWS}/spectre_v2": "Mitigation: Enhanced / Automatic IBRS; IBPB: conditional; BHI: BHI_DIS_S",
    f"{KVM}/min_timer_period_us": "500",
    f"{KVM}/nx_huge_pages": "N",
}


def notes(root, changes, architecture="x86_64"):
    for name, text in (SOUND | changes).items():
        if text is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(f"{text}\n")
    findings = kvm_host(Host(root, architecture, Path("/srv/data/space")))
    assert {finding.level for finding in findings} in ({"ok"}, {"note"})
    return {finding.check: finding.text for finding in findings if finding.level == "note"}


@pytest.mark.parametrize(
    ("changes", "check", "words"),
    [
        ({f"{CPU}/smt/active": "1"}, "smt", "`nosmt`"),
        ({"sys/kernel/mm/ksm/run": "1"}, "ksm", "echo 2 >/sys/kernel/mm/ksm/run"),
        ({SWAPS: f"{SWAP}/dev/sda2 partition 9 0 -2"}, "swap", "in /dev/sda2; run `swapoff -a`"),
        ({SWAPS: f"{SWAP}/dev/zram0 partition 9 0 5\n/swap.img file 9 0 -2"}, "swap", "in /swap.img;"),
        (
            {SWAPS: f"{SWAP}/dev/dm-1 partition 9 0 -2", "sys/class/block/dm-1/dm/uuid": "LVM-x"},
            "swap",
            "/dev/dm-1",
        ),
        (
            {SWAPS: f"{SWAP}/dev/zram0 partition 9 0 5", "sys/class/block/zram0/backing_dev": "/dev/sda3"},
            "swap",
            "/dev/zram0",
        ),
        ({f"{FLAWS}/mds": "Vulnerable: Clear CPU buffers attempted, no microcode"}, "cpu", "to mds; update"),
        ({f"{FLAWS}/spectre_v2": "Mitigation: Retpolines; BHI: Vulnerable"}, "cpu", "spectre_v2"),
        ({f"{FLAWS}/l1tf": "Mitigation: PTE Inversion; VMX: vulnerable"}, "cpu", "l1tf"),
        ({f"{FLAWS}/old_microcode": "Vulnerable"}, "cpu", "intel-microcode"),
        ({EDAC: None}, "ecc", "use memory with ECC"),
        ({f"{KVM}/min_timer_period_us": "200"}, "kvm-pit", "min_timer_period_us=500"),
        (SERIAL, "console", "`quiet loglevel=1`"),
        (OLD, "kvm", "nx_huge_pages=never"),
        (
            OLD | {f"{FLAWS}/itlb_multihit": "KVM: Mitigation: Split huge pages"},
            "kvm",
            "remount,favordynmods",
        ),
        (
            OLD | {f"{FLAWS}/itlb_multihit": "KVM: Mitigation: Split huge pages", "proc/mounts": ""},
            "kvm",
            "cgroup_favordynmods=true",
        ),
    ],
)
def test_each_departure_has_one_note_with_its_cure(tmp_path, changes, check, words):
    found = notes(tmp_path, changes)
    assert list(found) == [check]
    assert words in found[check]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        dict.fromkeys(SOUND.keys() - {EDAC}),
        {"sys/kernel/mm/ksm/run": "2"},
        {SWAPS: f"{SWAP}/dev/zram0 partition 9 0 5", "sys/class/block/zram0/backing_dev": "none"},
        {SWAPS: f"{SWAP}/dev/dm-1 partition 9 0 -2", "sys/class/block/dm-1/dm/uuid": "CRYPT-PLAIN-swap"},
        {f"{FLAWS}/mds": "Mitigation: Clear CPU buffers; SMT vulnerable"},
        {EDAC: None, "proc/cpuinfo": "flags\t: fpu vmx hypervisor"},
        SERIAL | {"proc/sys/kernel/printk": "1\t4\t1\t7"},
        OLD | {f"{KVM}/nx_huge_pages": "never"},
        OLD | {"proc/mounts": "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0"},
        {RELEASE: "6.18.2"},
    ],
)
def test_a_sound_host_gets_no_note(tmp_path, changes):
    assert notes(tmp_path, changes) == {}


@pytest.mark.parametrize(("release", "checks"), [("6.1.0-40-arm64", ["counter"]), ("6.12.48-arm64", [])])
def test_arm_has_its_own_advice(tmp_path, release, checks):
    assert list(notes(tmp_path, {RELEASE: release}, "aarch64")) == checks


@pytest.mark.parametrize(
    ("uid", "gid", "mode", "is_open"),
    [
        (0, 0, 0o775, False),
        (0, 0, 0o1777, False),
        (0, 1000, 0o755, False),
        (1000, 0, 0o755, True),
        (0, 1000, 0o775, True),
        (0, 0, 0o757, True),
    ],
)
def test_only_root_may_write_above_the_jailer(tmp_path, uid, gid, mode, is_open):
    (parent := tmp_path / "srv/data").mkdir(parents=True)
    os.chown(parent, uid, gid)
    parent.chmod(mode)
    assert ("can change /srv/data," in notes(tmp_path, {}).get("jailer", "")) == is_open
