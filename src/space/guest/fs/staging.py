"""Keeps an archive's files under temporary names until all have arrived, so a cut upload changes nothing."""

import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, takewhile
from pathlib import Path

from space.guest.fs.compressed_list import CompressedList
from space.guest.fs.writing import NEW_PREFIX, REPLACING_PREFIX, errors_for, temporary_name

# In a deeper one, a temporary name may not fit in a path where the real one does.
_MAX_DIRECTORY_BYTES = 4096 - 32


class Staging:
    """Temporary names derive from the real ones, so only those are kept."""

    def __init__(self) -> None:
        self._salt = os.urandom(8).hex()
        self._staged = CompressedList()
        self._created = CompressedList()
        self._displaced: list[tuple[Path, Path]] = []

    def add(self, path: Path, is_replacing: bool) -> Path:
        """Returns the temporary path for `path`. It exists already if the archive repeats a name."""
        self._staged.append((str(path), is_replacing))
        return self._temporary(path, is_replacing)

    def find(self, path: Path) -> Path:
        """Returns the temporary path if `path` is staged, or else `path`."""
        return next(
            filter(os.path.lexists, (self._temporary(path, False), self._temporary(path, True))), path
        )

    def make_directory(self, path: Path, displaces: bool = False) -> bool:
        """Returns whether the directory is new. A symlink to a directory counts, as /lib often is one."""
        missing = list(takewhile(lambda directory: not directory.is_dir(), chain([path], path.parents)))
        is_new = False
        for directory in reversed(missing):
            staged = self.find(directory)
            if (staged != directory or (displaces and directory == path)) and os.path.lexists(directory):
                self.displace(directory)
            if staged != directory:  # The archive leads through a link of its own, or has the name twice.
                staged.rename(directory) if staged.is_dir() else staged.unlink()
            if is_new := not directory.is_dir():
                directory.mkdir(exist_ok=True)
            self._created.append(str(directory))
        return is_new

    def displace(self, path: Path) -> None:
        """Moves it out of the way. A commit deletes it, with all that it holds."""
        self._displaced.append((path.rename(path.with_name(temporary_name(False))), path))

    def commit(self) -> None:
        """Syncs the files and gives them their names, which the caller must then sync."""
        os.sync()  # Once for all, where a sync of each file would take most of the time.
        for temporary, path in self._pairs():
            with errors_for(path), suppress(FileNotFoundError):  # It is listed twice, or was needed early.
                temporary.replace(path)
        for moved, _ in self._displaced:
            with suppress(FileNotFoundError):
                shutil.rmtree(moved) if stat.S_ISDIR(moved.lstat().st_mode) else moved.unlink()

    def undo(self) -> None:
        for temporary, _ in self._pairs():
            with suppress(OSError):
                temporary.unlink()
        for path in map(Path, reversed(self._created)):
            with suppress(OSError):  # Someone else has put a file there.
                path.unlink() if path.is_symlink() else path.rmdir()
        for moved, path in self._displaced:
            with suppress(OSError):
                moved.rename(path)

    def _temporary(self, path: Path, is_replacing: bool) -> Path:
        prefix = REPLACING_PREFIX if is_replacing else NEW_PREFIX
        directory, rest = path.parent, path.name
        while len(bytes(directory)) > _MAX_DIRECTORY_BYTES:
            directory, rest = directory.parent, f"{directory.name}/{rest}"
        return directory / f"{prefix}{hash(self._salt + rest) % 2**64:016x}"

    def _pairs(self) -> Iterator[tuple[Path, Path]]:
        for name, is_replacing in self._staged:
            yield self._temporary(path := Path(name), is_replacing), path
