"""Makes a command in a sandbox behave like a local one: its streams, signals and exit code.

It uses threads, and only the parts of the SDK that it needs: importing asyncio and the rest would take longer
than most commands do.
"""

import os
import select
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from functools import partial
from queue import Empty, Queue, SimpleQueue
from threading import Lock, Thread, Timer

from space.cli import keyboard, windows_streams
from space.cli.lookup import open_http
from space.client import commands, sandboxes, signals
from space.client.commands import Process
from space.client.http import Http
from space.client.options import Argv, CommandOptions, SandboxOptions
from space.client.results import Result
from space.client.sync.location import is_synced
from space.client.transport import finish
from space.model.errors import NotFound, SpaceError
from space.model.text import printable

TIMED_OUT = 124

_NOT_FOUND = 127
_RELAYED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT")
_HANG_UP, _BROKEN_PIPE = signals.ON_LINUX["HUP"], signals.ON_LINUX["PIPE"]
_SLOW_START_S = 3
_MAX_DENIALS = 10
_HANG_UP_TIMEOUT_S = 2
_EXIT_TIMEOUT_S = 2
# Only the main thread runs signal handlers, and it is not woken if the kernel picks another for the signal.
_CHECK_SIGNALS_EVERY_S = 0.5

Work = Callable[[Process], None]


def in_fresh_sandbox(
    template: str | None, sandbox_options: SandboxOptions, argv: Argv, command_options: CommandOptions
) -> int:
    def run(http: Http, relay: Foreground, sandbox_id: str) -> int:
        code = relay.run(http, sandbox_id, argv, command_options)
        _print_denials(http, sandbox_id)
        return code

    def work(http: Http, relay: Foreground) -> int:
        sandbox_id = _create(http, template, sandbox_options)
        if is_synced(sandbox_id):
            from space.cli import syncing

            with syncing.until_deleted(http, sandbox_id):
                return run(http, relay, sandbox_id)
        try:
            return run(http, relay, sandbox_id)
        finally:
            with suppress(NotFound):
                finish(sandboxes.delete(http, sandbox_id))

    return _run_with_signals(work)


def in_sandbox(sandbox_id: str, argv: Argv, command_options: CommandOptions) -> int:
    def work(http: Http, relay: Foreground) -> int:
        with ExitStack() as stack:
            if is_synced(sandbox_id):
                from space.cli import syncing

                stack.enter_context(syncing.around_command(http, sandbox_id))
            return relay.run(http, sandbox_id, argv, command_options)

    return _run_with_signals(work)


class Interrupted(BaseException):
    """A signal that is not forwarded. As with KeyboardInterrupt, the SDK then undoes a create."""


class Foreground:
    """The first signal goes to the command, which may handle it. The second kills it; a third abandons it.

    The main thread only waits, so that signals are still passed on while a slow reader blocks the output.
    """

    def __init__(self) -> None:
        self.signals: list[int] = []
        self._has_begun = False
        self._has_ended = False
        self._resizing = Lock()
        # Unlike a Queue, it is safe to use in a signal handler.
        self._inbox: SimpleQueue[Work | Exception | None] = SimpleQueue()
        """For the main thread: work to start, a thread's failure, or None at the end of the output."""

    def on_signal(self, number: int, _: object) -> None:
        self.signals.append(number)
        if not self._has_begun or len(self.signals) > 2:
            raise Interrupted
        self._inbox.put(partial(_forward_signal, number=number, kill=len(self.signals) == 2))

    def run(self, http: Http, sandbox_id: str, argv: Argv, options: CommandOptions) -> int:
        self._has_begun = True
        starting = commands.start(http, sandbox_id, argv, options, attached=True, expects_input=False)
        process = Process(finish(starting))
        is_terminal = bool(options.get("pty") and options.get("stdin")) and os.isatty(0)
        self._inbox.put(self._pass_output)
        if options.get("stdin"):
            typed: Queue[bytes] = Queue(4096 if is_terminal else 1)
            self._inbox.put(lambda _: _read_input(typed, is_terminal))
            self._inbox.put(lambda process: self._send_input(process, typed, is_terminal))
        try:
            with keyboard.raw(lambda: self._inbox.put(self._resize)) if is_terminal else nullcontext():
                self._wait_end(process)
        except keyboard.TerminalClosed:
            self._start(partial(_forward_signal, number=_HANG_UP), process).join(_HANG_UP_TIMEOUT_S)
            return 128 + _HANG_UP
        except OSError as error:
            process.detach()
            process.kill()
            if isinstance(error, BrokenPipeError):
                return 128 + _BROKEN_PIPE
            raise
        code = _exit_code(process.wait(), options.get("timeout"))
        is_one_line = not isinstance(argv, str) and len(argv) == 1 and " " in str(argv[0])
        _print_note("to run a string under a shell, add -c", code == _NOT_FOUND and is_one_line)
        return code

    def _wait_end(self, process: Process) -> None:
        try:
            while True:
                with suppress(Empty):
                    if (received := self._inbox.get(timeout=_CHECK_SIGNALS_EVERY_S)) is None:
                        return
                    if isinstance(received, Exception):
                        raise received
                    self._start(received, process)
        finally:
            self._has_ended = True

    def _start(self, work: Work, process: Process) -> Thread:
        def run() -> None:
            try:
                work(process)
            except Exception as error:  # noqa: BLE001
                self._inbox.put(error)

        (thread := Thread(target=run, daemon=True)).start()
        return thread

    def _pass_output(self, process: Process) -> None:
        for output in process:
            if self._has_ended:
                return
            _write(1 if output.stream == "stdout" else 2, output.data)
        if not self._has_ended:
            self._inbox.put(None)

    def _send_input(self, process: Process, typed: Queue[bytes], is_terminal: bool) -> None:
        while True:
            try:
                if data := typed.get():
                    process.write(data)
                else:
                    process.close_stdin()
            except SpaceError as error:
                time.sleep(_EXIT_TIMEOUT_S)  # If it has exited, nothing was lost.
                if self._has_ended:
                    return
                if not is_terminal:
                    self._has_ended = True  # Or the exit that the kill causes could be reported first.
                    with suppress(SpaceError):
                        process.kill()
                    raise
                _write(2, f"\r\nspace: {printable(error.message)}\r\n".encode())

    def _resize(self, process: Process) -> None:
        with self._resizing, suppress(SpaceError):  # The lock keeps an older size from arriving last.
            process.resize(*keyboard.size())


