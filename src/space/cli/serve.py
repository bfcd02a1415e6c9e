"""Commands that run one part of Space in the foreground, as a container or a service manager wants."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(name="serve", help="Run one part of a cluster in the foreground.", no_args_is_help=True)


@app.command()
def api() -> None:
    """Run an api. It needs no root, but a database_url and the directory keys/ of the data directory."""
    from space.host import entrypoints

    entrypoints.serve_api()


@app.command()
def node(
    join: Annotated[Path, typer.Option(metavar="FILE", help="The DaemonSet's invitation.")],
    token_file: Annotated[Path, typer.Option(metavar="FILE", help="The token of this Pod.")],
) -> None:
    """Run a Kubernetes node's worker, gateway and relay. When it ends, the sandboxes run on."""
    from space.host import entrypoints

    entrypoints.serve_node(join, token_file)


@app.command()
def migrate() -> None:
    """Bring the database up to this release."""
    from space.host import entrypoints

    entrypoints.migrate()


@app.command()
def keys(prefix: str) -> None:
    """Create a cluster's keys as Kubernetes Secrets whose names begin with PREFIX, unless they exist."""
    from space.host import entrypoints

    entrypoints.create_secrets(prefix)
