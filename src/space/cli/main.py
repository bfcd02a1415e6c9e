"""The command line's root, and the one place where an error becomes an exit code."""

import gc
import os
import sys
import warnings
from importlib import import_module
from pathlib import Path
from typing import Annotated

import typer

from space import __version__, startup
from space.cli import options
from space.model.errors import SpaceError
from space.model.text import printable

# As with `docker run` and `timeout`: unlike any code that a command commonly returns itself.
FAILED = 125

# Imports make no garbage, and Python's own 700 has them searched for it many times over.
_COLLECT_EVERY_OBJECTS = 10_000
# Each module's commands, in the order of the help. A command imports only its own module.
_COMMANDS = {
    "commands": "run exec shell",
    "sandboxes": "create ls rm",
    "files": "cp file",
    "ports": "port-forward port",
    "lifecycle": "pause suspend wake start fork checkpoint rollback set-timeout events",
    "mcp": "mcp",
    "snapshots": "snapshot",
    "templates": "template",
    "volumes": "volume",
    "egress": "egress",
    "secrets": "secret",
    "console": "console",
    "host": "setup doctor up down backup restore-disks env",
    "serve": "serve",
    "admin": "admin",
    "bench": "bench",
}
_WITHOUT_THE_SDK = ("host", "serve")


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


def module_for(arguments: list[str]) -> str | None:
    """Returns the module of the command that these arguments name, if they name one."""
    words = iter(arguments)
    for word in words:
        option, has_value, _ = word.partition("=")
        if option not in ("--data-dir", "--context"):
            return next((module for module, names in _COMMANDS.items() if word in names.split()), None)
        if not has_value:
            next(words, None)
    return None


def build_app(module: str | None = None) -> typer.Typer:
    """Builds one module's commands, or else all of them."""
    root = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    root.callback(context_settings={"help_option_names": ["-h", "--help"]})(_root)
    for name in [module] if module else _COMMANDS:
        root.add_typer(import_module(f"space.cli.{name}").app)
    return root


def main() -> None:
    gc.set_threshold(_COLLECT_EVERY_OBJECTS)
    module = module_for(sys.argv[1:])
    if module and module not in _WITHOUT_THE_SDK:
        startup.import_httpx()
    _run(build_app(module), "space")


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
