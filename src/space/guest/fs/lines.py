"""The call that reads a range of a file's lines."""

import time
from collections.abc import Iterator

from space.guest.file_limits import LINES_TIMEOUT_S, MAX_COUNTED_CHARS
from space.guest.fs import text
from space.guest.fs.host_connection import HostConnection
from space.guest.fs.registry import handles
from space.guest.protocol import OK, CallError, FileOp, Message


class Window:
    """Takes a file's lines in order, and keeps those that were asked for."""

    def __init__(self, start_line: int, limit: int, max_bytes: int) -> None:
        self.content = bytearray()
        """UTF-8, with LF after each line."""
        self.seen_lines = 0
        self.is_full = False
        """Whether a line has followed the last one that was kept."""
        self.is_truncated = self.is_cut = False
        self._first, self._end, self._max_bytes = start_line - 1, start_line - 1 + limit, max_bytes

    def add(self, block: str) -> None:
        number, self.seen_lines = self.seen_lines, self.seen_lines + block.count("\n")
        if self.is_full or self.seen_lines <= self._first:
            return
        for index, line in enumerate(block[:-1].split("\n"), number):
            if index >= self._first and not self._keep(index, line.encode(errors="replace")):
                self.is_full = True
                return

    def _keep(self, index: int, line: bytes) -> bool:
        if index >= self._end or self.is_cut:
            return False
        if len(self.content) + len(line) > self._max_bytes:
            self.is_truncated = True
            if self.content:
                return False
            line, self.is_cut = line[: self._max_bytes].decode(errors="ignore").encode(), True
        self.content += line + b"\n"
        return True


@handles(FileOp.READ_LINES)
def read_lines(
    host: HostConnection,
    path: str,
    start_line: int,
    limit: int,
    max_bytes: int,
    encoding: str | None,
    **_: object,
) -> Message:
    text.require_regular_path(path)
    window = Window(start_line, limit, max_bytes)
    with host.heartbeats():
        total = _fill(window, path, text.read_blocks(path, max_bytes, encoding))
    host.queue(
        {
            "type": "lines",
            "total_lines": total,
            "has_more": window.is_full,
            "is_truncated": window.is_truncated,
            "is_cut": window.is_cut,
        }
    )
    host.send(memoryview(window.content))
    return OK


def _fill(window: Window, path: str, blocks: Iterator[str | text.LongLine | None]) -> int | None:
    """Returns the number of the file's lines, unless too much of it follows the window."""
    deadline, counted_chars = time.monotonic() + LINES_TIMEOUT_S, 0
    for block in blocks:
        if block is not None:
            window.add(block if isinstance(block, str) else block.start + "\n")
        if window.is_full or window.is_cut:
            counted_chars += len(block) if isinstance(block, str) else text.BLOCK_BYTES
            if counted_chars > MAX_COUNTED_CHARS:
                window.is_full = True
                return None
        elif time.monotonic() > deadline:
            message = f"{path[-300:]} is too long to reach that line in {LINES_TIMEOUT_S} s; read it by bytes"
            raise CallError("invalid_request", message, reason="too_large")
    return window.seen_lines
