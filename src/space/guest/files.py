"""Errands on single files and directories."""

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from space.guest.accounts import find_account
from space.guest.link import Link
from space.guest.protocol import MAX_DATA_BYTES, MAX_LISTED_FILES, OK, Message, Refusal, to_wire

# A file has one of these names until it is whole. A watch reports only its arrival.
NEW_PREFIX, REPLACING_PREFIX = ".space-new-", ".space-again-"

_MAX_UNSIZED_BYTES = 64 * 1024 * 1024
_TYPES = {stat.S_IFREG: "file", stat.S_IFDIR: "directory", stat.S_IFLNK: "symlink"}


def describe(request: Message, link: Link) -> Message:
    return entry_of(Path(request["path"]).absolute())


def list_directory(request: Message, link: Link) -> Message:
    return send_listing(request, link, entry_of)


def send_listing(request: Message, link: Link, describe: Callable[[Path], Message]) -> Message:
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


def read(request: Message, link: Link) -> Message:
    """A negative offset counts from the end."""
    path = request["path"]
    # Without waiting, or opening a FIFO would never return.
    status = os.fstat(fd := os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY))
    require_regular(path, status)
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


def write(request: Message, link: Link) -> Message:
    if request["path"].endswith("/"):
        raise os_error(errno.EISDIR, request["path"])
    path = Path(os.path.realpath(request["path"]))
    if request["parents"]:
        path.parent.mkdir(parents=True, exist_ok=True)
    if status := path.stat() if path.exists() else None:
        require_regular(path, status)
        os.close(os.open(path, os.O_WRONLY))  # A rename would not ask whether the user may write to it.
    in_place = request["append"] or (status and not _can_replace(path, status))
    with path.open("ab" if request["append"] else "wb") if in_place else replacing(path) as file:
        if status and not in_place:
            os.fchown(file.fileno(), status.st_uid, status.st_gid)
        receive_into(file, link)
        if request["mode"] is not None:
            os.fchmod(file.fileno(), request["mode"])
        elif not in_place:
            os.fchmod(file.fileno(), stat.S_IMODE(status.st_mode) if status else 0o644)
    return entry_of(path)


def receive_into(file: BinaryIO, link: Link) -> None:
    link.tell_host(OK)
    buffer = memoryview(bytearray(MAX_DATA_BYTES))
    while size := link.readinto(buffer):
        file.write(buffer[:size])
    file.flush()


def make_directory(request: Message, link: Link) -> Message:
    """With an owner, that one gets it if it is new."""
    path = Path(request["path"])
    is_new = not path.is_dir()
    path.mkdir(parents=request["parents"], exist_ok=request["parents"])
    if is_new and request.get("owner"):
        owner = find_account(request["owner"])
        os.chown(path, owner.uid, owner.gid)
    return OK


def remove(request: Message, link: Link) -> Message:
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


def rename(request: Message, link: Link) -> Message:
    try:
        Path(request["path"]).rename(request["new_path"])
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # Into a volume, or a directory of the template's on an overlay. mv keeps owners and links.
        import subprocess

        with link.busy():
            argv = ["/.space/bin/busybox", "mv", "-T", "--", request["path"], request["new_path"]]
            moved = subprocess.run(argv, capture_output=True, errors="replace")
        if moved.returncode:
            raise Refusal("conflict", moved.stderr.strip()[-300:]) from None
    return OK


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes this name once it is whole. Until then only its owner can read it."""
    prefix = REPLACING_PREFIX if os.path.lexists(path) else NEW_PREFIX
    # From its directory, since the temporary name may not fit in a path where the real one does.
    temporary, at = prefix + os.urandom(6).hex(), os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        with os.fdopen(
            os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=at), "wb"
        ) as file:
            yield file
        os.replace(temporary, path.name, src_dir_fd=at, dst_dir_fd=at)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=at)
        if isinstance(error, OSError) and error.errno:
            raise os_error(error.errno, path) from None
        raise
    finally:
        os.close(at)


def os_error(number: int, path: object) -> OSError:
    return OSError(number, os.strerror(number), str(path))


def _can_replace(path: Path, status: os.stat_result) -> bool:
    """Not if that would give it another owner, nor where the kernel makes the files."""
    is_own = status.st_uid == os.getuid() and status.st_gid in (os.getgid(), *os.getgroups())
    is_kernels = path.parts[1] in ("proc", "sys")
    return (is_own or os.getuid() == 0) and os.access(path.parent, os.W_OK) and not is_kernels


def require_regular(path: object, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise os_error(errno.EISDIR, path)
    if not stat.S_ISREG(status.st_mode):
        raise Refusal("invalid_request", f"{path} is not a regular file")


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


CALLS: dict[str, Callable[[Message, Link], Message]] = {
    call.__name__: call for call in (describe, list_directory, read, write, make_directory, remove, rename)
}
