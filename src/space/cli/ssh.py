"""Commands that reach a sandbox with OpenSSH."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from space.cli import ssh_config
from space.cli.lookup import id_of
from space.cli.ssh_config import DEFAULT_LOGIN, DEFAULT_SUFFIX, PROXY_COMMAND
from space.client.programs import on_path
from space.model.errors import HostError, InvalidRequest
from space.model.text import printable

app = typer.Typer()

_LOGIN = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")


@app.command(context_settings={"allow_interspersed_args": False})
def ssh(
    sandbox: Annotated[str, typer.Argument(metavar="[USER@]SANDBOX", help="Its id or its name.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARGUMENT...]", help="ssh's own options, then a command.")
    ] = None,
) -> None:
    """Run your ssh on a sandbox, through the API. It needs no keys, and reads none of your ssh settings."""
    if not shutil.which("ssh"):
        raise HostError("ssh is not on PATH", hint="Install OpenSSH's client, or use `space shell`.")
    user, at, named = sandbox.rpartition("@")
    destination = f"{_checked(user) if at else ''}{at}{id_of(named)}.{DEFAULT_SUFFIX}"
    with tempfile.TemporaryDirectory() as directory:
        # A file, since an option here would win over the user's own.
        (config := Path(directory, "config")).write_bytes(
            os.fsencode(ssh_config.entry(DEFAULT_SUFFIX, [], []))
        )
        with subprocess.Popen([on_path("ssh"), "-F", config, destination, *(arguments or ())]) as client:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda number, _: client.send_signal(number))
            if sys.platform == "win32":  # Which cannot pass Ctrl-C on. The console gives it to ssh too.
                signal.signal(signal.SIGINT, signal.SIG_IGN)
    raise typer.Exit(client.returncode if client.returncode >= 0 else 128 - client.returncode)


@app.command("ssh-config")
def configure(
    install: Annotated[
        bool, typer.Option("--install", help="Add it to ~/.ssh, instead of printing it.")
    ] = False,
    suffix: Annotated[
        str, typer.Option(help="What follows NAME. Give each server its own.")
    ] = DEFAULT_SUFFIX,
) -> None:
    """Print the ssh configuration with which ssh, scp, sftp, rsync and VS Code reach NAME.sandbox."""
    if not re.fullmatch(r"[a-z][a-z0-9-]{0,62}", suffix):
        raise typer.BadParameter("use up to 63 lower-case letters, digits and dashes", param_hint="--suffix")
    server = ssh_config.server_options()
    text = ssh_config.entry(suffix, server or [], ["--check-config"])
    if install:
        path = ssh_config.install(suffix, text)
        typer.echo(f"Wrote {printable(str(path))}. Connect with: ssh NAME.{suffix}", err=True)
    else:
        sys.stdout.buffer.write(os.fsencode(text))
    if server is None:
        typer.echo(
            "space: whatever runs ssh needs your SPACE_API_URL and SPACE_API_KEY too. To do without them, "
            "run `space admin login`, and then this command with `--context NAME` before it.",
            err=True,
        )


@app.command(PROXY_COMMAND)
def proxy(
    login: Annotated[str, typer.Argument(help=f"A user, or {DEFAULT_LOGIN} for the template's.")],
    host: Annotated[str, typer.Argument(help="A sandbox's id or name, a dot and a suffix.")],
    check_config: Annotated[
        bool, typer.Option("--check-config", help="Refuse if ssh forwards anything to every sandbox.")
    ] = False,
) -> None:
    """Carry an SSH connection on standard input and output. ssh runs this as its ProxyCommand."""
    from space.cli.ssh_proxy import relay

    named, _, suffix = host.rpartition(".")
    if not named:
        raise typer.BadParameter(f"write it as NAME.{DEFAULT_SUFFIX}", param_hint="HOST")
    user = None if login == DEFAULT_LOGIN else _checked(login)
    if check_config:
        ssh_config.refuse_inherited_settings(suffix)
    relay(id_of(named), login, user)


def _checked(login: str) -> str:
    if not _LOGIN.fullmatch(login):
        raise InvalidRequest("over SSH, a user is a uid or a name of up to 64 letters, digits and _.-")
    return login
