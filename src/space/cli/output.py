"""Prints tables and JSON."""

import dataclasses
import json
from collections.abc import Sequence
from datetime import datetime
from typing import Any

from space.model.text import printable


def print_json(value: object) -> None:
    print(json_of(value, indent=2))


def json_of(value: object, indent: int | None = None) -> str:
    """Of the SDK's values."""

    def plain(part: Any) -> object:
        return part.isoformat() if isinstance(part, datetime) else dataclasses.asdict(part)

    return json.dumps(value, indent=indent, default=plain)


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Cells cannot drive the terminal, whoever wrote them."""
    rows = [[printable(cell, 2000) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
