"""Reads what a module says of its names: each one's docstring, under `# --- Heading` comments."""

import ast
import inspect
import itertools
import re
from dataclasses import dataclass, field
from types import ModuleType

_HEADING = re.compile(r"(?m)^ *# --- (.+)\n((?: *# .*\n)*)")


class Undocumented(Exception):
    pass


@dataclass
class Section:
    title: str
    introduction: str
    descriptions: dict[str, str] = field(default_factory=dict)


def sections(owner: ModuleType | type, names: set[str]) -> list[Section]:
    text = inspect.getsource(owner)
    body = ast.parse(text).body
    if isinstance(owner, type) and isinstance(body[0], ast.ClassDef):
        body = body[0].body
    by_line = {
        text.count("\n", 0, match.start()): Section(match[1], re.sub(r"(?m)^ *# ", "", match[2]).strip())
        for match in _HEADING.finditer(text)
    }
    for statement, following in itertools.zip_longest(body, body[1:]):
        if (name := _assigned(statement)) not in names:
            continue
        above = [line for line in by_line if line < statement.lineno]
        if not (above and isinstance(following, ast.Expr) and isinstance(following.value, ast.Constant)):
            raise Undocumented(
                f"{name} in {inspect.getfile(owner)} needs a docstring below it, and a `# --- Heading` above"
            )
        by_line[max(above)].descriptions[name] = str(following.value.value)
    return list(by_line.values())


def _assigned(statement: ast.stmt) -> str:
    match statement:
        case ast.Assign(targets=[ast.Name(name)]) | ast.AnnAssign(target=ast.Name(name)):
            return name
    return ""
