"""Disk images made from directories, with no mount."""

from pathlib import Path

from space.linux.commands import run
from space.linux.jail import Jail
from space.model.limits import MIB


def make_ext4(
    tree: Path, target: Path, size_mib: int, *, read_only: bool = False, offset_mib: int = 0
) -> None:
    """With an offset, it goes after what the image already holds."""
    with target.open("r+b" if offset_mib else "xb") as image:
        image.truncate((offset_mib + size_mib) * MIB)
    # Jailed, because a template's tree is its author's text.
    jail = (
        Jail()
        .host_programs()
        .own_processes()
        .options("--unshare-net")
        .read(tree, "/tree")
        .write(target, "/image")
    )
    mkfs = [
        *("mkfs.ext4", "-q", "-F", "-b", "4096", "-m", "0", "-i", "8192", "-d", "/tree"),
        # A sparse file already reads as zeros.
        *("-E", f"lazy_itable_init=1,lazy_journal_init=1,nodiscard,offset={offset_mib * MIB}"),
        *("-O", "64bit,flex_bg,huge_file,dir_nlink,extra_isize,metadata_csum"),
        *(["-O", "^has_journal"] if read_only else []),
        *("/image", f"{size_mib}m"),
    ]
    run(jail.command(mkfs), timeout_s=1800, name="mkfs.ext4")
