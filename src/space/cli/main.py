"""The command line's root, and the one place where an error becomes an exit code."""

import gc
import io
import os
import sys
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from space import startup
from space.cli import missing_parts, quick_parser, values
from space.model.errors import SpaceError
from space.model.text import is_unicode, printable

if TYPE_CHECKING:
    import typer

# As with `docker run` and `timeout`: unlike any code that a command commonly returns itself.
FAILED = 125
INTERRUPTED = 130

# Imports make no garbage, and Python's own 700 has them searched for it many times over.
_COLLECT_EVERY_OBJECTS = 10_000
# Each module's commands, in the order of the help. A command imports only its own module.
_COMMANDS = {
    "commands": "run exec shell",
    "sandboxes": "create ls rename rm",
    "processes": "ps kill",
    "logs": "logs",
    "info": "info",
    "ssh": "ssh ssh-config ssh-proxy",
    "files": "cp file",
    "sync": "sync",
    "ports": "port-forward port",
    "lifecycle": "pause suspend wake stop start resize fork checkpoint rollback set-timeout events",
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
_WITH_HTTPX = ("mcp", "ports")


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


def build_app(module: str | None = None) -> "typer.Typer":
    """Builds one module's commands, or else all of them."""
    from space.cli.root import without_commands

    root = without_commands()
    for name in [module] if module else _COMMANDS:
        root.add_typer(import_module(f"space.cli.{name}").app)
    return root


def main() -> None:
    gc.set_threshold(_COLLECT_EVERY_OBJECTS)
    if all(map(is_unicode, sys.argv[1:])) and (line := quick_parser.parse(sys.argv[1:])):
        _run(lambda: sys.exit(_launch(line)))
        return
    if (module := module_for(sys.argv[1:])) in _WITH_HTTPX:
        startup.import_httpx()
    _run(lambda: _parse_and_run(build_app(module), "space"), module)


def admin_main() -> None:
    _run(lambda: _parse_and_run(import_module("space.cli.admin").app, "space-admin-cli"))


def _parse_and_run(app: "typer.Typer", program: str) -> None:
    from space.cli import encoding

    # Or on Windows, a guest's `*` and `$NAME` would be filled in with this machine's files and variables.
    encoding.checked(app)(prog_name=program, windows_expand_args=False)


def _launch(line: quick_parser.CommandLine) -> int:
    """Runs `run` or `exec`. Ctrl-C and a bad value end it as they would under typer."""
    try:
        with startup.importing():
            from space.cli import launch
        values.use_server(**line.root)
        return launch.launch(launch.Arguments(**line.command))
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        if "typer" not in sys.modules:  # Then it is not typer's, and typer may not even be installed.
            raise
        import typer

        if not isinstance(error, typer.BadParameter):
            raise
        error.show()
        return error.exit_code


def _fill_closed_streams() -> None:
    """After `2>&-`, a connection to the server would get descriptor 2, and with it a guest's output."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
        stream = os.fdopen(fd, "w" if fd else "r", errors="backslashreplace", closefd=False)
        setattr(sys, ("stdin", "stdout", "stderr")[fd], stream)
    os.close(fd)


def _use_utf8() -> None:
    """For Windows, where a pipe or a file would get the system's code page, and its own line endings."""
    for stream in (sys.stdin, sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
            stream.reconfigure(encoding="utf-8", errors=stream.errors, newline="\n")


def _run(command: Callable[[], object], module: str | None = None) -> None:
    _fill_closed_streams()
    if sys.platform == "win32":
        _use_utf8()
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # For a path, or a name that the locale lacks.
    warnings.formatwarning = lambda message, *_, **__: f"space: {printable(str(message), 2000)}\n"
    try:
        with missing_parts.explained(module):
            command()
    except SpaceError as error:
        lines = [*error.message.splitlines(), *error.details.get("hint", "").splitlines()]
        print("space:", "\n".join(printable(line, 2000) for line in lines), file=sys.stderr)
        sys.exit(FAILED)
    except OSError as error:
        print(f"space: {printable(str(error))}", file=sys.stderr)
        sys.exit(FAILED)
    finally:
        gc.freeze()  # Or they are searched again on the way out.
