"""Cuts a Dockerfile into instructions: directives, comments, continuations and flags."""

import itertools
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from space.model.dockerfile.heredocs import Heredoc, read_heredocs
from space.model.dockerfile.words import BLANKS, check_text, split_first, split_words, unquoted
from space.model.errors import InvalidRequest
from space.model.limits import MIB
from space.model.text import printable

MAX_DOCKERFILE_BYTES = MIB
MAX_INSTRUCTIONS = 1000
MAX_FLAGS = 128
MAX_SHOWN_CHARS = 1000

# Every instruction that is understood, and the flags that it may have.
_FLAGS: dict[str, tuple[str, ...]] = {
    "FROM": ("platform",),
    "RUN": ("mount", "network", "security", "device"),
    "COPY": ("from", "chown", "chmod", "link", "exclude", "parents"),
    "ADD": ("chown", "chmod", "link", "exclude", "checksum", "keep-git-dir", "unpack"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
    **dict.fromkeys(("ENV", "ARG", "WORKDIR", "USER", "SHELL", "CMD", "ENTRYPOINT", "ONBUILD"), ()),
    **dict.fromkeys(("LABEL", "MAINTAINER", "EXPOSE", "VOLUME", "STOPSIGNAL"), ()),
}
_BOOLEAN_FLAGS = ("link", "parents", "keep-git-dir", "unpack")
_REPEATED_FLAGS = ("mount", "device", "exclude")
_DIRECTIVE = re.compile(r"#[ \t]*(syntax|escape|check)[ \t]*=[ \t]*(.+)", re.IGNORECASE | re.ASCII)
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s]*@")

_Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class Instruction:
    line: int
    text: str
    keyword: str
    flags: dict[str, list[str]]  # Not expanded yet, nor is `rest`.
    rest: str  # Of an ONBUILD, the whole instruction that follows, with its here-documents.
    array: list[str] | None  # If `rest` is in JSON form.
    heredocs: list[Heredoc]
    escape: str

    def flag(self, name: str) -> str:
        """Returns a flag's value, or "" if it is not given."""
        return "".join(self.flags.get(name, ()))

    def boolean(self, name: str) -> bool | None:
        return self.flag(name) == "true" if name in self.flags else None


@contextmanager
def at_line(line: int) -> Iterator[None]:
    """Adds the line number to an InvalidRequest."""
    try:
        yield
    except InvalidRequest as error:
        raise InvalidRequest(f"line {line}: {error.message}", field="dockerfile") from None


def read_instructions(text: str) -> list[Instruction]:
    lines = _lines(text)
    escape = _escape(lines)
    remaining = enumerate(lines, 1)
    instructions: list[Instruction] = []
    for number, line in remaining:
        if _is_empty(line):
            continue
        with at_line(number):
            if len(instructions) == MAX_INSTRUCTIONS:
                raise InvalidRequest(f"a Dockerfile may have at most {MAX_INSTRUCTIONS} instructions")
            instructions.append(_instruction(number, _joined(line, remaining, escape), remaining, escape))
    return instructions


def _lines(text: str) -> list[str]:
    if len(text) > MAX_DOCKERFILE_BYTES or len(text.encode(errors="replace")) > MAX_DOCKERFILE_BYTES:
        with at_line(1):
            raise InvalidRequest(f"a Dockerfile may have at most {MAX_DOCKERFILE_BYTES} bytes")
    # Not splitlines(), which also breaks at characters that a command may hold.
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if invalid := re.search("[\0\ud800-\udfff]", text):
        with at_line(text.count("\n", 0, invalid.start()) + 1):
            check_text(invalid[0], "the line")
    return text.split("\n")


