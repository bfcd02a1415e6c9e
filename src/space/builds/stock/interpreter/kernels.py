"""A kernel's process, as the server sees it."""

import asyncio
import codecs
import json
import os
import signal
import subprocess
from contextlib import suppress
from threading import Thread

from .languages import Cell, Language
from .limits import INTERRUPT_WITHIN_S, MAX_LINE_BYTES, MIB
from .runs import Run, error

# The most that a pipe can be made to hold, so one read empties it.
_PIPE_BYTES = MIB
_STEP_S = 0.25


class Kernel:
    """Its pipes are always read, except while a cell's client lags. Output between cells is dropped."""

    def __init__(self, language: Language, cwd: str, *options: str) -> None:
        self.fate: str | None = None
        """Why it has ended, or is about to."""
        self.is_mourned = False
        """Whether a client knows that its state is lost."""
        self._language = language
        self._loop = asyncio.get_running_loop()
        self._idle = asyncio.Event()
        self._has_exited = False
        self._run: Run | None = None
        self._count = 0
        self._unsent = bytearray()
        self._line: bytearray | None = bytearray()
        self._deadline: asyncio.TimerHandle | None = None

        (cells, self._cells), *outward = (os.pipe() for _ in range(4))
        (self._events, events), (stdout_end, stdout), (stderr_end, stderr) = outward
        decoder = codecs.getincrementaldecoder("utf-8")
        self._streams = {
            stdout_end: ("stdout", decoder("replace")),
            stderr_end: ("stderr", decoder("replace")),
        }
        self._open = {self._events, *self._streams}
        try:
            self._process = subprocess.Popen(
                [*language.argv, *options, str(cells), str(events)],
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                pass_fds=(cells, events),
                start_new_session=True,
            )
        except OSError:
            _close(self._cells, *self._open)
            raise
        finally:
            _close(cells, events, stdout, stderr)
        for fd in (self._cells, *self._open):
            os.set_blocking(fd, False)
        self._last_words = ""
        self._listen()
        # Its children may hold the pipes open, so their end does not tell of its own.
        Thread(target=self._wait_exit, daemon=True).start()

    async def wait_idle(self) -> None:
        """Until it can take a cell, or has ended."""
        await self._idle.wait()

    def begin(self, cell: Cell) -> Run:
        self._idle.clear()
        self._count += 1
        self._run = Run(self._listen)
        self._run.add({"type": "number_of_executions", "execution_count": self._count})
        self._unsent += self._language.encode(cell)
        self._loop.add_writer(self._cells, self._feed)
        return self._run

    def interrupt(self) -> None:
        """Ends the running cell, and the kernel too if the cell takes no notice."""
        if not (run := self._run) or run.is_interrupted:
            return
        run.is_interrupted = True
        self._listen()
        if run.has_started:
            self._signal(signal.SIGINT)
        self._count_down(INTERRUPT_WITHIN_S)

    def kill(self, why: str) -> None:
        if not self.fate:
            self.fate = why
            self._idle.clear()
            self._signal(signal.SIGKILL)

    def _count_down(self, left_s: float) -> None:
        """In steps, since the clock leaps over a suspension, in which the cell has had no chance to end."""
        if left_s > 0:
            self._deadline = self._loop.call_later(_STEP_S, self._count_down, left_s - _STEP_S)
        else:
            self.kill(f"was killed, since a cell ignored an interrupt for {INTERRUPT_WITHIN_S} s")

    def _signal(self, number: int) -> None:
        if not self._has_exited:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _feed(self) -> None:
        try:
            del self._unsent[: os.write(self._cells, self._unsent)]
        except BlockingIOError:
            return
        except BrokenPipeError:
            self._unsent.clear()
        if not self._unsent:
            self._loop.remove_writer(self._cells)

    def _listen(self) -> None:
        for fd in self._open:
            self._loop.add_reader(fd, self._on_readable, fd)

    def _on_readable(self, fd: int) -> None:
        self._read(fd)
        if self._run and self._run.is_full and not self._run.is_interrupted:
            for each in self._open:
                self._loop.remove_reader(each)

    def _read(self, *fds: int) -> None:
        for fd in (fd for fd in fds if fd in self._open):
            try:
                data = os.read(fd, _PIPE_BYTES)
            except BlockingIOError:
                continue
            if not data:
                self._drop(fd)
            elif fd == self._events:
                self._split(data)
            elif self._run:
                stream, decoder = self._streams[fd]
                self._run.write(stream, decoder.decode(data))
            elif not self._count:
                self._last_words = (self._last_words + data.decode(errors="replace"))[-1000:]

    def _split(self, data: bytes) -> None:
        for index, part in enumerate(data.split(b"\n")):
            if index:
                self._on_line(self._line)
                self._line = bytearray()
            if self._line is not None:
                self._line += part
                if len(self._line) > MAX_LINE_BYTES:
                    self._line = None

    def _on_line(self, line: bytearray | None) -> None:
        run = self._run
        if line is None:
            if run:
                run.write("stderr", f"A result was left out: it is over {MAX_LINE_BYTES // MIB} MiB.\n")
            return
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):  # An interrupt can cut a line short.
            return
        self._read(*self._streams)  # What it printed before.
        match event:
            case {"type": "ready"} if not self.fate:
                self._idle.set()
            case {"type": "started"} if run:
                run.has_started = True
                if run.is_interrupted:
                    self._signal(signal.SIGINT)
            case {"type": "result"} if run:
                run.add(event, len(line))
            case {"type": "error"} if run:
                run.error = event
            case {"type": "done"} if not self.fate:
                self._finish()

    def _finish(self) -> None:
        if self._deadline:
            self._deadline.cancel()
        if self._run:
            for stream, decoder in self._streams.values():
                self._run.write(stream, decoder.decode(b"", final=True))
            self._run.end()
        self._run = None
        self._listen()
        self._idle.set()

    def _wait_exit(self) -> None:
        self._loop.call_soon_threadsafe(self._on_exit, self._process.wait())

    def _on_exit(self, code: int) -> None:
        self._signal(signal.SIGKILL)
        self._has_exited = True
        self.fate = self.fate or _fate_of(code)
        if not self._count:
            self._read(*self._streams)
            self.fate += f": {self._last_words.strip()}" * bool(self._last_words)
        self._read(self._events, *self._streams)
        if self._run:
            self._run.error = error("KernelDied", f"the kernel {self.fate}; the context's state is lost")
            self.is_mourned = self.is_mourned or not self._run.is_interrupted
        for fd in list(self._open):
            self._drop(fd)
        self._loop.remove_writer(self._cells)
        os.close(self._cells)
        self._finish()

    def _drop(self, fd: int) -> None:
        self._loop.remove_reader(fd)
        self._open.remove(fd)
        os.close(fd)


def _fate_of(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, most likely for want of memory"
    return f"was ended by signal {-code}" if code < 0 else f"exited with code {code}"


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)
