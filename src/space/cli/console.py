"""The command that signs a browser in."""

import json

import typer

from space.cli import options
from space.cli.admin import server
from space.cli.local_server import ensure_server
from space.model.text import printable

app = typer.Typer()


@app.command()
def console(as_json: options.Json = False, yes: options.Yes = False) -> None:
    """Print a link to the web console. It signs in once, within 5 minutes, with your key's rights."""
    ensure_server(yes)
    link = server.call("POST", "sign-in-links")
    print(json.dumps(link, indent=2) if as_json else printable(link["url"]))
