"""Copies a running command's output from its pipes to its log."""

import asyncio
import errno
import fcntl
import os
from contextlib import suppress

from space.guest.process.output import BURST_BYTES, MAX_BURSTING, OutputLog
from space.guest.protocol import MAX_CHUNK_BYTES, FrameKind

_MAX_PIPE_BYTES = 1024 * 1024
_BURST_IDLE_S = 1


class OutputPipe:
    """A pipe or a terminal. It stays in the event loop's poll set for as long as its log has room."""

    def __init__(self, fd: int, kind: FrameKind, log: OutputLog) -> None:
        self.fd = fd
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[None] = self._loop.create_future()
        """Done once it has no writer left, and its descriptor is closed."""
        self._kind = kind
        self._log = log
        self._stall: asyncio.Task[None] | None = None
        self._burst_timer: asyncio.TimerHandle | None = None
        self._was_busy = False
        os.set_blocking(fd, False)
        self._loop.add_reader(fd, self._on_readable)

    def detach(self) -> None:
        """Takes what the pipe holds now, whatever room the log has, and leaves it open."""
        self._stop()
        room = _MAX_PIPE_BYTES
        with suppress(BlockingIOError):
            while room > 0 and (data := read_pipe(self.fd)):
                self._log.append(self._kind, data)
                room -= len(data)

    def _on_readable(self) -> None:
        if not self._log.has_room:
            self._loop.remove_reader(self.fd)
            self._stall = self._loop.create_task(self._wait_room())
            return
        with suppress(BlockingIOError):
            if not self._copy():
                self._stop()
                os.close(self.fd)
                self.closed.set_result(None)

    async def _wait_room(self) -> None:
        await self._log.wait_room()
        self._stall = None
        self._loop.add_reader(self.fd, self._on_readable)

    def _copy(self) -> bool:
        """Returns False at EOF."""
        bursting, may_burst = self._log.outputs.bursting, self._log.outputs.allows_bursts
        data = read_pipe(self.fd, BURST_BYTES if may_burst and self._burst_timer else MAX_CHUNK_BYTES)
        for start in range(0, len(data), MAX_CHUNK_BYTES):
            self._log.append(self._kind, data[start : start + MAX_CHUNK_BYTES])
        self._was_busy = True
        if (
            len(data) == MAX_CHUNK_BYTES
            and may_burst
            and not self._burst_timer
            and len(bursting) < MAX_BURSTING
        ):
            bursting.add(self.fd)
            _resize(self.fd, BURST_BYTES)
            self._check_burst()
        return bool(data)

    def _check_burst(self) -> None:
        """A bursting pipe that goes quiet gives its slot to the next busy one."""
        if self._was_busy or self._stall:
            self._was_busy = False
            self._burst_timer = self._loop.call_later(_BURST_IDLE_S, self._check_burst)
        else:
            self._end_burst()
            _resize(self.fd, MAX_CHUNK_BYTES)

    def _end_burst(self) -> None:
        if self._burst_timer:
            self._burst_timer.cancel()
            self._burst_timer = None
            self._log.outputs.bursting.discard(self.fd)

    def _stop(self) -> None:
        self._loop.remove_reader(self.fd)
        if self._stall:
            self._stall.cancel()
        self._end_burst()


def read_pipe(fd: int, max_bytes: int = MAX_CHUNK_BYTES) -> bytes:
    try:
        return os.read(fd, max_bytes)
    except OSError as error:
        if error.errno != errno.EIO:  # A terminal reports EOF as EIO.
            raise
        return b""


def _resize(fd: int, size: int) -> None:
    """Does nothing if the writer has made the pipe larger, it holds more already, or it is a terminal."""
    with suppress(OSError):
        if fcntl.fcntl(fd, fcntl.F_GETPIPE_SZ) <= BURST_BYTES:
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, size)
