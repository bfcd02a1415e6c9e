"""A command's standard input."""

import asyncio
import os

from space.guest.waiting import wait_writable


class Input:
    def __init__(self, fd: int) -> None:
        os.set_blocking(fd, False)
        self._pipe = os.fdopen(fd, "wb", 0)
        self._turn = asyncio.Lock()

    async def write(self, data: bytes) -> None:
        """No data is the end. What the command no longer reads is dropped."""
        async with self._turn:
            rest = memoryview(data)
            try:
                while rest and not self._pipe.closed:
                    await wait_writable(self._pipe.fileno())
                    rest = rest[self._pipe.write(rest) or 0 :]
            except BrokenPipeError:
                self._pipe.close()
            if not data:
                self._pipe.close()

    def close(self) -> None:
        if not self._turn.locked():  # Otherwise the writer finds the pipe broken.
            self._pipe.close()
