"""Markdown's building blocks."""

import re
from collections.abc import Iterable, Sequence


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [_row(head), "|" + "---|" * len(head), *map(_row, rows)]
    return "\n".join(lines)


def blocks(*parts: str) -> str:
    return "\n\n".join(part for part in parts if part)


def _row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(map(_cell, cells)) + " |"


def _cell(text: str) -> str:
    """Outside code, a `<` would open a tag."""
    text = re.sub(r"(`[^`]*`)|<", lambda match: match[1] or "&lt;", " ".join(text.split()))
    return text.replace("|", r"\|")
