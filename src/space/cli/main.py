"""The command line's root, and the one place where an error becomes an exit code."""

import gc
import os
import sys
import warnings
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from space import __version__
from space.cli import options
from space.model.errors import SpaceError
from space.model.text import printable

# As with `docker run` and `timeout`: unlike any code that a command commonly returns itself.
FAILED = 125

# Imports make no garbage, and Python's own 700 has them searched for it many times over.
_COLLECT_EVERY_OBJECTS = 10_000
_MODULES = (
    "commands sandboxes files ports lifecycle mcp snapshots templates volumes "
    "egress secrets console host serve admin bench"
)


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
    options.use_context(context)
    if data_dir:
        os.environ["SPACE_DATA_DIR"] = str(data_dir)


def build_app(command: str = "") -> typer.Typer:
    """Builds only the group that has `command`, if any: building them all takes longer than most commands."""
    groups: list[typer.Typer] = []
    for module in _MODULES.split():
        groups.append(group := import_module(f"space.cli.{module}").app)
        names = (each.name or getattr(each.callback, "__name__", None) for each in group.registered_commands)
        if command == group.info.name or (not group.info.name and command in names):
            groups = [group]
            break
    root = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    root.callback(context_settings={"help_option_names": ["-h", "--help"]})(_root)
    for group in groups:
        root.add_typer(group)
    return root


def main() -> None:
    gc.set_threshold(_COLLECT_EVERY_OBJECTS)
    _run(build_app(*sys.argv[1:2]), "space")


def admin_main() -> None:
    _run(import_module("space.cli.admin").app, "space-admin-cli")


def _run(root: typer.Typer, name: str) -> None:
    warnings.formatwarning = lambda message, *_, **__: f"space: {printable(str(message), 2000)}\n"
    try:
        root(prog_name=name)
    except SpaceError as error:
        lines = [*error.message.splitlines(), *error.details.get("hint", "").splitlines()]
        print("space:", "\n".join(printable(line, 2000) for line in lines), file=sys.stderr)
        sys.exit(FAILED)
    except OSError as error:
        print(f"space: {printable(str(error))}", file=sys.stderr)
        sys.exit(FAILED)
    finally:
        gc.freeze()  # Or they are searched again on the way out.