def _run_with_signals(work: Callable[[Http, Foreground], int]) -> int:
    relay = Foreground()
    with open_http() as http, ExitStack() as handlers:
        try:
            for number in signals.to_handle(*_RELAYED):
                handlers.callback(signal.signal, number, signal.signal(number, relay.on_signal))
            return work(http, relay)
        except Interrupted:
            return 128 + relay.signals[-1]


def _create(http: Http, template: str | None, options: SandboxOptions) -> str:
    note = "the first sandbox of each template and size has to boot; later ones start at once"
    slow_notice = Timer(_SLOW_START_S, _print_note, (note, True))

    def on_build_log(line: str) -> None:
        slow_notice.cancel()
        print(line, file=sys.stderr, flush=True)

    def on_queued(message: str) -> None:
        slow_notice.cancel()
        _print_note(printable(message), True)

    sandboxes.ON_QUEUED.set(on_queued)
    options["metadata"] = {"made_by": "space run"}  # So that one left by a killed `run` can be found.
    options["on_build_log"] = on_build_log
    try:
        if sys.stderr.isatty():
            slow_notice.start()
        if options.get("host_mounts"):
            from space.client import host_mounts

            slow_notice.cancel()  # The time may go to the copy instead.
            return finish(host_mounts.create(http, template, options))
        return finish(sandboxes.create(http, template, options))
    finally:
        slow_notice.cancel()


def _forward_signal(process: Process, number: int, kill: bool = False) -> None:
    with suppress(SpaceError):  # It may have just exited.
        if kill:
            process.kill()
        else:
            process.signal(number)


def _read_input(typed: Queue[bytes], is_terminal: bool) -> None:
    escape = keyboard.Escape()
    while data := keyboard.read():
        if data := escape.filter(data) if is_terminal else data:
            typed.put(data)
    typed.put(b"")


def _print_denials(http: Http, sandbox_id: str) -> None:
    """Prints what the gateway denied, since most programs report only that a name did not resolve."""
    with suppress(SpaceError):
        query = [("sandbox_id", sandbox_id), ("decision", "deny")]
        if not (denied := finish(sandboxes.all_pages(http, "/v1/egress-events", query, 1000))):
            return
        import shlex

        from space.client.egress import EgressEvent

        notes: dict[str, None] = {}
        for event in map(EgressEvent.from_json, denied):
            target = event.name if event.name and event.port in (None, 80, 443) else event.destination
            # Quoted, since the guest chose it and the user may paste it.
            hint = f"; to allow it, add --allow {shlex.quote(target)}" if event.ground == "default" else ""
            notes[f"egress refused: {event.reason.partition('; add it')[0]}{hint}"] = None
        for note in list(notes)[:_MAX_DENIALS]:
            _print_note(printable(note), applies=True)
        _print_note(f"and more: see `space egress log {sandbox_id}`", len(notes) > _MAX_DENIALS)


def _write(fd: int, data: bytes) -> None:
    if sys.platform == "win32":
        windows_streams.write(fd, data)
        return
    rest = memoryview(data)
    while rest:
        select.select([], [fd], [])  # Whoever shares the descriptor may have made it non-blocking.
        with suppress(BlockingIOError):
            rest = rest[os.write(fd, rest) :]


def _exit_code(result: Result, timeout: float | str | None) -> int:
    _print_note("some output was lost while the connection was down", result.truncated)
    _print_note(
        "the command was killed: the sandbox ran out of memory (see --memory)",
        result.reason == "out_of_memory",
    )
    limit = f" after {timeout:g} s" if isinstance(timeout, float) else ""
    _print_note(f"the command timed out{limit}, and was killed (see --timeout)", result.status == "timed_out")
    return TIMED_OUT if result.status == "timed_out" else result.exit_code


def _print_note(note: str, applies: bool) -> None:
    if applies:
        print(f"space: {note}", file=sys.stderr)
