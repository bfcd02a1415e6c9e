"""Matches globs one name at a time, so that a walk enters only the directories that can hold a match."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from space.guest.file_limits import MAX_PATTERNS
from space.guest.patterns import wildcards
from space.guest.patterns.wildcards import PatternError

Positions = frozenset[int]
"""The segments that the next name may match."""


class _Step(NamedTuple):
    expression: re.Pattern[str]
    matches_hidden: bool
    is_globstar: bool
    is_last: bool
    needs_directory: bool


class Outcome(NamedTuple):
    is_match: bool
    inside: Positions
    """For the names inside, if this one is a directory."""


class Globs:
    """Any of several globs. Without `hidden`, only a segment that starts with a dot matches such a name.

    With `at_any_depth`, a glob that has no slash matches a name in every directory.
    """

    def __init__(self, patterns: Iterable[str], *, hidden: bool, at_any_depth: bool = False) -> None:
        self._steps: list[_Step] = []
        starts: list[int] = []
        for pattern in patterns:
            try:
                for each in wildcards.expand_braces(pattern):
                    starts.append(len(self._steps))
                    self._add(f"**/{each}" if at_any_depth and "/" not in each else each, hidden)
            except PatternError as error:
                raise PatternError(f"bad pattern {pattern[:200]!r}: {error}") from None
            if len(starts) > MAX_PATTERNS:
                raise PatternError(f"there are more than {MAX_PATTERNS} patterns")
        self.start = self._with_skips(starts)

    def step(self, positions: Positions, name: str, *, is_directory: bool, is_boundary: bool) -> Outcome:
        """`**` never leads through a boundary, such as a link. Any other segment does."""
        is_match, inside = False, []
        for position in positions:
            step = self._steps[position]
            if (step.matches_hidden or not name.startswith(".")) and step.expression.fullmatch(name):
                is_match |= step.is_last and (is_directory or not step.needs_directory)
                if step.is_globstar and not is_boundary:
                    inside.append(position)
                elif not (step.is_globstar or step.is_last):
                    inside.append(position + 1)
        return Outcome(is_match, self._with_skips(inside if is_directory else ()))

    def _add(self, pattern: str, hidden: bool) -> None:
        segments = [each for each in wildcards.parse(pattern) if each.expression not in ("", r"\.")]
        if not segments:
            raise PatternError("it names no file")
        if pattern.startswith("~/") or any(each.expression == r"\.\." for each in segments):
            raise PatternError("it cannot have .. or ~; give that directory as the path")
        for number, (expression, is_globstar) in enumerate(segments, 1):
            matches_hidden = hidden or expression.startswith(r"\.")
            is_last, needs_directory = number == len(segments), pattern.endswith("/")
            self._steps.append(
                _Step(re.compile(expression), matches_hidden, is_globstar, is_last, needs_directory)
            )

    def _with_skips(self, positions: Iterable[int]) -> Positions:
        """Adds the segments that follow a `**`, which may stand for no directory at all."""
        found = set()
        for position in positions:
            while position not in found:
                found.add(position)
                position += self._steps[position].is_globstar and not self._steps[position].is_last
        return frozenset(found)
