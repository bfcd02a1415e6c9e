"""Files of KEY=VALUE lines. They hold secrets, so no message quotes any part of one."""

import re

from space.model import limits
from space.model.errors import InvalidRequest
from space.model.text import printable

MAX_ENV_FILE_BYTES = limits.MIB

_BLANK = re.compile(r"(?:[ \t]*+(?:#.*+)?(?:\n|\Z))")
_KEY = re.compile(r"[ \t]*+(?:export[ \t]++(?=\w))?([A-Za-z_][A-Za-z0-9_.-]*+)(?![^ \t\n=])")
_EQUALS = re.compile(r"[ \t]*+=")
_QUOTE = re.compile(r"""[ \t]*+(["'])""")
_UP_TO_UNESCAPED = {mark: re.compile(rf"((?:[^{mark}\\]++|\\.)*+){mark}", re.DOTALL) for mark in "\"'"}
# As in a shell, # starts a comment only after a blank.
_UNQUOTED = re.compile(r"(.*?)(?:[ \t]#.*)?(?:\n|\Z)")


def parse_env_file(text: str, name: str) -> dict[str, str | None]:
    """Parses the file. A bare KEY gives None. Variables and escapes such as `\\n` are not expanded."""
    if _size(text) > MAX_ENV_FILE_BYTES:
        raise InvalidRequest(f"{printable(name)} is longer than {MAX_ENV_FILE_BYTES} bytes")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    env: dict[str, str | None] = {}
    at = 0
    try:
        if "\0" in text:
            at = text.index("\0")
            raise InvalidRequest("there is a NUL character")
        while at < len(text):
            if blank := _BLANK.match(text, at):
                at = blank.end()
                continue
            key, value, end = _entry(text, at)
            env[key] = value
            _check(env, key)
            at = end
    except InvalidRequest as error:
        line = text.count("\n", 0, at) + 1
        raise InvalidRequest(f"{printable(name)}, line {line}: {error.message}") from None
    if sum(_size(key + (value or "")) for key, value in env.items()) > limits.MAX_ENV_BYTES:
        raise InvalidRequest(f"{printable(name)}: the variables have over {limits.MAX_ENV_BYTES} bytes")
    return env


def _entry(text: str, at: int) -> tuple[str, str | None, int]:
    """Returns the key, the value, and the offset of the next line."""
    if key := _KEY.match(text, at):
        if equals := _EQUALS.match(text, key.end()):
            return key[1], *_value(text, equals.end())
        if blank := _BLANK.match(text, key.end()):
            return key[1], None, blank.end()
    raise InvalidRequest(
        "expected KEY=VALUE, with a key of letters, digits and _.- that starts with a letter or _"
    )


def _value(text: str, at: int) -> tuple[str, int]:
    if not (quote := _QUOTE.match(text, at)):
        unquoted = _UNQUOTED.match(text, at)
        assert unquoted
        return unquoted[1].strip(" \t"), unquoted.end()
    return _quoted(text, quote.end(), quote[1])


def _quoted(text: str, at: int, mark: str) -> tuple[str, int]:
    """Backslashes escape only in a value that has an escaped quote, so a Windows path needs no doubling."""
    end = text.find(mark, at)
    if end < 0:
        raise InvalidRequest(f"the value's closing {mark} is missing")
    after_literal = _BLANK.match(text, end + 1)
    # If the line could end at the first quote, as after "C:\", the value does not run on into the next.
    limit = after_literal.end() if after_literal else len(text)
    escaped = _UP_TO_UNESCAPED[mark].match(text, at, limit)
    if escaped and escaped.end() > end + 1 and (after := _BLANK.match(text, escaped.end())):
        return re.sub(rf"\\([\\{mark}])", r"\1", escaped[1]), after.end()
    if not after_literal:
        raise InvalidRequest(
            f"text follows the value's closing {mark}: write a quote inside the value as \\{mark}"
        )
    return text[at:end], after_literal.end()


def _check(env: dict[str, str | None], key: str) -> None:
    if len(key) > limits.MAX_KEY_BYTES:
        raise InvalidRequest(f"the key is longer than {limits.MAX_KEY_BYTES} bytes")
    if _size(env[key] or "") > limits.MAX_ENV_VALUE_BYTES:
        raise InvalidRequest(f"the value is longer than {limits.MAX_ENV_VALUE_BYTES} bytes")
    if len(env) > limits.MAX_ENV_ENTRIES:
        raise InvalidRequest(f"there are more than {limits.MAX_ENV_ENTRIES} variables")


def _size(text: str) -> int:
    return len(text.encode(errors="replace"))
