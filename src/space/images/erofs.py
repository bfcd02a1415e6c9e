"""Read-only images of a template beside the system, for a guest that has no disks."""

from pathlib import Path

from space.linux.commands import run
from space.linux.jail import Jail

_MOUNT_POINTS = ("dev", "disk", "proc", "root", "sys", "tmp")


def make_erofs(template: Path, system: Path, target: Path) -> None:
    target.touch()
    # Jailed, because a template's tree is its author's text.
    jail = Jail().host_programs().own_processes().options("--unshare-net").scratch("/tmp")
    jail.read(template, "/tree/template").read(system, "/tree/.space").write(target, "/image")
    for name in _MOUNT_POINTS:
        jail.options("--dir", f"/tree/{name}")
    # gVisor maps only data that is not inline, and reads no extended attributes.
    run(
        jail.command(["mkfs.erofs", "-Enoinline_data", "-x-1", "/image", "/tree"]),
        timeout_s=1800,
        name="mkfs.erofs",
    )
