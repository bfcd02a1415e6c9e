"""Calls on single files and directories. `space.rpc.agent.files` documents their options.

A privileged call runs as root. Its `new_owner` is the uid and gid that get whatever it creates.
"""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from space.guest.accounts import find_account
from space.guest.fs.attributes import write as write_attributes
from space.guest.fs.entries import describe
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.registry import handles
from space.guest.fs.writing import (
    Owner,
    errors_for,
    open_target,
    os_error,
    rename_to_new,
    require_regular,
    sync_path,
    temporary_name,
)
from space.guest.protocol import OK, CallError, FileOp, Message

_MAX_UNSIZED_BYTES = 64 * 1024 * 1024


@handles(FileOp.STAT)
def stat_path(host: HostConnection, path: str, with_details: bool, **_: object) -> Message:
    return describe(Path(path).absolute(), with_details)


@handles(FileOp.READ)
def read(host: HostConnection, path: str, offset: int, length: int | None, **_: object) -> Message:
    # Without O_NONBLOCK, opening a FIFO would never return.
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        require_regular(path, status := os.fstat(fd))
        _send_content(host, fd, status, offset, length)
    except EOFError:
        raise CallError("conflict", "the file shrank while it was being read") from None
    finally:
        os.close(fd)
    return OK


@handles(FileOp.WRITE)
def write(
    host: HostConnection,
    path: str,
    new_owner: Owner | None,
    root: str | None,
    parents: bool,
    only_new: bool,
    append: bool,
    mode: int | None,
    attribute_prefix: str,
    attributes: dict[str, str],
    with_details: bool,
    writes_in_order: bool,
    **_: object,
) -> Message:
    if path.endswith("/"):
        raise os_error(errno.EISDIR, path)
    real_path = Path(os.path.realpath(path))
    reported = Path(path).absolute() if new_owner else real_path  # E2B reports the path as it was given.
    if parents:
        _make_parents(reported, new_owner)

    def finish(fd: int) -> None:
        if mode is not None:
            os.fchmod(fd, mode)
        values = {attribute_prefix + name: text.encode() for name, text in attributes.items()}
        write_attributes(fd, values, attribute_prefix)

    with open_target(real_path, new_owner) as target:
        if only_new and (target.old or Path(path).is_symlink()):
            raise os_error(errno.EEXIST, reported)
        if target.is_kernel_file and not root:
            target.set_value(host, finish)
        elif append:
            target.append(host, finish)
        else:
            target.replace(host, finish, writes_in_order, only_new)
    return describe(reported, with_details)


@handles(FileOp.MAKE_DIRECTORY)
def make_directory(
    host: HostConnection,
    path: str,
    new_owner: Owner | None,
    parents: bool,
    owner: str | None,
    mode: int | None,
    with_details: bool,
    **_: object,
) -> Message:
    directory = Path(path)
    is_new = not directory.is_dir()
    if new_owner and is_new and directory.exists():
        raise CallError("invalid_request", f"{directory.absolute()} exists, and is not a directory")
    if parents and not directory.parent.exists():
        _make_parents(directory, new_owner)
    directory.mkdir(exist_ok=parents and not new_owner)
    if is_new:
        _set_owner(directory, new_owner)
        if owner:
            account = find_account(owner)
            os.chown(directory, account.uid, account.gid)
        if mode is not None:
            directory.chmod(mode)
        sync_path(directory)
        sync_path(directory.parent)
    return describe(directory.absolute(), True) if with_details else OK


@handles(FileOp.REMOVE)
def remove(host: HostConnection, path: str, recursive: bool, **_: object) -> Message:
    target = Path(path).absolute()
    if not stat.S_ISDIR(target.lstat().st_mode):
        target.unlink()
    elif not recursive:
        target.rmdir()
    elif target.samefile("/"):
        raise CallError("invalid_request", "the root directory cannot be removed")
    else:
        import shutil

        with host.heartbeats():
            shutil.rmtree(target)
    sync_path(target.parent)
    return OK


