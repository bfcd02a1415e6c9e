"""The read-only root in which a guest that has no disks begins: the system, and places to mount on."""

from pathlib import Path

from space.linux.commands import run
from space.linux.jail import Jail
from space.model.limits import MAX_HOST_MOUNTS, MAX_MOUNTS

_MOUNT_POINTS = (
    "dev",
    "docker",
    "proc",
    "root",
    "sys",
    "tmp",
    *(f"volume{index}" for index in range(MAX_MOUNTS)),
    *(f"host{index}" for index in range(MAX_HOST_MOUNTS)),
)
# So that every host makes the same image of the same system.
_REPRODUCIBLE = ("-T0", "-U00000000-0000-0000-0000-000000000000")


def make_erofs(system: Path, target: Path) -> None:
    target.touch()
    jail = Jail().host_programs().own_processes().scratch("/tmp")
    jail.read(system, "/tree/.space").write(target, "/image")
    for name in _MOUNT_POINTS:
        jail.options("--dir", f"/tree/{name}")
    # gVisor maps only data that is not inline, and reads no extended attributes.
    mkfs = ["mkfs.erofs", "-Enoinline_data", "-x-1", *_REPRODUCIBLE, "/image", "/tree"]
    run(jail.command(mkfs), timeout_s=300, name="mkfs.erofs")
