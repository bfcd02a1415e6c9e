"""The patterns of `${NAME#...}`, `${NAME%...}` and `${NAME/.../...}`: `*`, `?` and escapes."""

import re
from dataclasses import dataclass
from typing import Self

from space.model.errors import InvalidRequest
from space.model.text import printable

MAX_PATTERN_CHARS = 256


@dataclass(frozen=True)
class Glob:
    runs: list[list[str]]
    """The parts between the stars, with a regular expression for each character."""

    @classmethod
    def parse(cls, pattern: str) -> Self:
        if len(pattern) > MAX_PATTERN_CHARS:
            raise InvalidRequest(f"a variable's pattern is longer than {MAX_PATTERN_CHARS} characters")
        runs: list[list[str]] = [[]]
        for token in re.findall(r"(?s)\\.?|.", pattern):
            if token == "*":
                runs.append([])
            elif token[0] == "\\" and token[1:] not in tuple("*?\\}/"):
                raise InvalidRequest(
                    f"in the pattern {printable(pattern)}, \\ can escape only * ? \\ }} and /"
                )
            else:
                runs[-1].append("." if token == "?" else re.escape(token[-1]))
        return cls(runs)

    def without_prefix(self, value: str, longest: bool) -> str:
        found = self._compiled(longest).match(value)
        return value[found.end() :] if found else value

    def without_suffix(self, value: str, longest: bool) -> str:
        backwards = Glob([run[::-1] for run in reversed(self.runs)])
        return backwards.without_prefix(value[::-1], longest)[::-1]

    def split(self, value: str, everywhere: bool) -> list[str]:
        """Splits `value` at the pattern's longest matches."""
        if len(self.runs) == 1:
            return self._compiled(longest=True).split(value, maxsplit=0 if everywhere else 1)
        # A star takes all that it can, so there is one match at most, and it is where the first run first is.
        first = re.search("".join(self.runs[0]), value, re.DOTALL)
        found = first and self._compiled(longest=True).match(value, first.start())
        return [value[: found.start()], value[found.end() :]] if found else [value]

    def _compiled(self, longest: bool) -> re.Pattern[str]:
        first, *others = ("".join(run) for run in self.runs)
        # The earliest place for a run between two stars is as good as any, so nothing is tried twice.
        middle = "".join(f"(?>.*?{run})" for run in others[:-1])
        last = "".join((".*" if longest else ".*?") + run for run in others[-1:])
        return re.compile(first + middle + last, re.DOTALL)
