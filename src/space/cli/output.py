"""Prints tables and JSON."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from space.model.text import printable


def print_json(value: object) -> None:
    print(json_of(value, indent=2))


def json_of(value: object, indent: int | None = None) -> str:
    """Serializes the SDK's values."""

    def encode(part: Any) -> object:
        return part.isoformat() if isinstance(part, datetime) else dataclasses.asdict(part)

    return json.dumps(value, indent=indent, default=encode)


def local_time(moment: datetime | None) -> str:
    with suppress(OSError):  # Windows knows no local time before 1970, and a file may be older.
        moment = moment and moment.astimezone()
    return f"{moment:%Y-%m-%d %H:%M}" if moment else ""


def print_list(listed: object, as_json: bool, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    if as_json:
        print_json(listed)
    else:
        print_table([headings, *rows])


def print_table(rows: Sequence[Sequence[str]], max_chars: int = 2000) -> None:
    """Prints aligned columns. Control characters are escaped, whoever wrote the cells."""
    rows = [[printable(cell, max_chars) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
