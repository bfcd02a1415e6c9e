"""The rules of `.dockerignore`: the last pattern that matches a path, or a directory above it, decides.

All patterns advance together, one name of the path at a time, so nothing is ever tried twice.
"""

import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Self

from space.model.errors import InvalidRequest
from space.model.limits import MAX_PATH_BYTES, MIB
from space.model.text import printable

MAX_IGNORE_BYTES = MIB
MAX_PATTERNS = 10_000

_CLASS_CHAR = r"(?:\\.|[^\\\]-])"
_RANGE = re.compile(f"({_CLASS_CHAR})(?:-({_CLASS_CHAR}))?")
# Go's filepath.Match: only ^ negates a class, and a - that is meant literally must be escaped.
_TOKEN = re.compile(rf"\*+|\\.|\[\^?+(?:{_CLASS_CHAR}(?:-{_CLASS_CHAR})?)++\]|.")


class _Mark(Enum):
    ANY_DIRECTORIES = auto()
    END = auto()


_Segment = re.Pattern[str] | _Mark


@dataclass(frozen=True)
class _Progress:
    positions: frozenset[int]  # The segments that the next name is tried against.
    matched: int  # The end of the last pattern that has matched, or -1.


class Ignore:
    """A list of ignore patterns. Paths are relative to the build context, with / between their names."""

    def __init__(self, text: str, name: str = ".dockerignore") -> None:
        if len(text.encode(errors="replace")) > MAX_IGNORE_BYTES:
            raise InvalidRequest(f"{printable(name)} is longer than {MAX_IGNORE_BYTES} bytes")
        self._segments: list[_Segment] = []  # Of all patterns, end to end.
        self._exceptions: set[int] = set()  # The segments of those with a !.
        starts: list[int] = []
        for number, line in enumerate(re.split("\r\n?|\n", text.removeprefix("\ufeff")), 1):
            if line.startswith("#") or not line.strip():
                continue
            starts.append(len(self._segments))
            try:
                if len(starts) > MAX_PATTERNS:
                    raise InvalidRequest(f"there are more than {MAX_PATTERNS} patterns")
                self._add(line.strip())
            except InvalidRequest as error:
                raise InvalidRequest(f"{printable(name)}, line {number}: {error.message}") from None
        self._top = self._closure(starts, -1)
        # A walk asks about all the entries of one directory.
        self._within = lru_cache(maxsize=64)(self._follow)

    @classmethod
    def of(cls, patterns: Iterable[str], name: str) -> Self:
        """Takes patterns that are not from a file, so that none is a comment."""
        return cls("\n".join(re.sub("^#", r"\\#", pattern) for pattern in patterns), name)

    def excludes(self, path: str) -> bool:
        matched = self._progress(path).matched
        return matched >= 0 and matched not in self._exceptions

    def may_except_within(self, directory: str) -> bool:
        """Whether an excluded directory can hold something that is not."""
        progress = self._progress(directory)
        return any(at > progress.matched and at in self._exceptions for at in progress.positions)

    def may_match_within(self, directory: str) -> bool:
        return bool(self._progress(directory).positions)

    def _add(self, line: str) -> None:
        pattern = line.removeprefix("!").strip()
        if not pattern:
            raise InvalidRequest("a pattern must follow the !")
        if "\0" in pattern:
            raise InvalidRequest("a pattern holds a NUL character")
        if len(pattern.encode(errors="replace")) > MAX_PATH_BYTES:
            raise InvalidRequest(f"a pattern is longer than {MAX_PATH_BYTES} bytes")
        start = len(self._segments)
        self._segments += _segments(posixpath.normpath(pattern).lstrip("/"))
        if line.startswith("!"):
            self._exceptions.update(range(start, len(self._segments)))

    def _progress(self, path: str) -> _Progress:
        directory, _, name = path.rpartition("/")
        return self._advanced(self._within(directory), name)

    def _follow(self, directory: str) -> _Progress:
        progress = self._top
        for name in filter(None, directory.split("/")):
            progress = self._advanced(progress, name)
        return progress

    def _advanced(self, progress: _Progress, name: str) -> _Progress:
        reached = []
        for at in progress.positions:
            segment = self._segments[at]
            if isinstance(segment, _Mark):
                reached.append(at)
            elif segment.fullmatch(name):
                reached.append(at + 1)
        return self._closure(reached, progress.matched)

    def _closure(self, reached: Iterable[int], matched: int) -> _Progress:
        positions = set()
        for at in reached:
            while self._segments[at] is _Mark.ANY_DIRECTORIES and at not in positions:
                positions.add(at)
                at += 1
            if self._segments[at] is _Mark.END:
                matched = max(matched, at)
            else:
                positions.add(at)
        return _Progress(frozenset(positions), matched)


def _segments(pattern: str) -> list[_Segment]:
    segments: list[_Segment] = []
    names = pattern.split("/")
    for number, name in enumerate(names, 1):
        tokens = _TOKEN.findall(name)
        is_last = number == len(names)
        if tokens and tokens[0].startswith("**"):
            segments.append(_Mark.ANY_DIRECTORIES)
            if len(tokens) == 1 and not is_last:
                continue
        segments.append(_compiled(tokens))
        # At the very end ** needs nothing more, as a match covers all that is below it.
        if tokens and tokens[-1].startswith("**") and not is_last:
            segments.append(_Mark.ANY_DIRECTORIES)
    return [*segments, _Mark.END]


def _compiled(tokens: list[str]) -> re.Pattern[str]:
    runs = [""]
    for token in tokens:
        if token.startswith("*"):
            runs.append("")
        else:
            runs[-1] += _one_character(token)
    # The earliest place for a run between two stars is always as good as any, so the groups are atomic.
    middle = "".join(f"(?>.*?{run})" for run in runs[1:-1])
    return re.compile(runs[0] + middle + (f".*{runs[-1]}" if len(runs) > 1 else ""), re.DOTALL)


def _one_character(token: str) -> str:
    if token == "[":
        raise InvalidRequest("a [ starts no valid class: write \\[ for the character itself")
    if token == "\\":
        raise InvalidRequest("a \\ escapes nothing: names are separated by /")
    if token == "?":
        return "."
    if not token.startswith("["):
        return re.escape(token[-1])
    negation = "^" if token.startswith("[^") else ""
    ranges = [(low[-1], (high or low)[-1]) for low, high in _RANGE.findall(token[1 + len(negation) : -1])]
    if any(low > high for low, high in ranges):
        raise InvalidRequest(f"a range in {printable(token, 60)} runs backwards")
    return f"[{negation}{''.join(f'{re.escape(low)}-{re.escape(high)}' for low, high in ranges)}]"
