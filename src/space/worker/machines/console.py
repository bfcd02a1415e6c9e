"""Keeps the last output of a VMM and its guest, to explain why the machine ended."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from space.guest.waiting import wait_readable
from space.model.text import printable

_TAIL_BYTES = 16 * 1024
_PIPE_BYTES = 64 * 1024


class Console:
    """Reads a named pipe, which holds a bounded amount, and which the next worker can open again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with suppress(FileExistsError):
            os.mkfifo(path, 0o600)
        self._fd = self.open()
        self._tail = b""

    def open(self) -> int:
        # For reading too, so that neither end ever finds the other gone.
        return os.open(self._path, os.O_RDWR | os.O_NONBLOCK)

    async def follow(self) -> None:
        while True:
            await wait_readable(self._fd)
            self._read()
            await asyncio.sleep(0.1)  # A guest that floods its console slows only itself.

    def explain(self) -> str | None:
        """Returns why the guest's kernel says that it stopped, if it does. A guest can lie about this."""
        for line in reversed(self._lines()):
            if "Kernel panic" in line:
                return f"the guest's kernel panicked: {printable(line.rpartition('not syncing: ')[2], 200)}"
            for words, meaning in (
                ("Power down", "powered off"),
                ("Restarting", "rebooted"),
                ("halted", "halted"),
            ):
                if "reboot: " in line and words in line:
                    return f"the guest {meaning}"
        return None

    def last_lines(self) -> str:
        return " | ".join(printable(line, 300) for line in self._lines()[-8:])

    def close(self) -> None:
        self._read()
        fd, self._fd = self._fd, -1
        if fd >= 0:
            os.close(fd)

    def _lines(self) -> list[str]:
        self._read()
        return [line for line in self._tail.decode(errors="replace").splitlines() if line.strip()]

    def _read(self) -> None:
        if self._fd >= 0:
            with suppress(BlockingIOError):
                self._tail = (self._tail + os.read(self._fd, _PIPE_BYTES))[-_TAIL_BYTES:]
