"""What a command's descendants print after it has ended, in a plain file for each command.

They share the limits of `spool`. No export sees these files, and none is kept open.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from space.guest.process import spool
from space.guest.process.spool import Spools

MAX_ENDED = 512
DROPPED = b"\n[space: output was dropped here, at a limit or on a full disk]\n"


class BackgroundLogs:
    def __init__(self, spools: Spools, directory: Path | None = None) -> None:
        self.spools = spools
        self._directory = directory

    def path_of(self, process_id: str) -> Path:
        return self._mount() / f"{process_id}.log"

    def adopt_leftovers(self) -> None:
        """Keeps the logs of an earlier agent on this disk, which may tell why the sandbox stopped."""
        with suppress(OSError):
            if self._directory or spool.has_hidden(spool.BACKGROUND):
                for path in sorted(self._mount().iterdir(), key=lambda path: path.lstat().st_mtime_ns):
                    self.spools.used_bytes += (size := path.lstat().st_size)
                    self.mark_ended(path, size)

    def mark_ended(self, path: Path, size: int) -> None:
        """Lets a log be evicted. Its size is counted already."""
        self.spools.used_bytes -= self.spools.ended.pop(path, 0)  # Two commands with one id counted it twice.
        self.spools.ended[path] = size
        if len(self.spools.ended) > MAX_ENDED:
            self.spools.evict_oldest_log()

    def _mount(self) -> Path:
        self._directory = self._directory or spool.mount_hidden(spool.BACKGROUND, 0o755)
        return self._directory


class BackgroundLog:
    """One command's log. It never raises, though its user may empty the file and root may remove it."""

    def __init__(self, logs: BackgroundLogs, process_id: str, uid: int) -> None:
        self.closed_at: float | None = None
        """When its last writer ended."""
        self._logs = logs
        self._spools = logs.spools
        self._process_id = process_id
        self._uid = uid
        self._path: Path | None = None
        self._size = 0
        self._has_marked_gap = False
        self._has_gap = False

    def append(self, data: bytes) -> None:
        try:
            self._path = self._path or self._logs.path_of(self._process_id)
            # A template's start command has the same id after each boot, and so continues its old log.
            self._size += self._spools.ended.pop(self._path, 0)
            # The agent must not block on whatever root has put there.
            fd = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
            with os.fdopen(fd, "ab") as file:
                self._set_size((status := os.fstat(fd)).st_size)
                if status.st_uid != self._uid:
                    os.fchown(fd, self._uid, -1)
                fits = self._size + len(data) <= spool.MAX_COMMAND_BYTES
                fits = fits and self._spools.make_room(self._path, len(data))
                marker = DROPPED if (self._has_gap or not fits) and not self._has_marked_gap else b""
                self._set_size(self._size + file.write(marker + data if fits else marker))
            self._has_gap = self._has_marked_gap = not fits
        except OSError:
            self._has_gap = True

    def size_bytes(self) -> int:
        with suppress(OSError):
            return self._path.lstat().st_size if self._path else 0
        return 0

    def read(self, offset: int, size: int) -> bytes:
        with suppress(OSError):
            fd = os.open(self._path or "", os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
            try:
                return os.pread(fd, size, offset)
            finally:
                os.close(fd)
        return b""

    def close(self) -> None:
        """Called once the log has no writer left."""
        self.closed_at = time.time()
        if self._path:
            self._logs.mark_ended(self._path, self._size)

    def _set_size(self, size: int) -> None:
        self._spools.used_bytes += size - self._size
        self._size = size
