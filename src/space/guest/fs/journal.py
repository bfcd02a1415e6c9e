"""Makes edits of one file take turns, and remembers them so that a repeated request is not applied again.

A journal is on the disk, hidden from the user. So it shares the fate of the files that it describes, through
a fork, a rollback or a restart. Its lock is its own, because a user's process may hold the edited file's.
"""

import fcntl
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from space.guest.file_limits import REMEMBERED_EDITS
from space.guest.fs.writing import as_root
from space.guest.process.spool import mount_hidden
from space.guest.protocol import CallError

DIRECTORY = Path("/dev/.space/edits")

# Files share them by name, so an edit that blocks holds up few others.
_JOURNALS = 32
_BEGUN, _FAILED = b"begun", b"failed"


@cache
def prepare() -> None:
    """The agent calls this before an edit, since two helpers could not do it at once."""
    try:
        mount_hidden(DIRECTORY, 0o700)
    except OSError as error:
        raise CallError("failed_precondition", f"the edit cannot be recorded: {error.strerror}") from None


class Journal:
    """Each line is a request's name and its state. The last one counts, and a number means done."""

    def __init__(self, fd: int, once: str) -> None:
        self._fd = fd
        self._once = once.encode()

    def earlier_result(self) -> int | None:
        """Returns the number of replacements, if this request has been applied before."""
        if not self._once:
            return None
        lines = os.pread(self._fd, os.fstat(self._fd).st_size, 0).split(b"\n")
        states = {name: state for name, _, state in (line.partition(b" ") for line in lines) if state}
        if len(lines) > 4 * REMEMBERED_EDITS:
            kept = list(states.items())[-REMEMBERED_EDITS:]
            os.ftruncate(self._fd, 0)
            os.write(self._fd, b"".join(b"\n%b %b" % each for each in kept))
        if (state := states.get(self._once, _FAILED)) == _FAILED:
            return None
        if not state.isdigit():
            message = "an earlier attempt at this edit was cut off; read the file to see whether it was made"
            raise CallError("conflict", message, reason="outcome_unknown")
        return int(state)

    def begin(self) -> None:
        """Call it before the file is replaced. It is durable, since the replacement will be."""
        if self._once:
            self._append(_BEGUN)
            os.fsync(self._fd)

    def end(self, replacements: int | None) -> None:
        """None means that the file was left as it was."""
        if self._once:
            self._append(_FAILED if replacements is None else b"%d" % replacements)

    def _append(self, state: bytes) -> None:
        # The separator comes first, so that a line which a full disk has cut short spoils no other.
        os.write(self._fd, b"\n%b %b" % (self._once, state))


@contextmanager
def open_journal(path: Path, once: str) -> Iterator[Journal]:
    """Waits until no other edit of that file is running."""
    with as_root():
        name = DIRECTORY / str(zlib.crc32(os.fsencode(path.name)) % _JOURNALS)
        fd = os.open(name, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield Journal(fd, once)
    finally:
        os.close(fd)
