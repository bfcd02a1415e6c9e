"""Commands for the server on this machine."""

import shlex
import signal
from pathlib import Path
from typing import Annotated

import typer

from space.cli import local_server
from space.cli.options import Json, Yes, require_local
from space.cli.output import json_of, print_json
from space.client import signals
from space.installation import Installation
from space.model.errors import HostError

app = typer.Typer()


@app.command()
def setup(
    yes: Yes = False,
    refresh: Annotated[
        bool, typer.Option("--refresh", help="Rebuild from the newest packages, and probe anew.")
    ] = False,
) -> None:
    """Install host packages and build the guest system."""
    from space.host import server
    from space.host.terminal import Terminal
    from space.settings import load_settings

    require_local()
    local_server.gain_control()
    terminal, settings = Terminal(assume_yes=yes), load_settings()
    for note in server.prepare(settings, terminal, refresh=refresh).notes:
        terminal.say(f"Note: {note}")
    terminal.say(f"{settings.data_dir} is set up.")
    if settings.installation.is_up() and server.is_outdated(settings.installation):
        terminal.say(f"Note: {server.OUTDATED}.")


@app.command()
def doctor(as_json: Json = False) -> None:
    """Say what works here and how to fix the rest. Exits with 1 if something needs fixing."""
    from space.host.doctor import run_checks

    require_local()
    findings = run_checks()
    if as_json:
        print_json(findings)
    else:
        for finding in findings:
            colour = {"ok": "green", "note": "yellow", "problem": "red"}[finding.level]
            typer.echo(f"{typer.style(f'{finding.level:8}', fg=colour)}{finding.check:10}{finding.text}")
    raise typer.Exit(int(any(finding.level == "problem" for finding in findings)))


@app.command()
def up(
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once it is ready.")] = False,
    port: Annotated[int | None, typer.Option(help="0 picks a free one.  [default: 8080]")] = None,
    runtime: Annotated[str | None, typer.Option(help="The default runtime.  [default: auto]")] = None,
    runtime_alias: Annotated[
        list[str] | None,
        typer.Option(metavar="ASKED=GIVEN", help="Serve requests for one runtime with another."),
    ] = None,
    egress_private_cidr: Annotated[
        list[str] | None, typer.Option(metavar="CIDR", help="A private range that policies may then allow.")
    ] = None,
    controller: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST[:PORT]", help="Be a cluster, whose other hosts reach this one there."),
    ] = None,
    join: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Be a node of the cluster that this invitation is to.")
    ] = None,
    yes: Yes = False,
) -> None:
    """Start the server, setting up first if need be. Does nothing if it is up."""
    from space.host.systemd import notify_ready
    from space.settings import load_settings

    require_local()
    local_server.gain_control()
    settings = load_settings(
        port=port,
        runtime=runtime,
        runtime_alias=runtime_alias,
        egress_private_cidr=egress_private_cidr,
        controller=controller,
    )
    for number in signals.to_handle("SIGTERM", "SIGHUP"):
        signal.signal(number, signal.default_int_handler)
    supervisor = local_server.start(settings, yes, join)
    notify_ready()
    if supervisor and not detach:
        try:
            typer.echo("Press Ctrl-C to stop it.", err=True)
            if supervisor.wait():
                raise HostError(
                    "the supervisor ended", hint=f"See {settings.installation.log_dir}/supervisor.log."
                )
        except KeyboardInterrupt:
            down()


@app.command()
def down(
    suspend: Annotated[bool, typer.Option(help="Without it, running sandboxes lose their memory.")] = True,
) -> None:
    """Suspend the running sandboxes, and stop the server."""
    from space.host import server
    from space.host.terminal import Terminal

    require_local()
    local_server.gain_control()
    terminal = Terminal()
    if server.down(installation := Installation.configured(), terminal, suspend=suspend):
        terminal.say("Space is down.")
    elif installation.is_private:
        terminal.say("Your own server was not up. To stop root's, use sudo.")
    else:
        terminal.say("Space was not up.")


@app.command()
def backup(file: Annotated[Path, typer.Argument(help="The tar to write. It holds the keys too.")]) -> None:
    """Archive the data of the server, which must be down. To restore, unpack it as a data directory."""
    from space.host import server
    from space.host.terminal import Terminal
    from space.settings import load_settings

    require_local()
    local_server.gain_control()
    terminal, settings = Terminal(), load_settings()
    server.back_up(settings.installation, terminal, file.resolve())
    for name in ("database_url", "object_store"):
        if getattr(settings, name) and not settings.installation.is_joined:
            terminal.say(f"Note: also copy what {name} names, before the server starts again.")


@app.command()
def restore_disks() -> None:
    """Import the disks of an unpacked backup without starting the server. Run it before a downgrade."""
    from space.host import server
    from space.host.terminal import Terminal

    require_local()
    local_server.gain_control()
    server.restore_disks(Installation.configured(), Terminal())


@app.command()
def env(as_json: Json = False) -> None:
    """Print the variables that point clients at this server: eval "$(space env)"."""
    from urllib.parse import urlsplit

    from space.client.address import local_address
    from space.model.credentials import Credential

    require_local()
    address = local_address(Installation.configured())
    parts = urlsplit(address.url)
    variables = {
        "SPACE_API_URL": address.url,
        "SPACE_API_KEY": address.api_key,
        "SPACE_API_TOKEN": address.api_key,
        "SPACE_DATA_PLANE_URL": address.data_plane_url,
        # All four, or E2B's SDKs would send some requests to E2B.
        **dict.fromkeys(("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"), address.url),
        "E2B_DOMAIN": f"localhost:{parts.port or (443 if parts.scheme == 'https' else 80)}",
        "E2B_API_KEY": Credential.E2B_API_KEY.with_prefix(address.api_key),
    }
    exports = "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())
    print(json_of(variables, indent=2) if as_json else exports)
