"""An open directory, below which no symbolic link is followed."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import BufferedReader
from typing import NamedTuple

_HAS_DESCRIPTORS = os.open in os.supports_dir_fd
_JUNCTION_TAG = 0xA0000003
_O_OBTAIN_DIR = 0x2000  # Lets Windows's C library open a directory. Python has no name for it.
_READ_FLAGS = sum(getattr(os, name, 0) for name in ("O_NOFOLLOW", "O_NONBLOCK", "O_NOCTTY", "O_BINARY"))
_DIRECTORY_FLAGS = _READ_FLAGS | getattr(os, "O_DIRECTORY", 0)


class Directory(NamedTuple):
    """Pass `at(name)` and `dir_fd=fd` to a call. Windows has no such descriptors, so there it is a path."""

    fd: int | None
    prefix: str = ""

    def at(self, name: str) -> str:
        return self.prefix + name

    def names(self) -> list[str]:
        return os.listdir(self.prefix if self.fd is None else self.fd)  # noqa: PTH208

    def status(self, name: str) -> os.stat_result | None:
        try:
            return os.stat(self.at(name), dir_fd=self.fd, follow_symlinks=False)
        except FileNotFoundError:
            return None

    @contextmanager
    def child(self, name: str) -> Iterator["Directory"]:
        if not _HAS_DESCRIPTORS:
            if not (status := self.status(name)) or not is_directory(status):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR))
            yield Directory(None, self.at(name) + os.sep)
            return
        fd = os.open(name, _DIRECTORY_FLAGS, dir_fd=self.fd)
        try:
            yield Directory(fd)
        finally:
            os.close(fd)

    @contextmanager
    def parent_of(self, path: str) -> Iterator[tuple["Directory", str]]:
        """Yields the directory that holds a relative path, and the path's last name."""
        *parents, last = path.split("/")
        with ExitStack() as stack:
            directory = self
            for name in parents:
                directory = stack.enter_context(directory.child(name))
            yield directory, last

    def flush(self) -> None:
        """Puts its names on disk."""
        if self.fd is not None:
            os.fsync(self.fd)
            return
        fd = os.open(self.prefix, os.O_RDWR | _O_OBTAIN_DIR)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)

    def open_file(self, name: str) -> BufferedReader:
        file = os.fdopen(os.open(self.at(name), _READ_FLAGS, dir_fd=self.fd), "rb")
        if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            file.close()
            raise FileNotFoundError(errno.ENOENT, "it is no longer a file")
        return file


@contextmanager
def opened(path: str) -> Iterator[Directory]:
    """Opens an absolute path that has no link in it. Another sync may have put one there since."""
    if not _HAS_DESCRIPTORS:
        with Directory(None).child(path) as directory:
            yield directory
        return
    # Unlike O_RDONLY, O_PATH needs no right to list the directories on the way.
    flags, above = getattr(os, "O_PATH", 0) | _DIRECTORY_FLAGS, os.open("/", os.O_RDONLY)
    try:
        for name in filter(None, path.split("/")):
            above, previous = os.open(name, flags, dir_fd=above), above
            os.close(previous)
        with Directory(above).child(".") as directory:
            yield directory
    finally:
        os.close(above)


def is_directory(status: os.stat_result) -> bool:
    """Windows calls a junction a directory, though it leads elsewhere."""
    return stat.S_ISDIR(status.st_mode) and getattr(status, "st_reparse_tag", 0) != _JUNCTION_TAG
