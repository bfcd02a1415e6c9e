"""Reads from a git repository what decides whether a file is ignored, besides its `.gitignore` files.

The formats are in git's manual, as gitformat-index and gitrepository-layout.
"""

import os
import re
import stat
import struct
from bisect import bisect_left
from functools import cached_property
from pathlib import Path

from space.guest.file_limits import MAX_GIT_INDEX_BYTES, MAX_IGNORE_FILE_BYTES
from space.guest.patterns.wildcards import PatternError

_HEADER = struct.Struct(">4sII")
_STATUS_BYTES = 40
_HAS_MORE_FLAGS = 0x40


class Repository:
    def __init__(self, worktree: Path) -> None:
        """In a submodule or a linked worktree, `.git` is a file that names the real directory."""
        self._own = _follow(worktree / ".git", b"gitdir: ") or worktree / ".git"
        self._common = _follow(self._own / "commondir", b"") or self._own
        self.exclude_file = self._common / "info/exclude"

    def tracks(self, path: str, is_directory: bool) -> bool:
        """Whether the index has the path, or anything below it. `path` has one character for each byte."""
        if self._first_from(path) == path:
            return True
        return is_directory and self._first_from(f"{path}/").startswith(f"{path}/")

    def _first_from(self, path: str) -> str:
        at = bisect_left(self._tracked, path)
        return self._tracked[at] if at < len(self._tracked) else ""

    @cached_property
    def _tracked(self) -> list[str]:
        if not (index := read_regular(path := self._own / "index", MAX_GIT_INDEX_BYTES)):
            return []
        config = read_regular(self._common / "config", MAX_IGNORE_FILE_BYTES)
        hash_bytes = 32 if re.search(rb"(?im)^[ \t]*objectformat\s*=\s*sha256", config) else 20
        try:
            return _parse_index(index, hash_bytes)
        except (ValueError, IndexError, struct.error):
            raise PatternError(f"{path} is damaged, or in a format that Space does not know") from None


def read_regular(path: Path, max_bytes: int) -> bytes:
    """What is missing, a link or no regular file counts as empty."""
    try:
        if not stat.S_ISREG((status := path.lstat()).st_mode):
            return b""
    except (FileNotFoundError, NotADirectoryError):
        return b""
    if status.st_size > max_bytes:
        raise PatternError(f"{path} is longer than {max_bytes} bytes")
    with path.open("rb") as file:
        return file.read(status.st_size)


def _follow(file: Path, prefix: bytes) -> Path | None:
    content = read_regular(file, MAX_IGNORE_FILE_BYTES).rstrip(b"\r\n")
    if not content or not content.startswith(prefix) or b"\0" in content:
        return None
    return file.parent / os.fsdecode(content.removeprefix(prefix))


def _parse_index(index: bytes, hash_bytes: int) -> list[str]:
    """Returns the paths, which git keeps sorted. Of a split index, it has only those that were added last."""
    signature, version, count = _HEADER.unpack_from(index)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    paths, path, at, room = [], b"", _HEADER.size, MAX_GIT_INDEX_BYTES
    for _ in range(count):
        flags_at = at + _STATUS_BYTES + hash_bytes
        start, kept = flags_at + (4 if index[flags_at] & _HAS_MORE_FLAGS else 2), 0
        if version == 4:  # A path begins as the previous one does, less a number of bytes.
            dropped, start = _read_number(index, start, len(path))
            kept = len(path) - dropped
        path = path[:kept] + index[start : (end := index.index(0, start))]
        at = end + 1 if version == 4 else at + (end - at) // 8 * 8 + 8
        if (room := room - len(path)) < 0:
            raise ValueError
        paths.append(path.decode("latin-1"))
    return paths


def _read_number(index: bytes, at: int, maximum: int) -> tuple[int, int]:
    number = index[at] & 0x7F
    while index[at] & 0x80 and number <= maximum:
        number = (number + 1) << 7 | index[at := at + 1] & 0x7F
    if number > maximum:
        raise ValueError
    return number, at + 1
