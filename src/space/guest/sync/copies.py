"""Copies a batch of names from one side to the other, and never over a change that was not expected.

The stream has a line of JSON for each copy, in order: `[state, mode, modified_ns]`. For a file, the state is
only its kind, and pieces follow: each is a line with its length, and then that many bytes. The length 0 ends
the file. A sender that cannot go on puts the line `null` in place of a header or a length.
"""

import errno
import hashlib
import json
import os
import stat
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import IO, NamedTuple

from space.guest.sync import states
from space.guest.sync.directory import Directory, is_directory
from space.guest.sync.states import ABSENT, DIRECTORY, LINK, PROGRAM

MAX_COPIES = 1000
MAX_LIST_BYTES = 1024 * 1024
"""The copies in one batch, and their list as JSON."""
CHANGED = errno.EBUSY
"""The error number of a copy that was left out, because one of the two sides has changed since its scan.

It is the same number on every system.
"""

_PIECE_BYTES = 256 * 1024
_MAX_LINE_BYTES = 32 * 1024
_MAX_TIME_NS = 2**33 * 10**9
_GIVEN_UP = b"null\n"
# Windows has no `os.sync`, and macOS's may return before it has written anything.
_CAN_FLUSH_ALL = sys.platform == "linux"

# A parser yields how many bytes it needs, or None for a line, and is sent them.
_Parser = Generator[int | None, bytes, None]


class Copy(NamedTuple):
    path: str
    kind: str
    """What the sender's scan found."""
    expected: str = ABSENT
    """The state that the receiver's scan found."""
    moved_to: str = ""
    """For a removal: the name in the same directory under which it is to be kept instead."""


class DamagedStream(Exception):
    pass


class TooLarge(Exception):
    pass


class Sender:
    """Iterating yields the stream. Then `sent` has the state of each copy that is whole, by its index."""

    def __init__(self, top: Directory, copies: Sequence[Copy]) -> None:
        self.sent: dict[int, str] = {}
        self._top = top
        self._copies = copies

    def __iter__(self) -> Iterator[bytes]:
        self.sent, pending = {}, bytearray()
        for index, copy in enumerate(self._copies):
            try:
                for part in self._parts(index, copy):
                    pending += part
                    if len(pending) >= _PIECE_BYTES:
                        yield bytes(pending)
                        pending.clear()
            except OSError:  # The next scan tells what became of it.
                pending += _GIVEN_UP
        yield bytes(pending)

    def _parts(self, index: int, copy: Copy) -> Iterator[bytes]:
        if copy.kind == ABSENT:
            self.sent[index] = ABSENT
            yield line([ABSENT, 0, 0])
            return
        with self._top.parent_of(copy.path) as (directory, name):
            if not states.is_file(copy.kind):
                status = directory.status(name)
                if not status or not (state := states.state_of(directory, name, status)).startswith(
                    copy.kind
                ):
                    raise _changed()
                self.sent[index] = state
                yield line([state, status.st_mode, status.st_mtime_ns])
                return
            with directory.open_file(name) as file:
                status, digest = os.fstat(file.fileno()), hashlib.sha256()
                yield line([copy.kind, status.st_mode, status.st_mtime_ns])
                left = status.st_size  # A log may grow as fast as it is read.
                while piece := file.read(min(left, _PIECE_BYTES)):
                    digest.update(piece)
                    left -= len(piece)
                    yield line(len(piece)) + piece
        self.sent[index] = copy.kind + digest.hexdigest()
        yield line(0)


