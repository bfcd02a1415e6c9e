"""The calls that mount a volume's working copy. Each copy has a filesystem of its own.

gVisor makes those itself. In a virtual machine they follow the root filesystem on its disk.
"""

import fcntl
import hashlib
import json
import os
import shutil
import stat
import struct
import time
from contextlib import suppress
from pathlib import Path

from space.guest.accounts import find_account
from space.guest.fs import attributes, mounts
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.members import ATTRIBUTE_LIST
from space.guest.fs.packing import shorten, walk
from space.guest.fs.registry import handles
from space.guest.protocol import OK, CallError, FileOp, Message, volume_directory

# From <linux/loop.h>.
_LOOP_CTL_GET_FREE, _LOOP_CONFIGURE, _LO_FLAGS_DIRECT_IO = 0x4C82, 0x4C0A, 16
_CLOCK_TICK_NS = 10**8
_LOOP_CONFIG = struct.Struct("II 24x QQ 12x I 240x")


@handles(FileOp.PREPARE_VOLUME)
def prepare_volume(
    host: HostConnection, index: int, offset_bytes: int, size_bytes: int, empties: bool, **_: object
) -> Message:
    """Mounts the working copy's filesystem, and reports whether it has been filled."""
    data = Path(volume_directory(index))
    if data.parent not in mounts.points():
        data.parent.mkdir(parents=True, exist_ok=True)
        mounts.mount(_attach_loop_device(offset_bytes, size_bytes), data.parent, "ext4", mounts.NOATIME)
    if empties:
        (data.parent / "filled").unlink(missing_ok=True)
        with host.heartbeats():
            for path in list(data.iterdir()) if data.exists() else ():
                shutil.rmtree(path) if stat.S_ISDIR(path.lstat().st_mode) else path.unlink()
    return {"type": "volume", "is_filled": (data.parent / "filled").exists()}


@handles(FileOp.MOUNT_VOLUME)
def mount_volume(
    host: HostConnection, index: int, path: str, owner: str, is_read_only: bool, **_: object
) -> Message:
    """A volume that has never been saved starts empty, and belongs to `owner`."""
    data, point = Path(volume_directory(index)), Path(path)
    if not data.exists():
        data.mkdir()
        account = find_account(owner)
        os.chown(data, account.uid, account.gid)
    (data.parent / "filled").touch()
    if (listing := data.with_name(ATTRIBUTE_LIST)).exists():
        with host.heartbeats():
            _record_attributes(listing, data)
        listing.unlink()
    point.mkdir(parents=True, exist_ok=True)
    if point.resolve() not in mounts.points():
        mounts.bind(data, point)
    elif not point.samefile(data):
        raise CallError("invalid_request", f"something else is mounted at {point}")
    if is_read_only:
        mounts.make_read_only(point)
    process = _find_process_beneath(point.resolve())
    return OK if process is None else {"type": "shadowed", "process": process}


@handles(FileOp.DIGEST_VOLUME)
def digest_volume(host: HostConnection, index: int, **_: object) -> Message:
    """Hashes the working copy's names, sizes and change times, and then syncs it to the disk."""
    digest, recent_ns = hashlib.sha256(), time.time_ns() - _CLOCK_TICK_NS
    with host.heartbeats():
        for path, name in walk(Path(volume_directory(index))):
            with suppress(FileNotFoundError):
                status = path.lstat()
                # Another change within the same tick would leave the time as it is.
                changed = status.st_ctime_ns if status.st_ctime_ns < recent_ns else recent_ns
                digest.update(b"%b\0%d %d\0" % (os.fsencode(name), changed, status.st_size))
        os.sync()
    return {"type": "digest", "digest": digest.hexdigest()}


def _record_attributes(listing: Path, data: Path) -> None:
    """Debian's gVisor cannot list the attributes that the host has set, so the agent needs its records."""
    with listing.open() as lines:
        for name, values in map(json.loads, lines):
            if own := {key: os.fsencode(value) for key, value in values.items() if key.startswith("user.")}:
                if attributes.read(path := shorten(data / name), may_have_record=False):
                    return
                with suppress(OSError):
                    attributes.write(path, own)


def _find_process_beneath(point: Path) -> str | None:
    """Names a process whose working directory or open file is hidden by the mount at `point`."""
    device = point.stat().st_dev
    for process in Path("/proc").glob("[0-9]*"):
        links = []
        with suppress(OSError):  # It has ended.
            links = [process / "cwd", *(process / "fd").iterdir()]
        for link in links if int(process.name) != os.getpid() else ():
            with suppress(OSError):
                if link.readlink().is_relative_to(point) and link.stat().st_dev != device:
                    name = (process / "comm").read_text(errors="replace").strip()
                    return f"{process.name} ({name[:64]})"
    return None


def _attach_loop_device(offset_bytes: int, size_bytes: int) -> str:
    if not Path("/dev/loop-control").exists():
        raise CallError("failed_precondition", "volumes need a guest kernel with loop devices")
    disk = next(path for path in Path("/dev").glob("vd?") if path.stat().st_rdev == Path("/").stat().st_dev)
    device = f"/dev/loop{fcntl.ioctl(os.open('/dev/loop-control', os.O_RDWR), _LOOP_CTL_GET_FREE)}"
    config = _LOOP_CONFIG.pack(os.open(disk, os.O_RDWR), 0, offset_bytes, size_bytes, _LO_FLAGS_DIRECT_IO)
    fcntl.ioctl(os.open(device, os.O_RDWR), _LOOP_CONFIGURE, config)
    return device
