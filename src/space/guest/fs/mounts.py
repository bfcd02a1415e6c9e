"""The guest's mounts."""

import ctypes
import os
import re
from pathlib import Path

from space.guest.fs.writing import os_error

# From <sys/mount.h>.
NOSUID, NOATIME = 2, 1024
_RDONLY, _REMOUNT, _BIND = 1, 32, 4096
_DETACH = 2

_SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/.space")
_KERNEL_TYPES = (b"proc", b"sysfs", b"devtmpfs", b"devpts", b"cgroup", b"cgroup2")


def points() -> set[Path]:
    return set(_filesystem_types())


def system_points() -> set[Path]:
    """Returns the mount points that hold none of the user's files."""
    return {
        point
        for point, fs_type in _filesystem_types().items()
        if fs_type in _KERNEL_TYPES or any(map(point.is_relative_to, _SYSTEM_DIRECTORIES))
    }


def _filesystem_types() -> dict[Path, bytes]:
    lines = Path("/proc/self/mounts").read_bytes().split(b"\n")[:-1]
    return {
        Path(os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), point))): fs_type
        for _, point, fs_type, *_ in (line.split(b" ") for line in lines)
    }


def mount(source: str, target: Path, fs_type: str, flags: int, options: str = "") -> None:
    arguments = (os.fsencode(source), bytes(target), fs_type.encode(), ctypes.c_ulong(flags))
    if ctypes.CDLL(None, use_errno=True).mount(*arguments, options.encode() or None):
        raise os_error(ctypes.get_errno(), target)


def bind(source: Path, target: Path) -> None:
    """Binds without the mounts below the source."""
    mount(str(source), target, "", _BIND)


def make_read_only(target: Path) -> None:
    mount("", target, "", _BIND | _REMOUNT | _RDONLY)


def unmount(target: Path) -> None:
    if ctypes.CDLL(None, use_errno=True).umount2(bytes(target), _DETACH):
        raise os_error(ctypes.get_errno(), target)
