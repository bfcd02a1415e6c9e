"""A build's log. Much of it is a guest's output, so only printable lines are kept."""

import asyncio
import re
import time
from contextlib import suppress
from typing import NoReturn

from space.control.services.builds import BuildService
from space.model import limits
from space.model.errors import Conflict, ServiceUnavailable
from space.model.text import printable

_WRITE_EVERY_S = 0.25
_HEARTBEAT_EVERY_S = 1
_MAX_LINE_BYTES = 4096
_COLOURS = re.compile(r"\x1b\[[0-9;?]{0,32}[A-Za-z]")


class BuildLog:
    def __init__(self, builds: BuildService, build_id: str) -> None:
        self._builds = builds
        self._build_id = build_id
        self._unwritten: list[str] = []
        self._unconfirmed = ""
        self._partial_line = b""
        self._bytes_left = limits.MAX_BUILD_LOG_BYTES
        self._sequence = 1

    def note(self, text: str) -> None:
        """Adds a line of the builder's own, which is kept even if the log is full."""
        self.add_output(b"\n")
        self._unwritten.append(printable(text, _MAX_LINE_BYTES) + "\n")

    @property
    def is_full(self) -> bool:
        return self._bytes_left <= 0

    def add_output(self, output: bytes) -> None:
        """Adds a command's output."""
        if self.is_full:
            return
        *lines, self._partial_line = re.split(rb"[\r\n]+", self._partial_line + output)
        if len(self._partial_line) > _MAX_LINE_BYTES:
            lines, self._partial_line = [*lines, self._partial_line], b""
        for line in filter(None, lines):
            text = _COLOURS.sub("", line.decode(errors="replace")).expandtabs()
            self._unwritten.append(f"  {printable(text, _MAX_LINE_BYTES)}\n")
            self._bytes_left -= len(self._unwritten[-1].encode())
        if self.is_full:
            self.note(
                f"The output exceeds {limits.MAX_BUILD_LOG_BYTES // limits.MIB} MiB; the rest is left out."
            )

    async def run(self) -> NoReturn:
        """Raises Conflict once the build has been canceled."""
        written_at = 0.0
        while True:
            await asyncio.sleep(_WRITE_EVERY_S)
            if self._unwritten or self._unconfirmed or time.monotonic() > written_at + _HEARTBEAT_EVERY_S:
                written_at = time.monotonic()
                with suppress(ServiceUnavailable):
                    if not await self.write():
                        raise Conflict("the build was canceled")

    async def write(self) -> bool:
        """Writes the buffered lines. Returns False if the build has been canceled."""
        # A write that failed may have been committed and read, and no follower reads an entry twice.
        # So it is repeated as it was, and later lines go in the next.
        if self._unconfirmed:
            await self._write_entry()
        self._unconfirmed, self._unwritten = "".join(self._unwritten), []
        return await self._write_entry()

    async def _write_entry(self) -> bool:
        is_running = await self._builds.append_log(self._build_id, self._sequence, self._unconfirmed)
        self._sequence += bool(self._unconfirmed)
        self._unconfirmed = ""
        return is_running
