"""Compose's `${VARIABLE}` syntax."""

import re
from collections.abc import Mapping

from space.model.errors import InvalidRequest
from space.model.limits import MAX_COMPOSE_DEPTH
from space.model.text import printable

_NAME = r"[A-Za-z_][A-Za-z0-9_]*"
_TOKEN = re.compile(
    rf"\$\$|\$(?P<bare>{_NAME})|\$\{{(?:(?P<name>{_NAME})(?P<operator>\}}|:?[-+?]))?|\}}", re.ASCII
)


def interpolate(text: str, variables: Mapping[str, str]) -> str:
    """As in Compose, a variable that is not set is empty."""
    return _expand(text, 0, variables, 0, is_used=True)[0]


def _expand(text: str, at: int, variables: Mapping[str, str], depth: int, is_used: bool) -> tuple[str, int]:
    """Expands up to the end, or inside braces up to the closing one. Returns the offset after that too."""
    if depth > MAX_COMPOSE_DEPTH:
        raise InvalidRequest(f"variables are nested more than {MAX_COMPOSE_DEPTH} deep")
    parts = []
    while token := _TOKEN.search(text, at):
        parts.append(text[at : token.start()])
        at, name, operator = token.end(), token["name"] or token["bare"], token["operator"]
        if token[0] == "}" and depth:
            return "".join(parts), at
        if token[0] == "${":
            raise InvalidRequest("${ must be followed by a variable's name; write $$ for a dollar sign")
        if not name:
            parts.append(token[0][0])
        elif operator in (None, "}"):
            parts.append(variables.get(name, ""))
        else:
            is_set = bool(variables.get(name)) if operator[0] == ":" else name in variables
            takes_word = is_set == (operator[-1] == "+")
            word, at = _expand(text, at, variables, depth + 1, is_used and takes_word)
            if operator[-1] == "?" and takes_word and is_used:
                raise InvalidRequest(f"the variable {name} is required: {printable(word)}")
            parts.append(word if takes_word else variables.get(name, ""))
    if depth:
        raise InvalidRequest("a ${ has no closing }")
    return "".join(parts) + text[at:], len(text)