class Receiver:
    """Takes a stream from a sender that may be hostile. Only the receiver's own list says what it writes."""

    def __init__(
        self,
        top: Directory,
        copies: Sequence[Copy],
        owner: tuple[int, int] | None = None,
        max_bytes: int | None = None,
    ) -> None:
        self.applied: dict[int, str] = {}
        """The new state of each copy that was made, by its index."""
        self.failed: dict[int, int] = {}
        """The error number of each other one."""
        self.received_bytes = 0
        self._top = top
        self._owner = owner
        self._max_bytes = max_bytes
        self._buffer = bytearray()
        self._parser = self._receive_all(copies)
        self._needed = next(self._parser, 0)

    def feed(self, data: bytes | memoryview) -> None:
        self._buffer += data
        while self._buffer:
            if self._needed == 0:
                raise DamagedStream("it goes on after its end")
            size = self._needed or self._buffer.find(b"\n", 0, _MAX_LINE_BYTES) + 1
            if not size and len(self._buffer) >= _MAX_LINE_BYTES:
                raise DamagedStream("a line is too long")
            if not size or size > len(self._buffer):
                return
            part = bytes(self._buffer[:size])
            del self._buffer[:size]
            try:
                self._needed = self._parser.send(part)
            except StopIteration:
                self._needed = 0

    def finish(self) -> None:
        if self._needed != 0:
            raise DamagedStream("it was cut short")

    def close(self) -> None:
        """Removes the temporary file of a copy that is under way."""
        self._parser.close()

    def _receive_all(self, copies: Sequence[Copy]) -> _Parser:
        for index, copy in enumerate(copies):
            match _parsed((yield None)):
                case None:
                    self.failed[index] = CHANGED
                case [str(state), int(mode), int(at_ns)] if _fits(state, copy):
                    at_ns = max(0, min(at_ns, _MAX_TIME_NS))
                    yield from self._receive(index, copy, state, mode & 0o777, at_ns)
                case _:
                    raise DamagedStream("a header is not what was asked for")

    def _receive(self, index: int, copy: Copy, state: str, mode: int, at_ns: int) -> _Parser:
        digest, target, failure = hashlib.sha256(), None, None
        with ExitStack() as stack:
            try:
                target = _Target(stack, self._top, copy, self._owner)
                target.begin(state, mode)
            except OSError as error:
                failure = error
            while states.is_file(state) and (size := _parsed((yield None))) != 0:
                if size is None:
                    failure = _changed()
                    break
                self._count(size)
                assert isinstance(size, int)
                digest.update(piece := (yield size))
                try:
                    if target and not failure:
                        target.write(piece)
                except OSError as error:
                    failure = error
            try:
                if target and not failure:
                    target.finish(state, mode, at_ns)
                    self.applied[index] = state + digest.hexdigest() if states.is_file(state) else state
            except OSError as error:
                failure = error
        if failure:
            is_changed = failure.errno in (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR)
            self.failed[index] = CHANGED if is_changed else failure.errno or errno.EIO

    def _count(self, size: object) -> None:
        if type(size) is not int or not 0 < size <= _PIECE_BYTES:
            raise DamagedStream("a piece has no proper length")
        self.received_bytes += size
        if self._max_bytes is not None and self.received_bytes > self._max_bytes:
            raise TooLarge


