"""Finds the lines of one file that match a pattern, and the lines around them."""

import re
import warnings
from collections import deque
from collections.abc import Iterator
from itertools import compress, count
from typing import NamedTuple

from space.guest.file_limits import MAX_SEARCHED_LINE_CHARS, MAX_SHOWN_CHARS
from space.guest.fs import text
from space.guest.patterns.wildcards import PatternError

# Python would take one for a set of its letters, and find the wrong lines.
_POSIX_CLASS = re.compile(
    r"(?<!\\)\[:(alnum|alpha|blank|cntrl|digit|graph|lower|print|punct|space|upper|xdigit):\]"
)


class Line(NamedTuple):
    line_number: int
    text: str
    is_match: bool
    is_cut: bool


class Unsearched(NamedTuple):
    """A line that is too long to search."""

    line_number: int


class LineSearch:
    def __init__(self, pattern: str, *, literal: bool, ignore_case: bool, context: int) -> None:
        self._expression = _compile(pattern, literal, ignore_case)
        is_plain = literal or not re.search(r"[\\.^$*+?{\[|()]", pattern)
        self._required = pattern if is_plain and not ignore_case else ""
        self._context = context

    def search(self, path: str) -> Iterator[Line | Unsearched]:
        """Yields each line at most once, in order."""
        before: deque[Line] = deque(maxlen=self._context)
        seen = shown_until = 0
        for block in text.read_blocks(path, MAX_SEARCHED_LINE_CHARS):
            if isinstance(block, text.LongLine):
                before.clear()
                yield Unsearched(seen := seen + 1)
            elif block and not self._context and self._required not in block:
                seen += block.count("\n")
            elif block:
                lines = block.split("\n")[:-1]
                matching = set(compress(count(), map(self._expression.search, lines)))
                for index in self._with_neighbours(matching, len(lines)):
                    line = self._shown(seen + index + 1, lines[index], index in matching)
                    if line.is_match:
                        yield from before
                        before.clear()
                        shown_until = line.line_number + self._context
                    if line.line_number <= shown_until:
                        yield line
                    else:
                        before.append(line)
                seen += len(lines)

    def _with_neighbours(self, matching: set[int], length: int) -> list[int]:
        """Adds the lines that may be context, which includes those at both ends of the block."""
        reach = self._context
        near = {at for index in (-1, *matching, length) for at in range(index - reach, index + reach + 1)}
        return sorted(index for index in near if 0 <= index < length)

    def _shown(self, number: int, line: str, is_match: bool) -> Line:
        if len(line) <= MAX_SHOWN_CHARS:
            return Line(number, line, is_match, is_cut=False)
        found = self._expression.search(line) if is_match else None
        start = max(min(found.start() - MAX_SHOWN_CHARS // 4, len(line) - MAX_SHOWN_CHARS), 0) if found else 0
        return Line(number, line[start : start + MAX_SHOWN_CHARS], is_match, is_cut=True)


def _compile(pattern: str, literal: bool, ignore_case: bool) -> re.Pattern[str]:
    if "\n" in pattern:
        raise PatternError("the pattern has a line break, but a match must lie within one line")
    if not literal and (named := _POSIX_CLASS.search(pattern)):
        raise PatternError(
            rf"bad regular expression: Python's syntax has no {named[0]}; use \d, \s, \w or a range"
        )
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(re.escape(pattern) if literal else pattern, re.IGNORECASE * ignore_case)
    except (re.error, ValueError, OverflowError, RecursionError) as error:
        raise PatternError(
            f"bad regular expression: {error}; to find the text as it is, set literal"
        ) from None
