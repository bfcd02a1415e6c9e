"""What a command's descendants print after it has ended, in a plain file for each command.

They share the limits of `spool`. No export sees these files, and none is kept open.
"""

import os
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
        self._directory = self._directory or spool.mount_hidden(spool.BACKGROUND, 0o755)
        return self._directory / f"{process_id}.log"


class BackgroundLog:
    """One command's log. It never raises, though its user may empty the file and root may remove it."""

    def __init__(self, logs: BackgroundLogs, process_id: str, uid: int) -> None:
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

    def close(self) -> None:
        """Called once the log has no writer left."""
        if self._path:
            self._spools.ended.append(self._remove)
            if len(self._spools.ended) > MAX_ENDED:
                self._spools.ended.popleft()()

    def _remove(self) -> None:
        with suppress(OSError):
            if self._path:
                self._path.unlink()
        self._set_size(0)

    def _set_size(self, size: int) -> None:
        self._spools.used_bytes += size - self._size
        self._size = size
