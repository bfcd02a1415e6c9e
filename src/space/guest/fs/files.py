"""Errands on single files and directories."""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from space.guest.accounts import find_account
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.writing import naming, os_error, require_regular, target_at, temporary_name
from space.guest.protocol import MAX_LISTED_FILES, OK, Message, Refusal, to_wire

_MAX_UNSIZED_BYTES = 64 * 1024 * 1024
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


def describe(request: Message, link: HostConnection) -> Message:
    return entry_of(Path(request["path"]).absolute())


def list_directory(request: Message, link: HostConnection) -> Message:
    return send_listing(request, link, entry_of)


def send_listing(request: Message, link: HostConnection, describe: Callable[[Path], Message]) -> Message:
    entries: list[Message] = []

    def add(directory: Path, depth: int) -> None:
        with os.scandir(directory) as found:  # Not all of a vast one, which would fill the guest's memory.
            names = sorted(entry.name for entry in islice(found, MAX_LISTED_FILES + 1))
        for name in names:
            if max(len(entries) + 1, len(names)) > MAX_LISTED_FILES:
                raise Refusal("invalid_request", f"there are more than {MAX_LISTED_FILES} entries to list")
            path = directory / name
            with suppress(FileNotFoundError, PermissionError):
                entries.append(entry := describe(path))
                if depth > 1 and entry["file_type"] == "directory":
                    add(path, depth - 1)

    with link.busy():
        add(Path(request["path"]).absolute(), request["depth"])
    link.tell_host(*entries)
    return OK


def read(request: Message, link: HostConnection) -> Message:
    """A negative offset counts from the end."""
    # Without waiting, or opening a FIFO would never return.
    fd = os.open(request["path"], os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        return _send_content(request, link, fd)
    finally:
        os.close(fd)


def _send_content(request: Message, link: HostConnection, fd: int) -> Message:
    require_regular(request["path"], status := os.fstat(fd))
    # The kernel's own files claim to hold nothing, or one page.
    content = _read_unsized(fd) if status.st_size in (0, os.sysconf("SC_PAGE_SIZE")) else None
    size = status.st_size if content is None else len(content)
    offset, most = request["offset"], request["length"]
    offset = max(size + offset, 0) if offset < 0 else min(offset, size)
    length = size - offset if most is None else min(most, size - offset)
    version = f"{status.st_ino:x}-{status.st_mtime_ns:x}-{size:x}"
    link.tell_host({"type": "content", "size": size, "offset": offset, "length": length, "version": version})
    if content is not None:
        link.send(content[offset : offset + length])
        return OK
    try:
        link.send_file(fd, offset, length)
    except EOFError:
        raise Refusal("conflict", "the file shrank while it was being read") from None
    return OK


def write(request: Message, link: HostConnection) -> Message:
    if request["path"].endswith("/"):
        raise os_error(errno.EISDIR, request["path"])
    path = Path(os.path.realpath(request["path"]))
    if request["parents"]:
        path.parent.mkdir(parents=True, exist_ok=True)

    def finish(fd: int) -> None:
        if request["mode"] is not None:
            os.fchmod(fd, request["mode"])

    with target_at(path) as target:
        if target.is_kernels:
            target.set_value(link, finish)
        elif request["append"]:
            target.append(link, finish)
        else:
            target.replace(link, finish)
    return entry_of(path)


def make_directory(request: Message, link: HostConnection) -> Message:
    """With an owner, that one gets it if it is new."""
    path = Path(request["path"])
    is_new = not path.is_dir()
    path.mkdir(parents=request["parents"], exist_ok=request["parents"])
    if is_new and request.get("owner"):
        owner = find_account(request["owner"])
        os.chown(path, owner.uid, owner.gid)
    return OK


def remove(request: Message, link: HostConnection) -> Message:
    path = Path(request["path"]).absolute()
    if not stat.S_ISDIR(path.lstat().st_mode):
        path.unlink()
    elif not request["recursive"]:
        path.rmdir()
    elif path.samefile("/"):
        raise Refusal("invalid_request", "the root directory cannot be removed")
    else:
        import shutil

        with link.busy():
            shutil.rmtree(path)
    return OK


def rename(request: Message, link: HostConnection) -> Message:
    try:
        Path(request["path"]).rename(request["new_path"])
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with link.busy():  # Into a volume, or a directory of the template's on an overlay.
            _move_by_copying(Path(request["path"]).absolute(), Path(request["new_path"]).absolute())
    return OK


def _move_by_copying(source: Path, target: Path) -> None:
    """The target is the old one until the copy is whole, and the source goes last."""
    import subprocess

    def run(*argv: str | Path) -> None:
        done = subprocess.run(["/.space/bin/busybox", *argv], capture_output=True, errors="replace")
        if done.returncode:
            raise Refusal("conflict", done.stderr.strip()[-300:].replace(copy.name, target.name))

    copy = target.parent / temporary_name(os.path.lexists(target) and not target.is_dir())
    try:
        run("cp", "-a", source, copy)
        os.sync()
        with naming(target):
            copy.replace(target)
        os.sync()  # Or a crash could keep the source's removal and not the target's name.
    finally:
        if os.path.lexists(copy):
            run("rm", "-rf", copy)
    run("rm", "-rf", source)


def _read_unsized(fd: int) -> bytes:
    content = bytearray()
    while part := os.read(fd, 64 * 1024):
        content += part
        if len(content) > _MAX_UNSIZED_BYTES:
            raise Refusal("invalid_request", f"the file has no size, and exceeds {_MAX_UNSIZED_BYTES} bytes")
    return bytes(content)


def entry_of(path: Path) -> Message:
    status = path.lstat()
    is_link = stat.S_ISLNK(status.st_mode)
    return {
        "type": "entry",
        "path": to_wire(str(path)),
        "file_type": _TYPES.get(stat.S_IFMT(status.st_mode), "other"),
        "size_bytes": status.st_size,
        "mode": stat.S_IMODE(status.st_mode),
        "modified_at": status.st_mtime,
        "owner_uid": status.st_uid,
        "owner_gid": status.st_gid,
        "link_count": status.st_nlink,
        "symlink_target": to_wire(os.readlink(path)) if is_link else None,  # noqa: PTH115
        "leads_to_directory": os.path.isdir(path) if is_link else stat.S_ISDIR(status.st_mode),  # noqa: PTH112
    }


CALLS: dict[str, Callable[[Message, HostConnection], Message]] = {
    call.__name__: call for call in (describe, list_directory, read, write, make_directory, remove, rename)
}
