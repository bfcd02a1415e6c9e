"""Connects this process's input and output to an SSH server that it starts in a sandbox."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, Queue, SimpleQueue
from threading import Thread

from space.cli.lookup import open_http
from space.client import commands
from space.client.commands import Process
from space.client.transport import finish
from space.model.errors import FailedPrecondition, OperationFailed, SpaceError
from space.model.text import printable

SERVE = "/.space/ssh/serve"
_NOT_FOUND = 127
_READ_BYTES = 64 * 1024
_READS_IN_A_WRITE = 8
_MAX_LOG_BYTES = 2000
_HANG_UP_TIMEOUT_S = 10
_EXIT_TIMEOUT_S = 2
# Only the main thread runs signal handlers, and it is not woken if the kernel picks another for the signal.
_CHECK_SIGNALS_EVERY_S = 0.5


def relay(sandbox_id: str, login: str, user: str | None) -> None:
    with open_http() as http:
        starting = commands.start(
            http, sandbox_id, [SERVE, login], {"user": user, "stdin": True}, attached=True
        )
        _Relay(Process(finish(starting))).run()


class _Relay:
    """It ends the server by ending its input. A kill would also end what the user has left running."""

    def __init__(self, server: Process) -> None:
        self._server = server
        self._input: Queue[bytes] = Queue(2 * _READS_IN_A_WRITE)
        self._ended: SimpleQueue[Exception | None] = SimpleQueue()
        self._deadline: float | None = None

    def run(self) -> None:
        # ssh sends SIGHUP as it exits, when its last bytes may still be on their way.
        for number in signal.valid_signals():
            if getattr(number, "name", None) in ("SIGHUP", "SIGINT", "SIGTERM"):
                signal.signal(number, lambda *_: self._hang_up())
        for work in (self._read_input, self._send_input, self._pass_output):
            Thread(target=self._reporting, args=(work,), daemon=True).start()
        while self._deadline is None or time.monotonic() < self._deadline:
            with suppress(Empty):
                if error := self._ended.get(timeout=_CHECK_SIGNALS_EVERY_S):
                    raise error
                return

    def _hang_up(self) -> None:
        self._deadline = self._deadline or time.monotonic() + _HANG_UP_TIMEOUT_S

    def _reporting(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # noqa: BLE001
            # Once ssh has gone, the server may exit under a write, and nobody is left to tell.
            self._ended.put(None if self._deadline and isinstance(error, SpaceError) else error)

    def _read_input(self) -> None:
        with suppress(ConnectionError):
            while data := os.read(0, _READ_BYTES):
                self._input.put(data)
        self._hang_up()
        self._input.put(b"")

    def _send_input(self) -> None:
        """Each write is a round trip, so it takes all that has been read during the last."""
        while True:
            parts = [self._input.get()]
            while len(parts) < _READS_IN_A_WRITE and not self._input.empty():
                parts.append(self._input.get())
            try:
                self._server.write(b"".join(parts))
                if not parts[-1]:
                    self._server.close_stdin()
                    self._ended.put(None)
                    return
            except SpaceError:
                time.sleep(_EXIT_TIMEOUT_S)  # If the server has exited, its output says more.
                raise

    def _pass_output(self) -> None:
        log, has_answered = b"", False
        for output in self._server:
            if output.stream == "stderr":
                log = (log + output.data)[:_MAX_LOG_BYTES]
                continue
            has_answered, rest = True, memoryview(output.data)
            with suppress(ConnectionError):  # ssh has gone, and the input is about to end.
                while rest:
                    rest = rest[os.write(1, rest) :]
        code = self._server.wait().exit_code
        if code == _NOT_FOUND and not has_answered:
            raise FailedPrecondition(
                "the sandbox was started by an earlier release, which had no SSH server",
                hint="Run `space stop` and `space start` on it. Its files are kept, and its processes end.",
            )
        if code and (log or not has_answered):
            why = printable(log.decode(errors="replace").strip()) or f"exit code {code}"
            raise OperationFailed(f"the sandbox's SSH server failed: {why}")
        self._ended.put(None)
