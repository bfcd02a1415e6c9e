"""Writes that leave the old file or the new one, whether they are cut off or the sandbox crashes."""

import ctypes
import errno
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from space.guest.fs import attributes
from space.guest.fs.host_connection import HostConnection
from space.guest.protocol import MAX_DATA_BYTES, MAX_INLINE_BYTES, CallError

# A file has one of these names until it is complete. A watch reports only its final rename.
NEW_PREFIX, REPLACING_PREFIX = ".space-new-", ".space-again-"
TEMPORARY_NAME = re.compile(f"({re.escape(NEW_PREFIX)}|{re.escape(REPLACING_PREFIX)})[0-9a-f]{{12,16}}")

_INHERITED = ("user.", "system.posix_acl_")
_SET_ID = stat.S_ISUID | stat.S_ISGID
_AT_FDCWD, _RENAME_NOREPLACE = -100, 1
_libc = ctypes.CDLL(None, use_errno=True)

Owner = tuple[int, int]
Finish = Callable[[int], None]
"""Called with the descriptor of the written file, to set its mode and attributes."""


class OldFile(NamedTuple):
    status: os.stat_result
    attributes: dict[str, bytes]


class WriteTarget:
    """A file to write. It is addressed through its open directory, so no link can be swapped into its path.

    That also leaves room for a temporary name in a path that is near the length limit.
    """

    def __init__(self, path: Path, directory: int, owner: Owner | None) -> None:
        self._owner = owner
        self._path = path
        self._directory = directory
        self._privileges: Callable[[], AbstractContextManager[None]] = nullcontext
        self.old: OldFile | None = None
        self.is_replaced = False
        """Whether the old content is gone, even if an error followed."""

    def open_old(self) -> None:
        """Opens the old file for writing, since a rename would not check that permission."""
        try:
            require_regular(self._path, os.stat(self._name, dir_fd=self._directory))
        except FileNotFoundError:
            return
        with self._open(os.O_WRONLY) as fd:
            self.old = OldFile(status := os.fstat(fd), _inherited_attributes(fd))
        is_own = status.st_uid == os.getuid() and status.st_gid in (os.getgid(), *os.getgroups())
        if os.getuid() and not (is_own and os.access(".", os.W_OK, dir_fd=self._directory)):
            self._privileges = as_root  # The user may change the file, but could not create an equal one.

    def replace(
        self, host: HostConnection, finish: Finish, writes_in_order: bool = False, only_new: bool = False
    ) -> None:
        self.replace_with(host.parts(), finish, writes_in_order, only_new=only_new)

    def replace_with(
        self,
        parts: Iterable[bytes | memoryview],
        finish: Finish = lambda _: None,
        writes_in_order: bool = False,
        before_rename: Callable[[], None] = lambda: None,
        only_new: bool = False,
    ) -> None:
        """Replaces the file atomically. It keeps its mode, its attributes and, by default, its owner.

        With `writes_in_order`, the directory's sync covers the data too. A large file is synced first even
        so, or every other change to the disk would wait for its data. With `only_new`, it fails if a file has
        taken the name while the data arrived.
        """
        with self._open_temporary() as (name, file):
            file.writelines(parts)
            file.flush()
            with self._privileges():
                self._inherit(file.fileno())
            finish(file.fileno())
            if not writes_in_order or file.tell() > MAX_INLINE_BYTES:
                os.fsync(file.fileno())
            before_rename()
            try:
                with self._privileges():
                    if only_new:
                        rename_to_new(name, self._name, self._directory)
                    else:
                        os.replace(name, self._name, src_dir_fd=self._directory, dst_dir_fd=self._directory)
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
                self.is_replaced = True
                self._write_in_place(_read_parts(file), finish)  # It is a mount point.
            self.is_replaced = True
        sync_path(".", self._directory)

    def append(self, host: HostConnection, finish: Finish) -> None:
        """Appends in place, since others may have the file open, but only once all the data has arrived."""
        parts = host.parts()
        if len(head := _read_head(parts)) <= MAX_DATA_BYTES:
            self._append([head], finish)
            return
        with self._open_temporary() as (_, file):
            file.write(head)
            for part in parts:
                file.write(part)
            self._append(_read_parts(file), finish)

    def set_value(self, host: HostConnection, finish: Finish) -> None:
        """Writes a file under /proc or /sys, which takes its value in one write."""
        if len(value := _read_head(host.parts())) > MAX_DATA_BYTES:
            raise CallError("invalid_request", f"a file of the kernel's takes at most {MAX_DATA_BYTES} bytes")
        self._write_in_place([value], finish)

    @property
    def is_kernel_file(self) -> bool:
        return bool(self.old) and self._path.parts[1] in ("proc", "sys")

    @property
    def _name(self) -> str:
        return self._path.name or "."

    def _inherit(self, fd: int) -> None:
        old_owner = (self.old.status.st_uid, self.old.status.st_gid) if self.old else None
        if new_owner := self._owner or old_owner:
            os.fchown(fd, *new_owner)
        attributes.write(fd, self.old.attributes if self.old else {})
        mode = stat.S_IMODE(self.old.status.st_mode) if self.old else 0o644
        # The kernel also clears the set-id bits after another user's write, or a change of owner.
        os.fchmod(fd, mode if self._privileges is nullcontext and new_owner == old_owner else mode & ~_SET_ID)

    def _append(self, parts: Iterable[bytes | bytearray], finish: Finish) -> None:
        with self._open(os.O_WRONLY | os.O_APPEND | (0 if self.old else os.O_CREAT)) as fd:
            if self._owner and not self.old:
                os.fchown(fd, *self._owner)
            finish(fd)
            size, written = os.fstat(fd).st_size, 0
            try:
                for part in parts:
                    rest = memoryview(part)
                    while rest:
                        rest, written = rest[(count := os.write(fd, rest)) :], written + count
                os.fsync(fd)
            except OSError:
                if written and os.fstat(fd).st_size == size + written:  # Nobody else has added to it.
                    os.ftruncate(fd, size)
                raise
        if not self.old:
            sync_path(".", self._directory)

    def _write_in_place(self, parts: Iterable[bytes | bytearray], finish: Finish) -> None:
        with self._open(os.O_WRONLY | os.O_TRUNC) as fd, os.fdopen(fd, "wb", closefd=False) as file:
            file.writelines(parts)
            file.flush()
            finish(fd)
            if not self.is_kernel_file:
                os.fsync(fd)

    @contextmanager
    def _open(self, flags: int) -> Iterator[int]:
        fd = os.open(self._name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=self._directory)
        try:
            yield fd
        finally:
            os.close(fd)

    @contextmanager
    def _open_temporary(self) -> Iterator[tuple[str, BinaryIO]]:
        """Opens a private temporary file. It is closed before it is unlinked, or gVisor could not save."""
        name = temporary_name(bool(self.old))
        with self._privileges():
            fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._directory)
        try:
            with os.fdopen(fd, "r+b") as file:
                yield name, file
        finally:
            with suppress(OSError), self._privileges():
                os.unlink(name, dir_fd=self._directory)


