"""Translates wildcards to regular expressions. The syntax is git's, which is the shell's with `**`.

No expression backtracks into an earlier wildcard, so no pattern takes exponential time.
"""

import re
from itertools import groupby, pairwise
from typing import NamedTuple

from space.guest.file_limits import MAX_PATTERNS

_STAR = "*"
_CLASSES = {
    "alnum": "0-9A-Za-z",
    "alpha": "A-Za-z",
    "blank": r" \t",
    "cntrl": r"\x00-\x1f\x7f",
    "digit": "0-9",
    "graph": "!-~",
    "lower": "a-z",
    "print": " -~",
    "punct": r"!-/:-@\[-`{-~",
    "space": r" \t\n\r",
    "upper": "A-Z",
    "xdigit": "0-9A-Fa-f",
}
_NAMED_CLASS = re.compile(r"\[:([^\]]*):\]")
_SET_MEMBER = re.compile(r"(\\.|[^\\])(?:-(\\.|[^\\\]]))?", re.DOTALL)
_BRACE_TOKEN = re.compile(r"\\.|\[[!^]?\]?[^\]]*\]|[{,}]", re.DOTALL)


class PatternError(ValueError):
    """Its message says what is wrong with a pattern."""


class Segment(NamedTuple):
    """A part of a pattern between two slashes."""

    expression: str
    is_globstar: bool


def parse(pattern: str) -> list[Segment]:
    segments: list[list[str]] = [[]]
    at = 0
    while at < len(pattern):
        char, at = pattern[at], at + 1
        if char == "[":
            token, at = _parse_set(pattern, at)
        elif char == "\\":
            if at == len(pattern):
                raise PatternError("it ends in a backslash")
            token, at = re.escape(pattern[at]), at + 1
        else:
            token = {"*": _STAR, "?": "[^/]"}.get(char) or re.escape(char)
        if token == "/":
            segments.append([])
        else:
            segments[-1].append(token)
    return [Segment(_join(tokens), len(tokens) > 1 and set(tokens) == {_STAR}) for tokens in segments]


def path_expression(segments: list[Segment]) -> str:
    """Matches a path that has a slash after every name. A final `**` needs at least one name."""
    runs = [""]
    for segment in segments:
        if segment.is_globstar:
            runs.append("")
        else:
            runs[-1] += segment.expression + "/"
    if segments[-1].is_globstar:
        runs[-1] = "[^/]+/"
    return _between_wildcards(runs, "(?:[^/]+/)")


def expand_braces(pattern: str) -> list[str]:
    """Expands `{a,b}`, also when nested. As in a shell, braces with no comma between them are text."""
    expanded, pending = [], [pattern]
    while pending:
        if cuts := _find_alternatives(text := pending.pop()):
            parts = [text[start + 1 : end] for start, end in pairwise(cuts)]
            pending += [text[: cuts[0]] + part + text[cuts[-1] + 1 :] for part in reversed(parts)]
        else:
            expanded.append(text)
        if len(expanded) + len(pending) > MAX_PATTERNS:
            raise PatternError(f"its braces make more than {MAX_PATTERNS} patterns")
    return expanded


def _find_alternatives(pattern: str) -> list[int]:
    """Returns the offsets of an outermost pair of braces and of the commas in it, or nothing."""
    open_groups: list[list[int]] = []
    found: list[int] = []
    for token in _BRACE_TOKEN.finditer(pattern):
        if token[0] == "{":
            open_groups.append([token.start()])
        elif token[0] == "," and open_groups:
            open_groups[-1].append(token.start())
        elif token[0] == "}" and open_groups:
            cuts = [*open_groups.pop(), token.start()]
            if len(cuts) > 2 and (not found or cuts[0] < found[0]):
                found = cuts
    return found


def _join(tokens: list[str]) -> str:
    runs = [""]
    for is_star, group in groupby(tokens, _STAR.__eq__):
        if is_star:
            runs.append("")
        else:
            runs[-1] = "".join(group)
    return _between_wildcards(runs, "[^/]")


def _between_wildcards(runs: list[str], unit: str) -> str:
    """Puts any number of `unit` between the runs. For all but the last, the earliest match is the best."""
    first, *others = runs
    if not others:
        return first
    return first + "".join(f"(?>{unit}*?{run})" for run in others[:-1]) + f"{unit}*{others[-1]}"


def _parse_set(pattern: str, at: int) -> tuple[str, int]:
    """Parses from just after `[`. Returns the expression, and the offset after `]`."""
    is_negated = pattern.startswith(("!", "^"), at)
    at, members = at + is_negated, ""
    while not (members and pattern.startswith("]", at)):
        if named := _NAMED_CLASS.match(pattern, at):
            if named[1] not in _CLASSES:
                raise PatternError(f"there is no class {named[0]}")
            members, at = members + _CLASSES[named[1]], named.end()
        elif member := _SET_MEMBER.match(pattern, at):
            low, high = member[1][-1], (member[2] or member[1])[-1]
            members, at = f"{members}{re.escape(low)}-{re.escape(max(low, high))}", member.end()
        else:
            raise PatternError(r"a [ is not closed; write \[ for the character")
    return f"(?!/)[{'^' * is_negated}{members}]", at + 1
