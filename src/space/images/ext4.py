"""Disk images made from directories, with no mount."""

from pathlib import Path

from space.linux.commands import run
from space.linux.jail import Jail
from space.model.limits import MIB


def make_ext4(
    tree: Path, target: Path, size_mib: int, *, read_only: bool = False, offset_mib: int = 0
) -> None:
    """Writes a filesystem with the content of `tree` to a part of the image that is still empty."""
    with target.open("ab") as image:
        image.truncate(max(image.tell(), (offset_mib + size_mib) * MIB))
    # Jailed, because a template's tree is its author's text.
    jail = Jail().host_programs().own_processes().options("--unshare-net")
    jail.read(tree, "/tree").write(target, "/image")
    mkfs = ["mkfs.ext4", "-q", "-F", "-b", "4096", "-m", "0", "-i", "8192", "-d", "/tree"]
    # A sparse file already reads as zeros.
    mkfs += ["-E", f"lazy_itable_init=1,lazy_journal_init=1,nodiscard,offset={offset_mib * MIB}"]
    mkfs += ["-O", "64bit,flex_bg,huge_file,dir_nlink,extra_isize,metadata_csum"]
    if read_only:
        mkfs += ["-O", "^has_journal"]
    run(jail.command([*mkfs, "/image", f"{size_mib}m"]), timeout_s=1800, name="mkfs.ext4")


def repair_ext4(device: Path) -> None:
    """Replays the journal, and checks the whole filesystem only if the kernel has met an error in it."""
    jail = Jail().host_programs().own_processes().options("--unshare-net").device(device, "/image")
    check = "e2fsck -y /image || [ $? -lt 4 ]"  # Below 4, all errors were repaired.
    run(jail.command(["sh", "-c", check]), timeout_s=1800, name="e2fsck")
