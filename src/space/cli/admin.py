"""The root of an operator's commands."""

import typer

from space.cli import nodes

app = typer.Typer(name="admin", help="Operate the server.", no_args_is_help=True)
app.add_typer(nodes.app)
