"""Commands for a sandbox's ports."""

import re
import signal
import time
from contextlib import ExitStack, suppress
from typing import Annotated

import typer

from space.cli import options
from space.cli.output import print_json, print_list
from space.cli.sandboxes import One, connected
from space.model.errors import SpaceError
from space.model.text import printable

app = typer.Typer()
group = typer.Typer(name="port", help="URLs for the servers in a sandbox.", no_args_is_help=True)
app.add_typer(group)


@app.command()
def port_forward(
    sandbox: One,
    ports: Annotated[
        list[str], typer.Argument(metavar="[LOCAL:]PORT...", help="A LOCAL of 0 picks a free one.")
    ],
    address: Annotated[str, typer.Option(help="Whoever can reach it needs no token.")] = "127.0.0.1",
) -> None:
    """Carry TCP connections from this machine to a sandbox, until interrupted."""
    matches = [re.fullmatch(r"(?:([0-9]{0,5}):)?([0-9]{1,5})", text) for text in ports]
    if not all(matches):
        raise typer.BadParameter("write each as 8000, or as 9000:8000")

    def report(error: SpaceError) -> None:
        typer.echo(f"space: {printable(error.message)}", err=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    target = connected(sandbox)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        for local, port in (match.groups() for match in matches if match):
            local_port = int(port if local is None else local or 0)
            forward = stack.enter_context(
                target.ports.forward(int(port), local_port=local_port, host=address, on_error=report)
            )
            print(f"{forward.host}:{forward.port} -> {port}", flush=True)
        while True:  # On Windows, Ctrl-C ends a sleep, but not a wait for a lock.
            time.sleep(3600)


@group.command("open")
def open_port(
    sandbox: One,
    port: int,
    public: Annotated[bool, typer.Option("--public", help="Let in whoever has the URL.")] = False,
    as_json: options.Json = False,
) -> None:
    """Print a link to a port. Unless it is public, the link holds a token."""
    opened = connected(sandbox).ports.open(port, public=public)
    if as_json:
        print_json(opened)
    else:
        print(opened.link)


@group.command()
def close(sandbox: One, port: int) -> None:
    """Revoke a port's tokens, and cut its connections."""
    connected(sandbox).ports.close(port)


@group.command()
def ls(sandbox: One, as_json: options.Json = False) -> None:
    """List the open ports."""
    listed = connected(sandbox).ports.list()
    rows = [(str(port.port), "public" if port.is_public else "private", port.url) for port in listed]
    print_list(listed, as_json, ("PORT", "VISIBILITY", "URL"), rows)
