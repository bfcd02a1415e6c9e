"""Output that memory has no room for, in a file for each command.

The files lie on the disk beneath the mount at /.space, where no export sees them. None is kept open, since
gVisor cannot save a process that holds a removed file.
"""

import os
import struct
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

from space.guest.fs import mounts
from space.guest.protocol import FrameKind

MAX_COMMAND_BYTES = 1024**3
MAX_SANDBOX_BYTES = 4 * 1024**3
BLOCK_BYTES = 256 * 1024

BACKGROUND = Path("/.space/background")
"""Where `space.guest.process.background` shows its files. The system image has the empty directory."""

_DIRECTORY = Path("/dev/.space/output")
_RECORD = struct.Struct(">QBI")


class SpooledEvent(NamedTuple):
    event_id: int
    kind: FrameKind
    data: bytes


class Block(NamedTuple):
    """Consecutive events: the command's events from `start` up to `end`."""

    start: int
    end: int
    id_before: int
    last_id: int
    offset: int
    size: int
    bytes_before: int
    """How much output the command had written before these."""

    @property
    def bytes_after(self) -> int:
        return self.bytes_before + self.size - _RECORD.size * (self.end - self.start)


class Spools:
    """All the spools of one guest. Together they take at most half of its disk's free space."""

    def __init__(self, directory: Path | None = None) -> None:
        self.used_bytes = 0
        self.read: dict[Spool, None] = {}
        """Spools that were read to their end. They are evicted first, oldest first."""
        self.ended: dict[Path, int] = {}
        """The size of each background log that has no writer left. They are evicted next, oldest first."""
        self._directory = directory
        self._numbers = count()

    def new_path(self) -> Path:
        self._directory = self._directory or mount_hidden(_DIRECTORY, 0o700)
        return self._directory / str(next(self._numbers))

    def make_room(self, path: Path, size: int) -> bool:
        while not self._has_room(path, size):
            if self.read:
                next(iter(self.read)).remove()
            elif self.ended:
                self.evict_oldest_log()
            else:
                return False
        return True

    def evict_oldest_log(self) -> None:
        self.used_bytes -= self.ended.pop(path := next(iter(self.ended)))
        with suppress(OSError):
            path.unlink()

    def _has_room(self, path: Path, size: int) -> bool:
        disk = os.statvfs(path.parent)
        return self.used_bytes + size <= min(MAX_SANDBOX_BYTES, disk.f_bavail * disk.f_frsize - size)


class Spool:
    """One command's spool. It never raises: events that it cannot store or read back are just missing."""

    def __init__(self, spools: Spools) -> None:
        self._spools = spools
        self._path: Path | None = None
        self._blocks: list[Block] = []
        self._size = 0
        self._was_read = False

    def mark_read(self) -> None:
        self._was_read = True
        if self._size:
            self._spools.read[self] = None

    def add(self, start: int, id_before: int, bytes_before: int, events: list[SpooledEvent]) -> None:
        size = sum(_RECORD.size + len(event.data) for event in events)
        if self._size + size > MAX_COMMAND_BYTES:
            return
        with suppress(OSError):
            self._path = self._path or self._spools.new_path()
            if self._spools.make_room(self._path, size):
                self._write(self._path, events)
                end, last_id = start + len(events), events[-1].event_id
                self._index_block(Block(start, end, id_before, last_id, self._size, size, bytes_before))

    def block_from(self, position: int) -> Block | None:
        """Returns the block that has this event, or else the next block."""
        return self._block(bisect_right(self._blocks, position, key=lambda block: block.end))

    def block_after(self, event_id: int) -> Block | None:
        return self._block(bisect_right(self._blocks, event_id, key=lambda block: block.last_id))

    def blocks_beyond(self, output_bytes: int) -> list[Block]:
        return self._blocks[bisect_right(self._blocks, output_bytes, key=lambda block: block.bytes_after) :]

    def read(self, block: Block) -> list[SpooledEvent]:
        """Returns all of the block's events, or none."""
        events, at = [], 0
        with suppress(OSError, ValueError, struct.error), open(self._path or "", "rb") as file:  # noqa: PTH123
            file.seek(block.offset)
            records = file.read(block.size)
            while at < block.size:
                event_id, kind, size = _RECORD.unpack_from(records, at)
                at += _RECORD.size + size
                events.append(SpooledEvent(event_id, FrameKind(kind), records[at - size : at]))
            if at == len(records) and len(events) == block.end - block.start:
                return events
        return []

    def remove(self) -> None:
        with suppress(OSError):
            if self._path:
                self._path.unlink()
        self._spools.used_bytes -= self._size
        self._spools.read.pop(self, None)
        self._blocks, self._size = [], 0

    def _block(self, index: int) -> Block | None:
        return self._blocks[index] if index < len(self._blocks) else None

    def _write(self, path: Path, events: list[SpooledEvent]) -> None:
        records = (part for at, kind, data in events for part in (_RECORD.pack(at, kind, len(data)), data))
        rest, offset = memoryview(b"".join(records)), self._size  # Over whatever a failed write has left.
        fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            while rest:
                written = os.pwrite(fd, rest, offset)
                rest, offset = rest[written:], offset + written
        finally:
            os.close(fd)

    def _index_block(self, block: Block) -> None:
        self._size += block.size
        self._spools.used_bytes += block.size
        if self._was_read:
            self._spools.read[self] = None
        # Small ones are joined, or their list could outgrow the memory that they were to free.
        if self._blocks and (last := self._blocks[-1]).end == block.start and last.size < BLOCK_BYTES // 2:
            self._blocks[-1] = last._replace(
                end=block.end, last_id=block.last_id, size=last.size + block.size
            )
        else:
            self._blocks.append(block)


def mount_hidden(target: Path, mode: int) -> Path:
    """Bind-mounts the hidden directory of the same name at `target`, once."""
    target.mkdir(parents=True, exist_ok=True)
    if target not in mounts.points():
        with _hidden_directory() as hidden:
            (hidden / target.name).mkdir(mode, exist_ok=True)
            mounts.bind(hidden / target.name, target)
    return target


def has_hidden(target: Path) -> bool:
    """Whether any agent on this disk has called `mount_hidden` for `target`."""
    with _hidden_directory() as hidden:
        return (hidden / target.name).is_dir()


def remove_leftovers() -> None:
    """Removes the spools of an earlier agent on this disk, which nobody can read any more."""
    with suppress(OSError), _hidden_directory() as hidden:
        for path in (hidden / _DIRECTORY.name).iterdir():
            path.unlink()


@contextmanager
def _hidden_directory() -> Iterator[Path]:
    """Mounts the hidden directory only briefly, since that exposes the whole disk a second time."""
    (bare_root := _DIRECTORY.with_name("bare")).mkdir(parents=True, exist_ok=True)
    mounts.bind(Path("/"), bare_root)
    try:
        yield bare_root / ".space"
    finally:
        mounts.unmount(bare_root)
        bare_root.rmdir()
