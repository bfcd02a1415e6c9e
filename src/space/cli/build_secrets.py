"""`space template build --secret`, which also takes Docker's form."""

import csv
import os
from pathlib import Path
from typing import Annotated

import typer

from space.model.limits import MAX_BUILD_SECRET_BYTES
from space.model.text import printable

Secret = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME@HOST|id=ID,src=FILE",
        help="NAME@HOST[/PATH][=HEADER[: FORMAT]|?PARAMETER] allows the host, and adds a stored secret to "
        "its requests. id=ID[,src=FILE|,env=NAME] gives a file or a variable to RUN --mount=type=secret.",
    ),
]

_KEYS = ("id", "type", "src", "source", "env")


def split(given: list[str]) -> tuple[dict[str, bytes], list[str]]:
    """Returns the values that RUN may mount, by id, and the options that are for the gateway."""
    docker_style = [text for text in given if text.partition("=")[0].lower() in _KEYS]
    return dict(map(_read, docker_style)), [text for text in given if text not in docker_style]


def _read(text: str) -> tuple[str, bytes]:
    pairs = (field.partition("=") for field in next(csv.reader([text.replace("\n", " ").replace("\r", " ")])))
    fields = {key.lower(): value for key, _, value in pairs}
    name, kind = fields.get("id"), fields.get("type")
    if not name or fields.keys() - _KEYS or kind not in (None, "file", "env"):
        raise _invalid("write it as id=ID,src=FILE or id=ID,env=NAME")
    source = fields.get("src") or fields.get("source")
    if fields.get("env") or kind == "env" or (not kind and not source and name in os.environ):
        variable = fields.get("env") or source or name
        if variable not in os.environ:
            raise _invalid(f"the variable for {printable(name)} is not set")
        return name, os.fsencode(os.environ[variable])
    try:
        with Path(source or name).expanduser().open("rb") as file:
            return name, file.read(MAX_BUILD_SECRET_BYTES + 1)
    except OSError as error:
        raise _invalid(f"cannot read the file for {printable(name)}: {error.strerror}") from None


def _invalid(message: str) -> typer.BadParameter:
    """The error never quotes a value, in case that is the secret itself."""
    return typer.BadParameter(message, param_hint="--secret")
