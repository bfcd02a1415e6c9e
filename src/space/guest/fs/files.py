"""Calls on single files and directories. `space.rpc.agent.files` documents their options.

A privileged call runs as root. Its request's `new_owner` is the uid and gid that get whatever it creates.
"""

import errno
import os
import stat
from contextlib import suppress
from itertools import islice
from pathlib import Path

from space.guest.accounts import find_account
from space.guest.fs import attributes
from space.guest.fs.entries import describe
from space.guest.fs.handlers import handles
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.writing import (
    Owner,
    errors_for,
    open_target,
    os_error,
    require_regular,
    sync_path,
    temporary_name,
)
from space.guest.protocol import MAX_LISTED_FILES, OK, CallError, FileOp, Message

_MAX_UNSIZED_BYTES = 64 * 1024 * 1024


@handles(FileOp.STAT)
def stat_path(request: Message, host: HostConnection) -> Message:
    return describe(Path(request["path"]).absolute(), request["with_details"])


@handles(FileOp.LIST)
def list_directory(request: Message, host: HostConnection) -> Message:
    entries: list[Message] = []

    def add(directory: Path, depth: int) -> None:
        with os.scandir(directory) as found:  # Reading all of a huge one would fill the guest's memory.
            names = sorted(entry.name for entry in islice(found, MAX_LISTED_FILES + 1))
        for name in names:
            if max(len(entries) + 1, len(names)) > MAX_LISTED_FILES:
                raise CallError("invalid_request", f"there are more than {MAX_LISTED_FILES} entries to list")
            path = directory / name
            with suppress(FileNotFoundError, PermissionError):
                entries.append(entry := describe(path, request["with_details"]))
                if depth > 1 and entry["file_type"] == "directory":
                    add(path, depth - 1)

    with host.heartbeats():
        add(Path(request["path"]).absolute(), request["depth"])
    host.reply(*entries)
    return OK


@handles(FileOp.READ)
def read(request: Message, host: HostConnection) -> Message:
    # Without O_NONBLOCK, opening a FIFO would never return.
    fd = os.open(request["path"], os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        _send_content(request, host, fd)
    except EOFError:
        raise CallError("conflict", "the file shrank while it was being read") from None
    finally:
        os.close(fd)
    return OK


@handles(FileOp.WRITE)
def write(request: Message, host: HostConnection) -> Message:
    if request["path"].endswith("/"):
        raise os_error(errno.EISDIR, request["path"])
    real_path, owner = Path(os.path.realpath(request["path"])), request["new_owner"]
    path = Path(request["path"]).absolute() if owner else real_path  # E2B reports the path as it was given.
    if request["parents"]:
        _make_parents(path, owner)

    def finish(fd: int) -> None:
        if request["mode"] is not None:
            os.fchmod(fd, request["mode"])
        prefix = request["attribute_prefix"]
        values = {prefix + name: text.encode() for name, text in request["attributes"].items()}
        attributes.write(fd, values, prefix)

    with open_target(real_path, owner) as target:
        if target.old and request["only_new"]:
            raise os_error(errno.EEXIST, path)
        if target.is_kernel_file and not request["root"]:
            target.set_value(host, finish)
        elif request["append"]:
            target.append(host, finish)
        else:
            target.replace(host, finish)
    return describe(path, request["with_details"])


@handles(FileOp.MAKE_DIRECTORY)
def make_directory(request: Message, host: HostConnection) -> Message:
    path, owner = Path(request["path"]), request["new_owner"]
    is_new = not path.is_dir()
    if owner and is_new and path.exists():
        raise CallError("invalid_request", f"{path.absolute()} exists, and is not a directory")
    if request["parents"] and not path.parent.exists():
        _make_parents(path, owner)
    path.mkdir(exist_ok=request["parents"] and not owner)
    if is_new:
        _set_owner(path, owner)
        if request["owner"]:
            account = find_account(request["owner"])
            os.chown(path, account.uid, account.gid)
        if request["mode"] is not None:
            path.chmod(request["mode"])
        sync_path(path)
        sync_path(path.parent)
    return describe(path.absolute(), True) if request["with_details"] else OK


@handles(FileOp.REMOVE)
def remove(request: Message, host: HostConnection) -> Message:
    path = Path(request["path"]).absolute()
    if not stat.S_ISDIR(path.lstat().st_mode):
        path.unlink()
    elif not request["recursive"]:
        path.rmdir()
    elif path.samefile("/"):
        raise CallError("invalid_request", "the root directory cannot be removed")
    else:
        import shutil

        with host.heartbeats():
            shutil.rmtree(path)
    sync_path(path.parent)
    return OK


@handles(FileOp.RENAME)
def rename(request: Message, host: HostConnection) -> Message:
    source, target = Path(request["path"]), Path(request["new_path"])
    if owner := request["new_owner"]:
        source.lstat()  # A missing source must fail before any directory is made.
        _make_parents(target, owner)
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:  # A move into a volume, or of a template's directory on an overlay.
            raise
        with host.heartbeats():
            _move_by_copying(source.absolute(), target.absolute())
    for directory in dict.fromkeys((target.parent, source.parent)):
        sync_path(directory)
    return describe(target.absolute(), True) if request["with_details"] else OK


@handles(FileOp.SET_PERMISSIONS)
def set_permissions(request: Message, host: HostConnection) -> Message:
    path, uid, gid = Path(request["path"]).absolute(), request["uid"], request["gid"]
    os.chown(path, -1 if uid is None else uid, -1 if gid is None else gid)
    if request["mode"] is not None:
        path.chmod(request["mode"])
    if path.is_file() or path.is_dir():  # Opening a device or a pipe has effects of its own.
        with host.heartbeats():
            sync_path(path)
    return describe(path, request["with_details"])


def _send_content(request: Message, host: HostConnection, fd: int) -> None:
    require_regular(request["path"], status := os.fstat(fd))
    # Files under /proc and /sys report a size of zero or one page, whatever they hold.
    content = _read_unsized(fd) if status.st_size in (0, os.sysconf("SC_PAGE_SIZE")) else None
    size = status.st_size if content is None else len(content)
    offset, max_length = request["offset"], request["length"]
    offset = max(size + offset, 0) if offset < 0 else min(offset, size)
    length = size - offset if max_length is None else min(max_length, size - offset)
    version = f"{status.st_ino:x}-{status.st_mtime_ns:x}-{size:x}"
    host.reply({"type": "content", "size": size, "offset": offset, "length": length, "version": version})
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


def _move_by_copying(source: Path, target: Path) -> None:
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
            copy.replace(target)
        os.sync()  # Or a crash could keep the source's removal and not the target's name.
    finally:
        if os.path.lexists(copy):
            run("rm", "-rf", copy)
    run("rm", "-rf", source)
