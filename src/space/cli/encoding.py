"""Refuses an argument that is not UTF-8, unless it can be a path, which may have any bytes."""

from collections.abc import Callable
from typing import Any

import typer
from typer.main import get_command

from space.model.text import is_unicode

MAY_BE_BYTES = {
    "arguments",
    "destination",
    "exclude",
    "file",
    "globs",
    "location",
    "new_path",
    "pattern",
    "secret",
    "source",
    "volume",
}
"""The names of such parameters, besides those of the type Path. They check any other part themselves."""


def checked(app: typer.Typer) -> Callable[..., object]:
    """Returns the app's command, with the check on every parameter of every subcommand."""
    _add_checks(command := get_command(app))
    return command


def _add_checks(command: Any) -> None:
    for parameter in command.params:
        if parameter.name not in MAY_BE_BYTES:
            parameter.callback = _check_before(parameter.callback)
    for subcommand in getattr(command, "commands", {}).values():
        _add_checks(subcommand)


def _check_before(callback: Callable[..., object] | None) -> Callable[..., object]:
    def check(context: Any, parameter: Any, value: object) -> object:
        values = value if isinstance(value, list | tuple) else [value]
        if not all(is_unicode(each) for each in values if isinstance(each, str)):
            # It is not quoted, since it may be a secret.
            raise typer.BadParameter("it is not UTF-8 text", context, parameter)
        return callback(context, parameter, value) if callback else value

    return check
