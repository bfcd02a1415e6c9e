"""The command line's root, and the one place where an error becomes an exit code."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from space import __version__
from space.cli import (
    admin,
    bench,
    commands,
    console,
    egress,
    files,
    host,
    lifecycle,
    mcp,
    options,
    ports,
    sandboxes,
    secrets,
    serve,
    snapshots,
    templates,
    volumes,
)
from space.model.errors import SpaceError
from space.model.text import printable

# As with `docker run` and `timeout`: unlike any code that a command commonly returns itself.
FAILED = 125

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for group in (
    commands,
    sandboxes,
    files,
    ports,
    lifecycle,
    mcp,
    snapshots,
    templates,
    volumes,
    egress,
    secrets,
    console,
    host,
    serve,
    admin,
    bench,
):
    app.add_typer(group.app)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"space {__version__}")
        raise typer.Exit


@app.callback(context_settings={"help_option_names": ["-h", "--help"]})
def _root(
    data_dir: Annotated[
        Path | None, typer.Option(help="The installation to use, as SPACE_DATA_DIR does.")
    ] = None,
    context: options.Context = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Run untrusted code in sandboxes."""
    options.use_context(context)
    if data_dir:
        os.environ["SPACE_DATA_DIR"] = str(data_dir)


def main() -> None:
    _run(app, "space")


def admin_main() -> None:
    _run(admin.app, "space-admin-cli")


def _run(root: typer.Typer, name: str) -> None:
    try:
        root(prog_name=name)
    except SpaceError as error:
        lines = [*error.message.splitlines(), *error.details.get("hint", "").splitlines()]
        print("space:", "\n".join(printable(line, 2000) for line in lines), file=sys.stderr)
        sys.exit(FAILED)
    except OSError as error:
        print(f"space: {printable(str(error))}", file=sys.stderr)
        sys.exit(FAILED)
