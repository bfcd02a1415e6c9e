"""The streams of one call to a shell. They are named pipes, since a running shell can only open a path."""

import asyncio
import os
from contextlib import ExitStack, suppress
from pathlib import Path

_WAKE_READERS_EVERY_S = 0.05


class Fifos:
    """The three descriptors are the caller's to close."""

    def __init__(self, prefix: Path, uid: int, has_stdin: bool) -> None:
        self._paths = {name: f"{prefix}.{name}" for name in ("in", "out", "err")}
        self._uid = uid
        self._timer: asyncio.TimerHandle | None = None
        # The shell's ends are held too, or a pipe would seem to have ended before the shell had opened it.
        with ExitStack() as held, ExitStack() as given:
            self.stdout_fd, _ = self._make("out", given, held)
            self.stderr_fd, self._notes_fd = self._make("err", given, held)
            self.stdin_fd = self._make("in", held, given)[1] if has_stdin else None
            given.pop_all()
            self._held = held.pop_all()
        self.input_path = self._paths["in"] if has_stdin else os.devnull
        self.redirections = f">{self._paths['out']} 2>{self._paths['err']}"

    def keep_input_openable(self) -> None:
        """After the input's end, opening the pipe or /dev/stdin waits for a writer. So one keeps coming."""
        if self.stdin_fd is not None:
            with suppress(OSError):
                os.close(os.open(self.input_path, os.O_WRONLY | os.O_NONBLOCK))
            self._timer = asyncio.get_running_loop().call_later(
                _WAKE_READERS_EVERY_S, self.keep_input_openable
            )

    def write_note(self, note: str) -> None:
        with suppress(OSError):
            os.write(self._notes_fd, f"space: {note}\n".encode())

    def release(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._held.close()

    def _make(self, name: str, reader: ExitStack, writer: ExitStack) -> tuple[int, int]:
        """The two stacks close the ends."""
        os.mkfifo(path := self._paths[name], 0o600)
        (reader if name == "in" else writer).callback(_remove, path)
        reader.callback(os.close, read_fd := os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        writer.callback(os.close, write_fd := os.open(path, os.O_WRONLY | os.O_NONBLOCK))
        if self._uid:
            os.fchown(read_fd, self._uid, -1)
        return read_fd, write_fd


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)  # noqa: PTH108