def _escape(lines: list[str]) -> str:
    """Directives count only at the very top. `syntax` and `check` configure BuildKit, so they do nothing."""
    directives: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        if not (found := _DIRECTIVE.fullmatch(line.strip(BLANKS))):
            break
        name, value = found[1].lower(), found[2]
        with at_line(number):
            if name in directives:
                raise InvalidRequest(f"the {name} directive is given twice")
            if name == "escape" and value not in ("\\", "`"):
                raise InvalidRequest(f"the escape character must be \\ or `, not {printable(value)}")
        directives[name] = value
    return directives.get("escape", "\\")


def _is_empty(line: str) -> bool:
    return line.lstrip(BLANKS)[:1] in ("", "#")


def _joined(line: str, remaining: _Lines, escape: str) -> str:
    pieces = []
    while (line := line.rstrip(BLANKS)).endswith(escape) and not line.endswith(escape * 2):
        pieces.append(line[:-1])
        line = next((following for _, following in remaining if not _is_empty(following)), "")
    return "".join([*pieces, line]).strip(BLANKS)


def _instruction(number: int, line: str, remaining: _Lines, escape: str) -> Instruction:
    written, arguments = split_first(line)
    keyword = written.upper()
    if keyword not in _FLAGS:
        raise InvalidRequest(f"unknown instruction '{printable(written, 60)}'")
    flags, rest = _flags(keyword, arguments, escape)
    if not rest:
        raise InvalidRequest(f"{keyword} needs an argument")
    array = _array(rest) if keyword in ("RUN", "CMD", "ENTRYPOINT", "SHELL", "COPY", "ADD") else None
    heredocs = []
    if keyword == "ONBUILD":
        rest = _trigger(number, rest, remaining, escape)
    elif array is None and keyword in ("RUN", "COPY", "ADD"):
        heredocs = read_heredocs(rest, (following for _, following in remaining))
    shown = _LOGIN_IN_URL.sub("", " ".join([keyword, *arguments.split()]))
    text = printable(shown, MAX_SHOWN_CHARS)
    return Instruction(number, text, keyword, flags, rest, array, heredocs, escape)


def _trigger(number: int, line: str, remaining: _Lines, escape: str) -> str:
    if (keyword := split_first(line)[0].upper()) in ("ONBUILD", "FROM", "MAINTAINER"):
        raise InvalidRequest(f"{keyword} cannot follow ONBUILD")
    heredocs = _instruction(number, line, remaining, escape).heredocs
    return "\n".join([line, *(heredoc.text + heredoc.name for heredoc in heredocs)])


def _flags(keyword: str, rest: str, escape: str) -> tuple[dict[str, list[str]], str]:
    flags: dict[str, list[str]] = {}
    for count in itertools.count():
        if not rest.startswith("--"):
            break
        if count == MAX_FLAGS:
            raise InvalidRequest(f"an instruction may have at most {MAX_FLAGS} flags")
        word = next(split_words(rest, escape))
        rest = rest[len(word) :].lstrip(BLANKS)
        if word == "--":
            break
        name, equals, value = unquoted(word, escape)[2:].partition("=")
        if name not in _FLAGS[keyword]:
            raise InvalidRequest(f"{keyword} has no flag --{printable(name, 60)}")
        if name in flags and name not in _REPEATED_FLAGS:
            raise InvalidRequest(f"--{name} is given twice")
        if name in _BOOLEAN_FLAGS:
            if (value := value.lower() if equals else "true") not in ("true", "false"):
                raise InvalidRequest(f"--{name} must be true or false")
        elif not equals:
            raise InvalidRequest(f"--{name} needs a value, as in --{name}=VALUE")
        flags.setdefault(name, []).append(value)
    return flags, rest


def _array(rest: str) -> list[str] | None:
    if not rest.startswith("["):
        return None
    try:
        array: list[str] = json.loads(rest)
    except (ValueError, RecursionError):
        return None  # Shell form, such as `[ -f x ]`.
    for item in array:
        if not isinstance(item, str):
            raise InvalidRequest("a JSON array may hold only strings")
        check_text(item, "the array")
    return array
