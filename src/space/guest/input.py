"""A command's standard input: a pipe, or a terminal."""

import asyncio
import fcntl
import os
import struct
import termios

from space.guest.protocol import Refusal
from space.guest.waiting import wait_writable

_REMEMBERED_WRITERS = 64


class Input:
    def __init__(self, fd: int, is_terminal: bool) -> None:
        os.set_blocking(fd, False)
        self._file = os.fdopen(fd, "wb", 0)
        self._is_terminal = is_terminal
        self._turn = asyncio.Lock()
        self._written: dict[str, int] = {}

    def written_by(self, writer: str) -> int:
        """So that one who was cut off can go on, and neither repeat nor lose a byte."""
        self._written[writer] = self._written.pop(writer, 0)
        if len(self._written) > _REMEMBERED_WRITERS:
            del self._written[next(iter(self._written))]
        return self._written[writer]

    async def write(self, data: bytes, writer: str = "") -> None:
        """No data is the end. What the command no longer reads is dropped."""
        async with self._turn:
            rest = memoryview(data or (b"\x04" if self._is_terminal else b""))
            try:
                while rest and not self._file.closed:
                    if (size := self._file.write(rest)) is None:
                        await wait_writable(self._file.fileno())
                        continue
                    rest = rest[size:]
                    self._written[writer] = self._written.get(writer, 0) + min(size, len(data))
            except OSError:
                self._file.close()
            if not data and not self._is_terminal:
                self._file.close()

    def resize(self, columns: int, rows: int) -> None:
        if not self._is_terminal:
            raise Refusal("invalid_request", "the command has no terminal")
        if not self._file.closed:
            set_size(self._file.fileno(), columns, rows)

    def close(self) -> None:
        if not self._turn.locked():  # Otherwise the writer finds the pipe broken.
            self._file.close()


def set_size(terminal_fd: int, columns: int, rows: int) -> None:
    fcntl.ioctl(terminal_fd, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