@handles(FileOp.RENAME)
def rename(
    host: HostConnection,
    path: str,
    new_path: str,
    new_owner: Owner | None,
    with_details: bool,
    only_new: bool = False,
    **_: object,
) -> Message:
    source, target = Path(path), Path(new_path)
    move: Callable[[Path, Path], None] = rename_to_new if only_new else os.rename
    if new_owner:
        source.lstat()  # A missing source must fail before any directory is made.
        _make_parents(target, new_owner)
    try:
        move(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # A move into a volume, or of a template's directory on an overlay.
            raise
        with host.heartbeats():
            _move_by_copying(source.absolute(), target.absolute(), move)
    for directory in dict.fromkeys((target.parent, source.parent)):
        sync_path(directory)
    return describe(target.absolute(), True) if with_details else OK


@handles(FileOp.SET_PERMISSIONS)
def set_permissions(
    host: HostConnection,
    path: str,
    uid: int | None,
    gid: int | None,
    mode: int | None,
    with_details: bool,
    **_: object,
) -> Message:
    target = Path(path).absolute()
    os.chown(target, -1 if uid is None else uid, -1 if gid is None else gid)
    if mode is not None:
        target.chmod(mode)
    if target.is_file() or target.is_dir():  # Opening a device or a pipe has effects of its own.
        with host.heartbeats():
            sync_path(target)
    return describe(target, with_details)


def _send_content(
    host: HostConnection, fd: int, status: os.stat_result, offset: int, max_length: int | None
) -> None:
    # Files under /proc and /sys report a size of zero or one page, whatever they hold.
    content = _read_unsized(fd) if status.st_size in (0, os.sysconf("SC_PAGE_SIZE")) else None
    size = status.st_size if content is None else len(content)
    offset = max(size + offset, 0) if offset < 0 else min(offset, size)
    length = size - offset if max_length is None else min(max_length, size - offset)
    version = f"{status.st_ino:x}-{status.st_mtime_ns:x}-{size:x}"
    host.queue({"type": "content", "size": size, "offset": offset, "length": length, "version": version})
    if content is None:
        host.send_file(fd, offset, length)
    else:
        host.send(content[offset : offset + length])


def _read_unsized(fd: int) -> bytes:
    content = bytearray()
    while part := os.read(fd, 64 * 1024):
        content += part
        if len(content) > _MAX_UNSIZED_BYTES:
            raise CallError(
                "invalid_request", f"the file has no size, and exceeds {_MAX_UNSIZED_BYTES} bytes"
            )
    return bytes(content)


def _make_parents(path: Path, owner: Owner | None) -> None:
    if path.parent.is_dir():
        return
    missing = [parent for parent in reversed(path.parents) if not parent.exists()]
    if owner:
        for directory in missing:
            with suppress(FileExistsError):
                directory.mkdir()
                _set_owner(directory, owner)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
    for directory in missing:
        sync_path(directory.parent)


def _set_owner(path: Path, owner: Owner | None) -> None:
    if owner:
        with suppress(PermissionError):  # Directories under /proc and /sys keep their owner.
            os.chown(path, *owner)


def _move_by_copying(source: Path, target: Path, move: Callable[[Path, Path], None]) -> None:
    """Replaces the target only once the copy is complete, and removes the source last."""
    import subprocess

    def run(*argv: str | Path) -> None:
        done = subprocess.run(["/.space/bin/busybox", *argv], capture_output=True, errors="replace")
        if done.returncode:
            raise CallError("conflict", done.stderr.strip()[-300:].replace(copy.name, target.name))

    copy = target.parent / temporary_name(os.path.lexists(target) and not target.is_dir())
    try:
        run("cp", "-a", source, copy)
        os.sync()
        with errors_for(target):
            move(copy, target)
        os.sync()  # Or a crash could keep the source's removal and not the target's name.
    finally:
        if os.path.lexists(copy):
            run("rm", "-rf", copy)
    run("rm", "-rf", source)
