"""Cuts a Dockerfile into instructions: directives, comments, continuations, flags and here-documents."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from space.model.dockerfile.words import BLANKS, check_text, split_first, split_words
from space.model.errors import InvalidRequest
from space.model.limits import MIB
from space.model.text import printable

MAX_DOCKERFILE_BYTES = MIB
MAX_INSTRUCTIONS = 1000
MAX_SHOWN_CHARS = 1000

# Every instruction that is understood, and the flags that it may have.
_FLAGS: dict[str, tuple[str, ...]] = {
    "FROM": ("platform",),
    "COPY": ("from", "chown", "chmod", "link"),
    "ADD": ("chown", "chmod", "link"),
    "HEALTHCHECK": ("interval", "timeout", "start-period", "start-interval", "retries"),
    **dict.fromkeys(("RUN", "ENV", "ARG", "WORKDIR", "USER", "SHELL", "CMD", "ENTRYPOINT"), ()),
    **dict.fromkeys(("LABEL", "MAINTAINER", "EXPOSE", "VOLUME", "STOPSIGNAL"), ()),
}
_DIRECTIVE = re.compile(r"#[ \t]*(syntax|escape|check)[ \t]*=[ \t]*(.+)", re.IGNORECASE | re.ASCII)
_HEREDOC = re.compile(r"""\d*<<(-?)(?:"([^"]+)"|'([^']+)'|\\?(\w[\w.-]*))""")
_HEREDOC_OPERATOR = re.compile(r"\d*<<-?")

_Lines = Iterator[tuple[int, str]]


@dataclass(frozen=True)
class Instruction:
    line: int
    text: str
    keyword: str
    flags: dict[str, str]  # Not expanded yet, nor is `rest`.
    rest: str
    array: list[str] | None  # If `rest` is in JSON form.
    escape: str


@contextmanager
def at_line(line: int) -> Iterator[None]:
    """Gives a refusal its place in the file."""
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
    if unfit := re.search("[\0\ud800-\udfff]", text):
        with at_line(text.count("\n", 0, unfit.start()) + 1):
            check_text(unfit[0], "the line")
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
    if keyword == "ONBUILD":
        raise InvalidRequest("ONBUILD is not supported")
    if keyword not in _FLAGS:
        raise InvalidRequest(f"unknown instruction '{printable(written, 60)}'")
    flags, rest = _flags(keyword, arguments, escape)
    if not rest:
        raise InvalidRequest(f"{keyword} needs an argument")
    array = _array(rest) if keyword in ("RUN", "CMD", "ENTRYPOINT", "SHELL", "COPY", "ADD") else None
    if array is None and keyword in ("RUN", "COPY", "ADD") and (markers := _heredoc_markers(rest)):
        if keyword != "RUN":
            raise InvalidRequest(f"{keyword} of a here-document is not supported: use RUN cat <<EOF >FILE")
        rest = _script(rest, markers, remaining)
    text = printable(" ".join([keyword, *arguments.split()]), MAX_SHOWN_CHARS)
    return Instruction(number, text, keyword, flags, rest, array, escape)


def _flags(keyword: str, rest: str, escape: str) -> tuple[dict[str, str], str]:
    flags: dict[str, str] = {}
    while rest.startswith("--"):
        word = next(split_words(rest, escape))
        rest = rest[len(word) :].lstrip(BLANKS)
        if word == "--":
            break
        name, equals, value = word[2:].partition("=")
        if name not in _FLAGS[keyword]:
            raise InvalidRequest(f"{keyword} --{printable(name, 60)} is not supported")
        if name in flags:
            raise InvalidRequest(f"--{name} is given twice")
        if name == "link":
            if equals and value.lower() not in ("true", "false"):
                raise InvalidRequest("--link must be true or false")
        elif not value:
            raise InvalidRequest(f"--{name} needs a value, as in --{name}=VALUE")
        flags[name] = value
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


def _heredoc_markers(command: str) -> list[re.Match[str]]:
    if "<<" not in command:
        return []
    markers, operator, sums = [], "", 0
    for word in split_words(command, "\\"):
        if not sums and (marker := _HEREDOC.fullmatch(operator + word)):
            markers.append(marker)
        operator = word if _HEREDOC_OPERATOR.fullmatch(word) else ""
        # Within $(( )), << shifts bits.
        sums = max(0, sums + word.count("((") - word.count("))"))
    return markers


def _script(command: str, markers: list[re.Match[str]], remaining: _Lines) -> str:
    """A here-document by itself is the script. With a command around it, the shell gets all as written."""
    script = [command]
    for marker in markers:
        indent, end = "\t" if marker[1] else "", marker[2] or marker[3] or marker[4]
        body: list[str] = []
        for _, line in remaining:
            if line.lstrip(indent) == end:
                break
            body.append(line.lstrip(indent))
        else:
            raise InvalidRequest(f"no line {printable(end, 60)} ends the here-document")
        script += [*body, end]
    if "".join(command.split()) == markers[0][0]:
        if body and body[0].startswith("#!"):
            raise InvalidRequest("#! in a here-document is not supported: use RUN PROGRAM <<EOF")
        script = body
    return "".join(f"{line}\n" for line in script)
