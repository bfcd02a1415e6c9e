"""Commands that list and kill what runs in a sandbox."""

import re
import sys
from contextlib import suppress
from typing import Annotated

import typer

from space.cli import options, sandboxes
from space.cli.command_names import SHORT_ID_CHARS, elapsed, outcome, process_id_of, short_id
from space.cli.lookup import id_of, open_http
from space.cli.output import print_json, print_table
from space.cli.sandboxes import SANDBOX_HELP, One
from space.client import history, signals
from space.client.commands import AsyncProcess
from space.client.history import BackgroundProcess, CommandInfo, command_line
from space.client.http import Http
from space.client.transport import finish
from space.model.errors import Conflict, InvalidRequest, NotFound, NotReady, ServiceUnavailable
from space.model.text import printable

app = typer.Typer()

_SHOWN_CHARS = 60
_WHOLE_CHARS = 8192


@app.command()
def ps(
    sandbox: Annotated[
        str | None, typer.Argument(help=f"{SANDBOX_HELP} Without it, the running sandboxes are listed.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", "-a", help="Also those that have ended.")] = False,
    last: Annotated[
        int | None, typer.Option("--last", "-n", min=1, help="The newest N commands, ended or not.")
    ] = None,
    quiet: Annotated[bool, typer.Option("--quiet", "-q", help="Print only ids.")] = False,
    no_trunc: Annotated[bool, typer.Option("--no-trunc", help="Print whole ids and commands.")] = False,
    as_json: options.Json = False,
) -> None:
    """List a sandbox's commands, newest first, and the processes that they left. It is not woken."""
    if sandbox is None:
        if last:
            raise typer.BadParameter("it needs a sandbox", param_hint="--last")
        sandboxes.ls(state=None if everything else ["running"], quiet=quiet, as_json=as_json)
        return
    sandbox_id = id_of(sandbox)
    with open_http() as http:
        commands = finish(
            history.list_commands(http, sandbox_id, running=not (everything or last), limit=last)
        )
        if quiet and not as_json:
            print("".join(f"{command.id}\n" for command in commands), end="")
            return
        background = _background(http, sandbox_id)
    if as_json:
        print_json({"commands": commands, "background_processes": background})
    else:
        _print_tables(commands, background or [], no_trunc)


@app.command()
def kill(
    sandbox: One,
    targets: Annotated[
        list[str],
        typer.Argument(metavar="ID|PID...", help="A command's id, or a background process's pid."),
    ],
    signal: Annotated[
        str | None, typer.Option("--signal", "-s", help="Send this, such as TERM or 15, and do not wait.")
    ] = None,
) -> None:
    """Kill commands or background processes, with all that they started. Exits with 1 if any is not found."""
    number, sandbox_id, failed = _signal_number(signal), id_of(sandbox), False
    with open_http() as http:
        for target in targets:
            try:
                _kill(http, sandbox_id, target.strip(), number)
            except (NotFound, InvalidRequest) as error:
                typer.echo(f"space: {printable(error.message)}", err=True)
                failed = True
    raise typer.Exit(int(failed))


def _background(http: Http, sandbox_id: str) -> list[BackgroundProcess] | None:
    """Returns None, and says why, if the sandbox does not run."""
    try:
        return finish(history.list_background(http, sandbox_id, wake=False))
    except (Conflict, NotReady, ServiceUnavailable) as error:
        state = error.details.get("state")
        why = f"the sandbox is {state}, so this is its saved history" if state else error.message
        typer.echo(f"space: {printable(why)}; background processes are not listed", err=True)
        return None


def _print_tables(commands: list[CommandInfo], background: list[BackgroundProcess], is_whole: bool) -> None:
    def line(argv: list[str]) -> str:
        return printable(command_line(argv), _WHOLE_CHARS if is_whole else _SHOWN_CHARS)

    def name(process_id: str) -> str:
        return process_id if is_whole else short_id(process_id)

    rows = [
        (
            name(each.id),
            f"{each.started_at.astimezone():%Y-%m-%d %H:%M:%S}",
            elapsed(each),
            outcome(each),
            each.user,
            ("" if each.kind == "command" else f"[{each.kind}] ") + line(each.command),
        )
        for each in commands
    ]
    print_table([("ID", "STARTED", "TIME", "STATUS", "USER", "COMMAND"), *rows], max_chars=sys.maxsize)
    if background:
        left = [
            (
                str(each.pid),
                each.user,
                line(each.command),
                f"{name(each.origin_id)} {line(each.origin_command)}",
            )
            for each in background
        ]
        print()
        print_table([("PID", "USER", "BACKGROUND PROCESS", "LEFT BY"), *left], max_chars=sys.maxsize)


def _kill(http: Http, sandbox_id: str, target: str, number: int | None) -> None:
    if re.fullmatch("[0-9]+", target) and len(target) < SHORT_ID_CHARS:
        finish(history.kill_background(http, sandbox_id, int(target), number))
        return
    process = AsyncProcess(http, sandbox_id, _origin_or_command(http, sandbox_id, target))
    finish(process.kill() if number in (None, signals.ON_LINUX["KILL"]) else process.signal(number or 0))


def _origin_or_command(http: Http, sandbox_id: str, named: str) -> str:
    """A background process can outlast its command's place in the history."""
    with suppress(NotFound):
        return process_id_of(http, sandbox_id, named)
    for each in finish(history.list_background(http, sandbox_id, wake=True)):
        if short_id(each.origin_id) == named.lower():
            return each.origin_id
    return process_id_of(http, sandbox_id, named)


def _signal_number(text: str | None) -> int | None:
    if text is None:
        return None
    name = text.strip().upper().removeprefix("SIG")
    if re.fullmatch("[0-9]{1,2}", name) and 1 <= int(name) <= 64:
        return int(name)
    if name not in signals.ON_LINUX:
        problem = f"give a number from 1 to 64, or one of {', '.join(signals.ON_LINUX)}"
        raise typer.BadParameter(problem, param_hint="--signal")
    return signals.ON_LINUX[name]
