"""A command's standard input: a pipe, or a terminal."""

import asyncio
import fcntl
import os
import select
import struct
import termios

from space.guest.process.terminals import edits_a_line
from space.guest.protocol import CallError

_REMEMBERED_WRITERS = 64
_RETRY_AFTER_S = 0.01


class Stdin:
    def __init__(self, fd: int, is_terminal: bool) -> None:
        os.set_blocking(fd, False)
        self._file = os.fdopen(fd, "wb", 0)
        self._is_terminal = is_terminal
        self._lock = asyncio.Lock()
        self._may_write = asyncio.Event()
        self._written: dict[str, int] = {}

    def written_by(self, writer: str) -> int:
        """Returns the writer's byte count, so that it can reconnect without repeating or losing a byte."""
        self._written[writer] = self._written.pop(writer, 0)
        if len(self._written) > _REMEMBERED_WRITERS:
            del self._written[next(iter(self._written))]
        return self._written[writer]

    async def write(self, data: bytes, writer: str = "") -> None:
        """Empty data means EOF. Data that the command no longer reads is dropped."""
        async with self._lock:
            rest = memoryview(data or (b"\x04" if self._is_terminal else b""))
            has_waited = False
            try:
                while rest and not self._file.closed:
                    if size := self._file.write(rest):
                        rest, has_waited = rest[size:], False
                        self._written[writer] = self._written.get(writer, 0) + min(size, len(data))
                    elif not has_waited:
                        await self._wait_room()
                        has_waited = True
                    elif self._has_hung_up():
                        return
                    else:  # The agent outranks the workload, so it must not spin for it.
                        await asyncio.sleep(_RETRY_AFTER_S)
                        has_waited = False
            except OSError:
                self._file.close()
            if not data and not self._is_terminal:
                self._file.close()

    def resize(self, columns: int, rows: int) -> None:
        if not self._is_terminal:
            raise CallError("invalid_request", "the command has no terminal")
        if not self._file.closed:
            set_size(self._file.fileno(), columns, rows)

    def edits_a_line(self) -> bool:
        return self._is_terminal and not self._file.closed and edits_a_line(self._file.fileno())

    def close(self) -> None:
        """Also ends a write that waits, as for a background child that holds the pipe and never reads."""
        if not self._file.closed:
            asyncio.get_running_loop().remove_writer(self._file.fileno())
            self._file.close()
        self._may_write.set()

    async def _wait_room(self) -> None:
        loop = asyncio.get_running_loop()
        self._may_write.clear()
        loop.add_writer(self._file.fileno(), self._may_write.set)
        try:
            await self._may_write.wait()
        finally:
            if not self._file.closed:
                loop.remove_writer(self._file.fileno())

    def _has_hung_up(self) -> bool:
        """A full terminal that nobody has open reports no error to a writer."""
        (poller := select.poll()).register(self._file, select.POLLOUT)
        return any(events & (select.POLLHUP | select.POLLERR) for _, events in poller.poll(0))


def set_size(terminal_fd: int, columns: int, rows: int) -> None:
    fcntl.ioctl(terminal_fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