@contextmanager
def open_target(path: Path, owner: Owner | None = None) -> Iterator[WriteTarget]:
    """`path` must have no symlinks in it."""
    with errors_for(path):
        directory = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
        try:
            (target := WriteTarget(path, directory, owner)).open_old()
            yield target
        finally:
            os.close(directory)


@contextmanager
def errors_for(path: object) -> Iterator[None]:
    """Makes an OSError name this path instead of a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno:
            raise os_error(error.errno, path) from None
        raise


def rename_to_new(source: Path | str, target: Path | str, dir_fd: int = _AT_FDCWD) -> None:
    """Renames, unless something has the name `target`."""
    with suppress(FileNotFoundError):
        os.lstat(target, dir_fd=dir_fd)
        raise os_error(errno.EEXIST, target)
    if not _libc.renameat2(dir_fd, os.fsencode(source), dir_fd, os.fsencode(target), _RENAME_NOREPLACE):
        return
    if (number := ctypes.get_errno()) != errno.EINVAL:
        raise OSError(number, os.strerror(number), str(source), None, str(target))
    # A shared filesystem has no such flag, so there the check above is the only one.
    os.rename(source, target, src_dir_fd=dir_fd, dst_dir_fd=dir_fd)


def sync_path(path: Path | str, dir_fd: int | None = None) -> None:
    """Makes a regular file, or a directory and the names in it, survive a crash."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=dir_fd)
    except OSError:  # The user may not read it, or the change itself has cut the path to it.
        os.sync()
        return
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Under /proc and /sys there is nothing to sync.
            raise
    finally:
        os.close(fd)


def temporary_name(is_replacing: bool) -> str:
    return (REPLACING_PREFIX if is_replacing else NEW_PREFIX) + os.urandom(6).hex()


def os_error(number: int, path: object) -> OSError:
    return OSError(number, os.strerror(number), str(path))


def require_regular(path: object, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise os_error(errno.EISDIR, path)
    if not stat.S_ISREG(status.st_mode):
        raise CallError("invalid_request", f"{path} is not a regular file")


@contextmanager
def as_root() -> Iterator[None]:
    os.seteuid(0)
    try:
        yield
    finally:
        os.seteuid(os.getuid())


def _inherited_attributes(fd: int) -> dict[str, bytes]:
    """Leaves out the file's capabilities, which any write removes."""
    return {name: value for name, value in attributes.read(fd).items() if name.startswith(_INHERITED)}


def _read_head(parts: Iterator[memoryview]) -> bytearray:
    """Joins the parts, stopping once they exceed MAX_DATA_BYTES."""
    head = bytearray()
    for part in parts:
        head += part
        if len(head) > MAX_DATA_BYTES:
            break
    return head


def _read_parts(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, MAX_DATA_BYTES), b"")
