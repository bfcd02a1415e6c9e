"""The languages: how each one's kernel starts, and how it is given a cell."""

import json
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .limits import Refusal

_HERE = Path(__file__).parent


@dataclass(frozen=True)
class Cell:
    code: str
    env: dict[str, str]
    timeout_s: float | None = None


@dataclass(frozen=True)
class Language:
    argv: list[str]
    encode: Callable[[Cell], bytes]


def _as_json(cell: Cell) -> bytes:
    return json.dumps({"code": cell.code, "env": cell.env}).encode() + b"\n"


def _for_bash(cell: Cell) -> bytes:
    pairs = shlex.join(f"{name}={value}" for name, value in cell.env.items())
    return b"".join(part.replace("\0", "").encode(errors="replace") + b"\0" for part in (pairs, cell.code))


LANGUAGES = {
    "python": Language([sys.executable, "-uPm", f"{__package__}.python_kernel"], _as_json),
    "bash": Language(["/bin/bash", str(_HERE / "bash_kernel.sh")], _for_bash),
    "javascript": Language(["/usr/bin/node", str(_HERE / "javascript_kernel.js")], _as_json),
}
_ALIASES = {"py": "python", "python3": "python", "sh": "bash", "js": "javascript", "node": "javascript"}


def language_named(text: str | None) -> str:
    name = (text or "python").strip().lower()
    if (name := _ALIASES.get(name, name)) not in LANGUAGES:
        raise Refusal(400, f"the language {name[:64]!r} is not supported; use one of {', '.join(LANGUAGES)}")
    return name
