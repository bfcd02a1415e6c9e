"""The options that come before any command."""

from pathlib import Path
from typing import Annotated

import typer

from space import __version__
from space.cli import options, values


def _show_version(asked: bool) -> None:
    if asked:
        print(f"space {__version__}")
        raise typer.Exit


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
    values.use_server(data_dir, context)


def without_commands() -> typer.Typer:
    root = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    root.callback(context_settings={"help_option_names": ["-h", "--help"]})(_root)
    return root
