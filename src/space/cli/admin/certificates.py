"""An operator's commands for a cluster's certificates and their authorities."""

from pathlib import Path
from typing import Annotated

import typer

from space.cli import options
from space.cli.admin import server

app = typer.Typer(name="certificates", help="A cluster's certificates and invitations.", no_args_is_help=True)
authorities = typer.Typer(
    name="authorities", help="A cluster's certificate authorities.", no_args_is_help=True
)

_COLUMNS: server.Columns = {
    "ID": "id",
    "STATE": "state",
    "AUTHORITY": "authority",
    "CREATED": "created_at",
    "EXPIRES": "expires_at",
}


@app.command("list")
def list_certificates(as_json: options.Json = False) -> None:
    """List those that have not expired."""
    server.show(server.call("GET", "cluster-certificates")["data"], _COLUMNS, as_json)


@app.command()
def revoke(name: Annotated[str, typer.Argument(help="Its id, or its node's name.")]) -> None:
    """Revoke one, with all its renewals. Its open connections end."""
    from space.client.http import segment

    server.call("POST", f"cluster-certificates/{segment(name.lower())}:revoke")


@authorities.command("list")
def list_authorities(as_json: options.Json = False) -> None:
    """List them, the oldest first."""
    columns = {"ID": "id", "STATE": "state", "CREATED": "created_at"}
    server.show(server.call("GET", "cluster-authorities")["data"], columns, as_json)


@authorities.command()
def add(
    file: Annotated[Path | None, typer.Argument(help="By default this host's keys/cluster.pem.")] = None,
) -> None:
    """Begin a rotation: add a new authority to the file, and print its id. Every api needs that file."""
    from space.host.joining import add_authority
    from space.installation import Installation

    if not file:
        options.require_local()
    print(add_authority(file or Installation.configured().cluster_authority_file))


@authorities.command()
def retire(
    force: Annotated[bool, typer.Option("--force", help="Even if that shuts members out.")] = False,
) -> None:
    """End a rotation: stop trusting every authority but the newest."""
    server.call("POST", "cluster-authorities:retire", body={"force": force})
