"""The here-documents of RUN, COPY and ADD."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from space.model.dockerfile.words import split_words, unquoted
from space.model.errors import InvalidRequest
from space.model.text import printable

MAX_HEREDOCS = 128

_MARKER = re.compile(r"\d*<<(-?)\s*([^<]+)")
_OPERATOR = re.compile(r"\d*<<-?")


@dataclass(frozen=True)
class Heredoc:
    marker: str  # As `words_with_markers` gives it.
    name: str
    text: str
    is_quoted: bool


def words_with_markers(command: str, escape: str = "\\") -> Iterator[str]:
    """Splits a command into words. `<< EOF` comes as one word, `<<EOF`."""
    words = split_words(command, escape)
    for word in words:
        yield word + next(words, "") if _OPERATOR.fullmatch(word) else word


def read_heredocs(command: str, lines: Iterator[str]) -> list[Heredoc]:
    """Finds a command's here-documents, and takes their bodies from `lines`."""
    heredocs: list[Heredoc] = []
    arithmetic_depth = 0
    for word in words_with_markers(command) if "<<" in command else ():
        if not arithmetic_depth and (marker := _MARKER.fullmatch(word)):
            if len(heredocs) == MAX_HEREDOCS:
                raise InvalidRequest(f"an instruction may have at most {MAX_HEREDOCS} here-documents")
            name, indent = unquoted(marker[2], "\\"), "\t" if marker[1] else ""
            is_quoted = bool(re.search("['\"]", marker[2]))
            heredocs.append(Heredoc(word, name, _body(name, indent, lines), is_quoted))
        # Within $(( )), << shifts bits.
        arithmetic_depth = max(0, arithmetic_depth + word.count("((") - word.count("))"))
    return heredocs


def _body(name: str, indent: str, lines: Iterator[str]) -> str:
    body: list[str] = []
    for line in lines:
        if line.lstrip(indent) == name:
            return "".join(body)
        body.append(f"{line.lstrip(indent)}\n")
    raise InvalidRequest(f"no line {printable(name, 60)} ends the here-document")