class _Target:
    """One name on the receiver's side. Nothing that exists is opened for writing: it is renamed over."""

    def __init__(self, stack: ExitStack, top: Directory, copy: Copy, owner: tuple[int, int] | None) -> None:
        self._stack = stack
        self._copy = copy
        self._owner = owner
        self._directory, self._name = stack.enter_context(top.parent_of(copy.path))
        self._fd = self._directory.fd
        self._temporary = self._directory.at(states.temporary_name())
        self._file: IO[bytes] | None = None

    def begin(self, state: str, mode: int) -> None:
        if state.startswith(LINK):
            if os.name == "nt" and state[1:].replace("\\", "/").startswith(("//", "/?")):
                raise OSError(errno.EPERM, "merely making the link has Windows log in to another machine")
            os.symlink(state[1:].replace("/", os.sep), self._temporary, dir_fd=self._fd)
        elif states.is_file(state):
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
            # A file that replaces another is private until it gets that one's mode.
            mode = 0o600 if states.is_file(self._copy.expected) else _with_kind(mode | stat.S_IRUSR, state)
            self._file = os.fdopen(os.open(self._temporary, flags, mode, dir_fd=self._fd), "wb")
        else:
            return
        self._stack.callback(self._discard)

    def write(self, piece: bytes) -> None:
        assert self._file
        self._file.write(piece)

    def finish(self, state: str, mode: int, at_ns: int) -> None:
        old, path = self._directory.status(self._name), self._directory.at(self._name)
        if not states.same_content(states.state_of(self._directory, self._name, old), self._copy.expected):
            raise _changed()
        if self._file:
            self._complete_file(old, state, at_ns)
        if old and not is_directory(old) and not self._copy.moved_to:
            # As late as can be, since reading and syncing took time.
            if states.stamp_of(self._directory.status(self._name)) != states.stamp_of(old):
                raise _changed()
            if os.name == "nt" and stat.S_ISREG(old.st_mode):  # There a read-only file cannot be replaced.
                os.chmod(path, stat.S_IWRITE)  # noqa: PTH101
            if state in (ABSENT, DIRECTORY):
                os.unlink(path, dir_fd=self._fd)
        elif self._copy.moved_to:
            self._rename(path, self._directory.at(self._copy.moved_to))
        elif old:
            os.rmdir(path, dir_fd=self._fd)
        elif self._directory.status(self._name):
            raise _changed()
        if state == DIRECTORY:
            os.mkdir(path, mode | stat.S_IRWXU, dir_fd=self._fd)
        elif state != ABSENT:
            self._rename(self._temporary, path)
        if sys.platform != "win32" and self._owner and state in (DIRECTORY, LINK + state[1:]):
            with suppress(PermissionError):
                os.chown(path, *self._owner, dir_fd=self._fd, follow_symlinks=False)

    def _complete_file(self, old: os.stat_result | None, state: str, at_ns: int) -> None:
        assert self._file
        self._file.flush()
        fd = self._file.fileno()
        if old and stat.S_ISREG(old.st_mode):
            if sys.platform != "win32" and self._fd is not None:
                os.fchmod(fd, _with_kind(old.st_mode & 0o777, state))
            os.fsync(fd)  # Or a crash could leave neither the old content nor the new.
        elif not _CAN_FLUSH_ALL:
            os.fsync(fd)  # Which leaves only its name to `flush`.
        if sys.platform != "win32" and self._owner:
            with suppress(PermissionError):
                os.fchown(fd, *self._owner)
        if self._fd is not None:
            os.utime(fd, ns=(at_ns, at_ns))
        self._file.close()
        if self._fd is None:
            os.utime(self._temporary, ns=(at_ns, at_ns))

    def _rename(self, source: str, target: str) -> None:
        os.replace(source, target, src_dir_fd=self._fd, dst_dir_fd=self._fd)

    def _discard(self) -> None:
        with suppress(OSError):
            if self._file:
                self._file.close()
        with suppress(OSError):
            os.unlink(self._temporary, dir_fd=self._fd)


def flush(top: Directory, received: Sequence[Copy]) -> None:
    """Returns once what a receiver has made of these copies is on disk."""
    if sys.platform != "win32" and _CAN_FLUSH_ALL:
        os.sync()
        return
    for path in {copy.path.rpartition("/")[0]: copy.path for copy in received}.values():
        # It may have been removed since, and some filesystems cannot flush a directory.
        with suppress(OSError), top.parent_of(path) as (directory, _):
            directory.flush()


def line(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode() + b"\n"


def _parsed(text: bytes) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise DamagedStream("a line is not JSON") from None


def _fits(state: str, copy: Copy) -> bool:
    return state == copy.kind if copy.kind != LINK else state.startswith(LINK) and is_nameable(state[1:])


def is_proper(copy: Copy) -> bool:
    if not all(isinstance(each, str) for each in copy):
        return False
    return is_relative(copy.path) and (not copy.moved_to or is_relative(copy.moved_to, max_depth=1))


def is_relative(path: str, max_depth: int = states.MAX_DEPTH) -> bool:
    """Whether the path stays below a directory."""
    names = path.split("/")
    return is_nameable(path) and len(names) <= max_depth and not {"", ".", ".."} & set(names)


def is_nameable(text: str) -> bool:
    try:
        return bool(raw := os.fsencode(text)) and b"\0" not in raw
    except UnicodeEncodeError:
        return False


def _with_kind(mode: int, kind: str) -> int:
    if states.file_kind(mode) == kind:
        return mode
    return mode | stat.S_IXUSR | (mode & 0o044) >> 2 if kind == PROGRAM else mode & ~0o111


def _changed() -> OSError:
    return OSError(CHANGED, "it has changed")
