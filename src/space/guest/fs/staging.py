"""Holds an archive's files under temporary names until all have come, so that a cut one changes nothing."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, takewhile
from pathlib import Path

from space.guest.fs.writing import NEW_PREFIX, REPLACING_PREFIX, naming, temporary_name

# In a deeper one, a temporary name may not fit in a path where the real one does.
_MAX_DIRECTORY_BYTES = 4096 - 32


class Staging:
    """Each temporary name follows from the real one, and they are kept as text: there may be millions."""

    def __init__(self) -> None:
        self._salt = os.urandom(8).hex()
        self._staged = bytearray()
        self._made: list[str] = []
        self._displaced: list[tuple[Path, Path]] = []

    def add(self, path: Path, is_replacing: bool) -> Path:
        """Where to make what is to become `path`. That is taken if the archive has had the name before."""
        self._staged += b"%d%b\0" % (is_replacing, bytes(path))
        return self._temporary(path, is_replacing)

    def find(self, path: Path) -> Path:
        """Where it is for now."""
        return next(filter(os.path.lexists, (self._temporary(path, each) for each in (False, True))), path)

    def make_directory(self, path: Path, displaces: bool = False) -> bool:
        """Whether it is new. A link to a directory will do, as /lib often is."""
        missing = list(takewhile(lambda each: not each.is_dir(), chain([path], path.parents)))
        is_new = False
        for each in reversed(missing):
            staged = self.find(each)
            if (staged != each or (displaces and each == path)) and os.path.lexists(each):
                self._displaced.append((each.rename(each.with_name(temporary_name(False))), each))
            if staged != each:  # The archive leads through a link of its own, or has the name twice.
                staged.rename(each) if staged.is_dir() else staged.unlink()
            if is_new := not each.is_dir():
                each.mkdir(exist_ok=True)
            self._made.append(str(each))
        return is_new

    def commit(self) -> None:
        os.sync()  # Once for all, where a sync of each file would take most of the time.
        for temporary, path in self._pairs():
            with naming(path), suppress(FileNotFoundError):  # It is listed twice, or was needed early.
                temporary.replace(path)
        for aside, _ in self._displaced:
            aside.unlink(missing_ok=True)
        os.sync()  # The names.

    def undo(self) -> None:
        for temporary, _ in self._pairs():
            with suppress(OSError):
                temporary.unlink()
        for path in map(Path, reversed(self._made)):
            with suppress(OSError):  # Another has put something there.
                path.unlink() if path.is_symlink() else path.rmdir()
        for aside, path in self._displaced:
            with suppress(OSError):
                aside.rename(path)

    def _temporary(self, path: Path, is_replacing: bool) -> Path:
        prefix = REPLACING_PREFIX if is_replacing else NEW_PREFIX
        directory, rest = path.parent, path.name
        while len(bytes(directory)) > _MAX_DIRECTORY_BYTES:
            directory, rest = directory.parent, f"{directory.name}/{rest}"
        return directory / f"{prefix}{hash(self._salt + rest) % 2**64:016x}"

    def _pairs(self) -> Iterator[tuple[Path, Path]]:
        start = 0
        while (end := self._staged.find(0, start)) >= 0:
            path = Path(os.fsdecode(bytes(self._staged[start + 1 : end])))
            yield self._temporary(path, self._staged.startswith(b"1", start)), path
            start = end + 1
