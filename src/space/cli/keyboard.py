"""This process's own input and terminal."""

import os
import select
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from space.cli import windows_streams
from space.model.errors import HostError

_CHUNK_BYTES = 512 * 1024


class TerminalClosed(Exception):
    pass


class Escape:
    """ssh's escape sequences: at the start of a line, `~.` hangs up and `~~` is one `~`."""

    def __init__(self) -> None:
        self._is_at_start = True
        self._is_escaped = False

    def filter(self, typed: bytes) -> bytes:
        kept = bytearray()
        for byte in typed:
            was_escaped, self._is_escaped = self._is_escaped, self._is_at_start and byte == ord("~")
            self._is_at_start = byte in b"\r\n"
            if was_escaped and byte == ord("."):
                raise TerminalClosed
            if was_escaped and byte != ord("~"):
                kept += b"~"
            if not self._is_escaped:
                kept.append(byte)
        return bytes(kept)


def has_input() -> bool:
    if sys.platform == "win32":  # It has no background jobs, and cannot tell a pipe from NUL by its status.
        return True
    with suppress(OSError):
        if os.isatty(0):
            return os.tcgetpgrp(0) == os.getpgrp()  # Reading would stop a background job.
        return not os.path.samestat(os.fstat(0), os.stat(os.devnull))  # noqa: PTH116
    return False


def read() -> bytes:
    """Blocks until there is input. An error counts as the end of the input."""
    if sys.platform == "win32":
        return windows_streams.read(_CHUNK_BYTES)
    while True:
        try:
            select.select([0], [], [])  # Whoever shares the descriptor may have made it non-blocking.
            return os.read(0, _CHUNK_BYTES)
        except BlockingIOError:
            continue
        except OSError:
            return b""


def size() -> tuple[int, int]:
    """Returns the terminal's columns and rows."""
    for fd in (0, 1):
        with suppress(OSError):
            if all(found := os.get_terminal_size(fd)):
                return found.columns, found.lines
    return 80, 24


def require_raw_mode() -> None:
    if sys.platform == "win32":
        raise HostError(
            "on Windows, this command cannot connect your console to a sandbox's terminal",
            hint="Use `space ssh SANDBOX`.",
        )


@contextmanager
def raw(on_resize: Callable[[], object]) -> Iterator[None]:
    """Puts the terminal in raw mode, so that every key goes to the command, Ctrl-C too.

    `on_resize` runs in a signal handler.
    """
    if sys.platform == "win32":
        raise NotImplementedError  # See `require_raw_mode`.
    import termios
    import tty

    before = termios.tcgetattr(0)
    earlier_handler = signal.signal(signal.SIGWINCH, lambda *_: on_resize())
    tty.setraw(0, termios.TCSANOW)  # Which keeps what has been typed ahead.
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, earlier_handler)
        with suppress(termios.error):
            termios.tcsetattr(0, termios.TCSADRAIN, before)
