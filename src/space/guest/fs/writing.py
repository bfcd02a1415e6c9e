"""Writes that leave the old file or the new one, whether they are cut off or the sandbox crashes."""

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
from space.guest.protocol import MAX_DATA_BYTES, Refusal

# A file has one of these names until it is whole. A watch reports only its arrival.
NEW_PREFIX, REPLACING_PREFIX = ".space-new-", ".space-again-"
TEMPORARY_NAME = re.compile(f"({re.escape(NEW_PREFIX)}|{re.escape(REPLACING_PREFIX)})[0-9a-f]{{12,16}}")

_INHERITED = ("user.", "system.posix_acl_")
_SET_ID = stat.S_ISUID | stat.S_ISGID

Powers = Callable[[], AbstractContextManager[None]]


class Old(NamedTuple):
    """The file that is being written over."""

    status: os.stat_result
    attributes: dict[str, bytes]


class WriteTarget:
    """A file's place. It is held by its directory, so that no link can be swapped in on the way to it.

    That also makes room for a temporary name which would not fit in a path where the real one does.
    """

    def __init__(self, path: Path, directory: int) -> None:
        self._path = path
        self._directory = directory
        self._powers: Powers = nullcontext
        self.old: Old | None = None

    def examine(self) -> None:
        """Opens the old file, since a rename would not ask whether the user may write to it."""
        try:
            require_regular(self._path, os.stat(self._name, dir_fd=self._directory))
        except FileNotFoundError:
            return
        with self._opened(os.O_WRONLY) as fd:
            self.old = Old(status := os.fstat(fd), _attributes_of(fd))
        is_own = status.st_uid == os.getuid() and status.st_gid in (os.getgid(), *os.getgroups())
        if os.getuid() and not (is_own and os.access(".", os.W_OK, dir_fd=self._directory)):
            self._powers = _as_root  # The user may change the file, but could not put its like in its place.

    def replace(
        self, link: HostConnection, finish: Callable[[int], None], owner: tuple[int, int] | None = None
    ) -> None:
        """The new file is like the old, but for `owner` and what `finish` does to its descriptor."""
        with self._temporary() as (name, file):
            for part in link.parts():
                file.write(part)
            file.flush()
            with self._powers():
                self._inherit(file.fileno(), owner)
            finish(file.fileno())
            os.fsync(file.fileno())
            try:
                with self._powers():
                    os.replace(name, self._name, src_dir_fd=self._directory, dst_dir_fd=self._directory)
            except OSError as error:
                if error.errno != errno.EBUSY:
                    raise
                self._write_in_place(_parts_of(file), finish)  # It is a mount point.
        self._sync_directory()

    def append(self, link: HostConnection, finish: Callable[[int], None]) -> None:
        """In place, since others may have the file open; but only once all the data has come."""
        parts = link.parts()
        if len(start := _start_of(parts)) <= MAX_DATA_BYTES:
            self._append([start], finish)
            return
        with self._temporary() as (_, file):
            file.write(start)
            for part in parts:
                file.write(part)
            self._append(_parts_of(file), finish)

    def set_value(self, link: HostConnection, finish: Callable[[int], None]) -> None:
        """For a file of the kernel's, which takes its value in one write."""
        if len(value := _start_of(link.parts())) > MAX_DATA_BYTES:
            raise Refusal("invalid_request", f"a file of the kernel's takes at most {MAX_DATA_BYTES} bytes")
        self._write_in_place([value], finish)

    @property
    def is_kernels(self) -> bool:
        return bool(self.old) and self._path.parts[1] in ("proc", "sys")

    @property
    def _name(self) -> str:
        return self._path.name or "."

    def _inherit(self, fd: int, owner: tuple[int, int] | None) -> None:
        old_owner = (self.old.status.st_uid, self.old.status.st_gid) if self.old else None
        if new_owner := owner or old_owner:
            os.fchown(fd, *new_owner)
        attributes.write(fd, self.old.attributes if self.old else {})
        mode = stat.S_IMODE(self.old.status.st_mode) if self.old else 0o644
        # As after a write by another user, or a change of owner.
        os.fchmod(fd, mode if self._powers is nullcontext and new_owner == old_owner else mode & ~_SET_ID)

    def _append(self, parts: Iterable[bytes | bytearray], finish: Callable[[int], None]) -> None:
        with self._opened(os.O_WRONLY | os.O_APPEND | (0 if self.old else os.O_CREAT)) as fd:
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
            self._sync_directory()

    def _sync_directory(self) -> None:
        """Until then, a crash can take back the file's name."""
        try:
            fd = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self._directory)
        except PermissionError:  # The user may write there, but not list it.
            os.sync()
            return
        try:
            os.fsync(fd)
        finally:
            os.close(fd)

    def _write_in_place(self, parts: Iterable[bytes | bytearray], finish: Callable[[int], None]) -> None:
        with self._opened(os.O_WRONLY | os.O_TRUNC) as fd, os.fdopen(fd, "wb", closefd=False) as file:
            file.writelines(parts)
            file.flush()
            finish(fd)
            if not self.is_kernels:
                os.fsync(fd)

    @contextmanager
    def _opened(self, flags: int) -> Iterator[int]:
        fd = os.open(self._name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=self._directory)
        try:
            yield fd
        finally:
            os.close(fd)

    @contextmanager
    def _temporary(self) -> Iterator[tuple[str, BinaryIO]]:
        """Only its owner can read it. It loses its name after it is closed, which gVisor needs for a save."""
        name = temporary_name(bool(self.old))
        with self._powers():
            fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=self._directory)
        try:
            with os.fdopen(fd, "r+b") as file:
                yield name, file
        finally:
            with suppress(OSError), self._powers():
                os.unlink(name, dir_fd=self._directory)


@contextmanager
def target_at(path: Path) -> Iterator[WriteTarget]:
    """`path` has no links in it."""
    with naming(path):
        directory = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
        try:
            (target := WriteTarget(path, directory)).examine()
            yield target
        finally:
            os.close(directory)


@contextmanager
def naming(path: object) -> Iterator[None]:
    """So that an error speaks of this path, and not of a temporary one."""
    try:
        yield
    except OSError as error:
        if error.errno:
            raise os_error(error.errno, path) from None
        raise


def temporary_name(is_replacing: bool) -> str:
    return (REPLACING_PREFIX if is_replacing else NEW_PREFIX) + os.urandom(6).hex()


def os_error(number: int, path: object) -> OSError:
    return OSError(number, os.strerror(number), str(path))


def require_regular(path: object, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise os_error(errno.EISDIR, path)
    if not stat.S_ISREG(status.st_mode):
        raise Refusal("invalid_request", f"{path} is not a regular file")


@contextmanager
def _as_root() -> Iterator[None]:
    os.seteuid(0)
    try:
        yield
    finally:
        os.seteuid(os.getuid())


def _attributes_of(fd: int) -> dict[str, bytes]:
    """Not its capabilities, which any write removes."""
    return {name: value for name, value in attributes.read(fd).items() if name.startswith(_INHERITED)}


def _start_of(parts: Iterator[memoryview]) -> bytearray:
    """All of them, unless that is more than MAX_DATA_BYTES."""
    start = bytearray()
    for part in parts:
        start += part
        if len(start) > MAX_DATA_BYTES:
            break
    return start


def _parts_of(file: BinaryIO) -> Iterator[bytes]:
    file.seek(0)
    return iter(partial(file.read, MAX_DATA_BYTES), b"")
