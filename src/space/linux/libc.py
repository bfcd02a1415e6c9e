"""System calls that Python 3.11 lacks."""

import ctypes
import os
import struct
from pathlib import Path

CLONE_NEWNET, CLONE_NEWNS, CLONE_NEWIPC, CLONE_NEWPID = 0x40000000, 0x20000, 0x8000000, 0x20000000
CLONE_NEWUSER = 0x10000000
MS_RDONLY = 1
MS_NOSUID, MS_NODEV, MS_NOATIME, MS_BIND, MS_REC, MS_PRIVATE = 2, 4, 1024, 4096, 16384, 1 << 18
_MNT_DETACH = 2
# The same on every architecture. glibc has wrappers only from 2.36.
_OPEN_TREE, _MOVE_MOUNT, _MOUNT_SETATTR = 428, 429, 442
_AT_FDCWD, _AT_EMPTY_PATH, _AT_STATX_DONT_SYNC = -100, 0x1000, 0x4000
_STATX_INO_AND_SIZE = 0x300
_OPEN_TREE_CLONE, _MOVE_MOUNT_F_EMPTY_PATH, _MOUNT_ATTR_IDMAP = 1, 4, 0x100000
_ATTR_RDONLY, _ATTR_NOSUID, _ATTR_NODEV, _ATTR_NOEXEC, _ATTR_NOSYMFOLLOW = 1, 2, 4, 8, 0x200000
_PR_SET_DUMPABLE, _PR_SET_NO_NEW_PRIVS = 4, 38
_CAPABILITY_VERSION_3 = 0x20080522
_M_ARENA_MAX = -8
_FALLOC_FL_PUNCH_HOLE_AND_KEEP_SIZE = 3
_SYNC_FILE_RANGE_WRITE_AND_WAIT = 7

_libc = ctypes.CDLL(None, use_errno=True)


def loader() -> str:
    """The path of glibc's dynamic loader."""
    from space.linux.hardware import architecture  # Late: a share's server must not load pydantic.

    return {"x86_64": "/lib64/ld-linux-x86-64.so.2", "aarch64": "/lib/ld-linux-aarch64.so.1"}[architecture()]


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags))


def setns(fd: int, kind: int) -> None:
    _check(_libc.setns(fd, kind))


def mount(source: str, target: Path, kind: str, flags: int, options: str = "") -> None:
    arguments = (os.fsencode(source), bytes(target), kind.encode(), ctypes.c_ulong(flags), options.encode())
    _check(_libc.mount(*arguments), f"mount {kind or source}")


def unmount(target: Path) -> None:
    """Lazily unmounts `target` and all below it. Open files stay usable."""
    _check(_libc.umount2(bytes(target), _MNT_DETACH))


def bind_idmapped(point: Path, user_namespace: int) -> None:
    """Covers a mount with a copy in which each owner on the disk is that id of the namespace."""
    _check(tree := _libc.syscall(_OPEN_TREE, _AT_FDCWD, bytes(point), _OPEN_TREE_CLONE | os.O_CLOEXEC))
    try:
        change = struct.pack("4Q", _MOUNT_ATTR_IDMAP, 0, 0, user_namespace)
        _check(_libc.syscall(_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH, change, ctypes.c_size_t(len(change))))
        _check(_libc.syscall(_MOVE_MOUNT, tree, b"", _AT_FDCWD, bytes(point), _MOVE_MOUNT_F_EMPTY_PATH))
    finally:
        os.close(tree)


def confined_tree(directory: int, *, is_read_only: bool) -> int:
    """Returns a descriptor of a new mount of the directory alone, which is attached nowhere.

    It has none of the mounts below. In it no link is followed, no device opened and nothing run.
    """
    flags = _OPEN_TREE_CLONE | _AT_EMPTY_PATH | os.O_CLOEXEC
    _check(tree := _libc.syscall(_OPEN_TREE, directory, b"", flags), "open_tree")
    limits = _ATTR_NOSUID | _ATTR_NODEV | _ATTR_NOEXEC | _ATTR_NOSYMFOLLOW | (_ATTR_RDONLY * is_read_only)
    change = struct.pack("4Q", limits, 0, MS_PRIVATE, 0)
    try:
        _check(_libc.syscall(_MOUNT_SETATTR, tree, b"", _AT_EMPTY_PATH, change, ctypes.c_size_t(len(change))))
    except OSError:
        os.close(tree)
        raise
    return int(tree)


def drop_capabilities() -> None:
    """Gives up every capability for good, which a change of user does not do for uid 0."""
    _check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
    _check(_libc.capset(ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0)), bytes(24)))


def forbid_tracing() -> None:
    """Stops other processes of the same user from reading this one's memory, and disables core files."""
    _check(_libc.prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0))


def cached_size(path: Path) -> tuple[tuple[int, int], int]:
    """Returns a file's device and inode, and its size. It never waits for the server of a filesystem."""
    status = ctypes.create_string_buffer(256)
    _check(_libc.statx(_AT_FDCWD, bytes(path), _AT_STATX_DONT_SYNC, _STATX_INO_AND_SIZE, status), "statx")
    inode, size, major, minor = struct.unpack_from("=32xQQ88xII", status)
    return (os.makedev(major, minor), inode), size


def syncfs(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        _check(_libc.syncfs(fd))
    finally:
        os.close(fd)


def write_back(path: Path) -> None:
    """Writes out a file's cached data, and raises any error in that. Unlike fsync, it is not durable."""
    with path.open("rb", 0) as file:
        whole = ctypes.c_int64(0)
        _check(_libc.sync_file_range(file.fileno(), whole, whole, _SYNC_FILE_RANGE_WRITE_AND_WAIT))


def punch_hole(fd: int, offset: int, size: int) -> None:
    where = (ctypes.c_int64(offset), ctypes.c_int64(size))
    _check(_libc.fallocate(fd, _FALLOC_FL_PUNCH_HOLE_AND_KEEP_SIZE, *where), "fallocate")


def limit_arenas() -> None:
    """Limits malloc's arenas. Call it before threads start: glibc makes eight per core, and shrinks one."""
    _libc.mallopt(_M_ARENA_MAX, 2)


def trim_heap() -> None:
    """Gives freed memory back to the host."""
    _libc.malloc_trim(0)


def _check(result: int, call: str | None = None) -> None:
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), call)
