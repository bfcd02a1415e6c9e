"""Makes a command in a sandbox behave like a local one: its streams, signals and exit code."""

import asyncio
import os
import select
import shlex
import signal
import sys
from collections.abc import Callable, Coroutine
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

from space.cli import keyboard
from space.client import AsyncClient, AsyncProcess, AsyncSandbox, Result, SpaceError
from space.client.options import CommandOptions, SandboxOptions
from space.model.text import printable
from space.tasks import Tasks, first_of, in_background

TIMED_OUT = 124

_RELAYED = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_SLOW_START_S = 3
_MAX_DENIALS = 10
_HANG_UP_TIMEOUT_S = 2
_EXIT_TIMEOUT_S = 2


def in_fresh_sandbox(
    template: str | None, sandbox_options: SandboxOptions, argv: list[str], command_options: CommandOptions
) -> int:
    async def work(client: AsyncClient, relay: Foreground) -> int:
        sandbox_options["metadata"] = {
            "made_by": "space run"
        }  # So that one left by a killed `run` can be found.
        note = "the first sandbox of each template and size has to boot; later ones start at once"
        slow_notice = asyncio.get_running_loop().call_later(
            _SLOW_START_S, _print_note, note, sys.stderr.isatty()
        )

        def on_build_log(line: str) -> None:
            slow_notice.cancel()
            print(line, file=sys.stderr, flush=True)

        sandbox_options["on_build_log"] = on_build_log
        async with await client.create(template, **sandbox_options) as sandbox:
            slow_notice.cancel()
            code = await relay.run(sandbox, argv, command_options)
            await _print_denials(sandbox)
            return code

    return asyncio.run(_run_with_signals(work))


def in_sandbox(sandbox_id: str, argv: list[str], command_options: CommandOptions) -> int:
    return asyncio.run(
        _run_with_signals(
            lambda client, relay: relay.run(AsyncSandbox(sandbox_id, client), argv, command_options)
        )
    )


class Foreground:
    """The first signal goes to the command, which may handle it. The second kills it; a third abandons it."""

    def __init__(self, main: "asyncio.Task[Any]", tasks: Tasks) -> None:
        self.signals: list[int] = []
        self._main = main
        self._tasks = tasks
        self._process: asyncio.Future[AsyncProcess] | None = None

    def on_signal(self, number: int) -> None:
        self.signals.append(number)
        if not self._process or len(self.signals) > 2:
            self._main.cancel()
        else:
            self._tasks.start(
                self._forward_signal(self._process, number, kill=len(self.signals) == 2), "signal"
            )

    async def run(self, sandbox: AsyncSandbox, argv: list[str], command_options: CommandOptions) -> int:
        self._process = asyncio.get_running_loop().create_future()
        process = await sandbox.stream(argv, **command_options)
        self._process.set_result(process)
        is_terminal = bool(command_options.get("pty") and command_options.get("stdin")) and os.isatty(0)
        try:
            with (
                keyboard.raw(lambda: self._tasks.start(_resize(process), "resize"))
                if is_terminal
                else nullcontext()
            ):
                await first_of(
                    _pass_output(process),
                    *([_pass_input(process, is_terminal)] if command_options.get("stdin") else []),
                )
        except keyboard.TerminalClosed:
            with suppress(SpaceError, TimeoutError):
                await asyncio.wait_for(process.signal(signal.SIGHUP), _HANG_UP_TIMEOUT_S)
            return 128 + signal.SIGHUP
        except OSError as error:
            await process.detach()
            await process.kill()
            if isinstance(error, BrokenPipeError):
                return 128 + signal.SIGPIPE
            raise
        return _exit_code(await process.wait())

    async def _forward_signal(
        self, started: "asyncio.Future[AsyncProcess]", number: int, *, kill: bool
    ) -> None:
        process = await asyncio.shield(started)
        with suppress(SpaceError):  # It may have just exited.
            await (process.kill() if kill else process.signal(number))


async def _pass_output(process: AsyncProcess) -> None:
    async for output in process:
        # In a thread, so that signals are still passed on while a slow reader blocks the pipe.
        write = partial(_write, 1 if output.stream == "stdout" else 2, output.data)
        await asyncio.wrap_future(in_background(write))


async def _pass_input(process: AsyncProcess, is_terminal: bool) -> None:
    """Copies this process's input to the command. It ends only by failing."""
    typed: asyncio.Queue[bytes] = asyncio.Queue(4096 if is_terminal else 1)

    async def read() -> None:
        escape = keyboard.Escape()
        while data := await asyncio.wrap_future(in_background(keyboard.read)):
            if data := escape.filter(data) if is_terminal else data:
                await typed.put(data)
        await typed.put(b"")
        await asyncio.Event().wait()

    async def send() -> None:
        while True:
            try:
                await (process.write(data) if (data := await typed.get()) else process.close_stdin())
            except SpaceError as error:
                await asyncio.sleep(_EXIT_TIMEOUT_S)  # If it has exited, nothing was lost.
                if not is_terminal:
                    with suppress(SpaceError):
                        await process.kill()
                    raise
                print(f"\r\nspace: {printable(error.message)}\r", file=sys.stderr)

    await first_of(read(), send())


async def _resize(process: AsyncProcess) -> None:
    with suppress(SpaceError):
        await process.resize(*keyboard.size())


async def _run_with_signals(work: Callable[[AsyncClient, Foreground], Coroutine[Any, Any, int]]) -> int:
    tasks = Tasks()
    main = asyncio.current_task()
    assert main
    relay = Foreground(main, tasks)
    for number in _RELAYED:
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
            asyncio.get_running_loop().add_signal_handler(number, relay.on_signal, number)
    async with AsyncClient() as client:
        try:
            return await work(client, relay)
        except asyncio.CancelledError:
            return 128 + relay.signals[-1]
        finally:
            await tasks.aclose()


async def _print_denials(sandbox: AsyncSandbox) -> None:
    """Prints what the gateway denied, since most programs report only that a name did not resolve."""
    with suppress(SpaceError):
        notes: dict[str, None] = {}
        for event in await sandbox.egress_events(decision="deny", limit=1000):
            target = event.name if event.name and event.port in (None, 80, 443) else event.destination
            # Quoted, since the guest chose it and the user may paste it.
            hint = f"; to allow it, add --allow {shlex.quote(target)}" if event.ground == "default" else ""
            notes[f"egress refused: {event.reason.partition('; add it')[0]}{hint}"] = None
        for note in list(notes)[:_MAX_DENIALS]:
            _print_note(printable(note), applies=True)
        _print_note(f"and more: see `space egress log {sandbox.id}`", len(notes) > _MAX_DENIALS)


def _write(fd: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        select.select([], [fd], [])  # Whoever shares the descriptor may have made it non-blocking.
        with suppress(BlockingIOError):
            rest = rest[os.write(fd, rest) :]


def _exit_code(result: Result) -> int:
    _print_note("some output was lost while the connection was down", result.truncated)
    _print_note(
        "the command was killed: the sandbox ran out of memory (see --memory)",
        result.reason == "out_of_memory",
    )
    _print_note("the command timed out", result.status == "timed_out")
    return TIMED_OUT if result.status == "timed_out" else result.exit_code


def _print_note(note: str, applies: bool) -> None:
    if applies:
        print(f"space: {note}", file=sys.stderr)
