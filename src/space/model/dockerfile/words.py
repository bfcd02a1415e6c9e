"""Quotes, escapes and variables in the words of an instruction."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from space.model.dockerfile.globs import Glob
from space.model.errors import InvalidRequest
from space.model.limits import MAX_NAME_BYTES, MIB
from space.model.text import printable

MAX_NESTING = 32
MAX_SUBSTITUTED_CHARS = 4 * MIB

BLANKS = " \t\v\f"
# Stands for text that only the base image can tell, while a file is checked without it. No input holds NUL.
UNKNOWN = "\0"

_NAME = re.compile(r"\d+|\w+|[@*#?$!-]")
_MODIFIER = re.compile(r":?[-+?]|##?|%%?|//?")
_PLAIN = re.compile(r"""[^$'"\\`}/]+""")


def check_text(text: str, what: str) -> None:
    if "\0" in text:
        raise InvalidRequest(f"{what} holds a NUL character")
    if re.search("[\ud800-\udfff]", text):
        raise InvalidRequest(f"{what} is not valid Unicode")


def check_size(text: str, what: str, max_bytes: int) -> None:
    if len(text.encode(errors="replace")) - text.count(UNKNOWN) > max_bytes:
        raise InvalidRequest(f"{what} is longer than {max_bytes} bytes")


def boolean(name: str, text: str) -> bool:
    if text.lower() not in ("1", "t", "true", "0", "f", "false"):
        raise InvalidRequest(f"{name} must be true or false")
    return text.lower() in ("1", "t", "true")


def user_name(text: str) -> str:
    """As in BuildKit, an empty user is root."""
    check_size(text, "the user", MAX_NAME_BYTES)
    text = re.sub("^(?=:|$)", "root", text)
    if not re.fullmatch(r"[^\s:]+(:[^\s:]*)?", text):
        raise InvalidRequest(f"'{printable(text.replace(UNKNOWN, '...'))}' is not USER or USER:GROUP")
    return text.removesuffix(":")


def split_first(text: str) -> tuple[str, str]:
    first, *rest = re.split(f"[{BLANKS}]+", text, maxsplit=1)
    return first, "".join(rest)


def split_words(text: str, escape: str) -> Iterator[str]:
    """Splits at blanks outside quotes. The words keep their quotes and escapes."""
    start, quote, escaped = 0, "", False
    for at, char in enumerate(text):
        if escaped:
            escaped = False
        elif char == escape and quote != "'":
            escaped = True
        elif quote:
            quote = "" if char == quote else quote
        elif char in "'\"":
            quote = char
        elif char in BLANKS:
            if at > start:
                yield text[start:at]
            start = at + 1
    if start < len(text):
        yield text[start:]


def unquoted(word: str, escape: str) -> str:
    """Removes quotes and escapes, as for a flag or a here-document's name. Variables stay."""
    kept, quote, escaped = [], "", False
    for char in word:
        if char == escape and not escaped:
            escaped = True
        elif not escaped and char in (quote or "'\""):
            quote = "" if quote else char
        else:
            kept.append(char)
            escaped = False
    return "".join(kept)


@dataclass
class ExpansionBudget:
    """A limit that many words share, since each may be small while together they fill the memory."""

    chars: int = MAX_SUBSTITUTED_CHARS

    def spend(self, chars: int) -> None:
        self.chars -= chars
        if self.chars < 0:
            raise InvalidRequest(f"variables expand to more than {MAX_SUBSTITUTED_CHARS} characters in all")


def expand(
    word: str,
    escape: str,
    lookup: Callable[[str], str | None],
    budget: ExpansionBudget,
    *,
    has_quotes: bool = True,
) -> str:
    """In a here-document, which is read without `has_quotes`, a quote is a character like any other."""
    expanded = _Reader(word, escape, lookup, budget, has_quotes).until("", depth=0, used=True)
    # Otherwise doubling what may well be empty would count as growth.
    return re.sub(f"{UNKNOWN}+", UNKNOWN, expanded)


@dataclass
class _Reader:
    """`used` is false in a branch that is not taken, which is read only for its syntax."""

    word: str
    escape: str
    lookup: Callable[[str], str | None]
    budget: ExpansionBudget
    has_quotes: bool
    at: int = 0

    def until(self, end: str, depth: int, used: bool, *, keeps_escapes: bool = False) -> str:
        pieces = []
        while True:
            pieces.append(self._take(_PLAIN))
            char = self._next()
            if char == end:
                return "".join(pieces)
            if not char:
                raise self._unclosed(end)
            if char == "$":
                pieces.append(self._variable(depth, used))
            elif end == '"':
                escapes = char == self.escape and self.word.startswith(('"', "$", self.escape), self.at)
                pieces.append(self._next() if escapes else char)
            elif char == self.escape:
                pieces.append(char * keeps_escapes + self._next())
            elif char == '"' and self.has_quotes:
                pieces.append(self.until('"', depth, used))
            elif char == "'" and self.has_quotes:
                pieces.append(self._single_quoted())
            else:
                pieces.append(char)

    def _single_quoted(self) -> str:
        start, end = self.at, self.word.find("'", self.at)
        if end < 0:
            raise self._unclosed("'")
        self.at = end + 1
        return self.word[start:end]

    def _variable(self, depth: int, used: bool) -> str:
        if not self.word.startswith("{", self.at):
            name = self._take(_NAME)
            return self._charge(self.lookup(name), used) if name else "$"
        if depth == MAX_NESTING:
            raise InvalidRequest(f"variables are nested more than {MAX_NESTING} deep")
        self.at += 1
        name, modifier = self._take(_NAME), self._take(_MODIFIER)
        if name and modifier:
            modify = self._expand_pattern if modifier[0] in "#%/" else self._expand_conditional
            return modify(name, modifier, depth, used)
        char = self._next()
        if not char:
            raise self._unclosed("}")
        if not name or char != "}":
            raise InvalidRequest(
                f"unsupported substitution in {printable(self.word, 100)}: "
                "write ${NAME}, or follow the name with one of :- - :+ + :? ? # ## % %% / //"
            )
        return self._charge(self.lookup(name), used)

    def _expand_pattern(self, name: str, modifier: str, depth: int, used: bool) -> str:
        replaces = modifier[0] == "/"
        pattern = self.until("/" if replaces else "}", depth + 1, used, keeps_escapes=True)
        replacement = self.until("}", depth + 1, used, keeps_escapes=True) if replaces else ""
        value = self._charge(self.lookup(name), used)
        if UNKNOWN in value + pattern:
            return UNKNOWN
        glob, is_doubled = Glob.parse(pattern), len(modifier) == 2
        if replaces:
            around = glob.split(value, everywhere=is_doubled)
            self.budget.spend(len(replacement) * (len(around) - 1))
            return replacement.join(around)
        trim = glob.without_prefix if modifier[0] == "#" else glob.without_suffix
        return trim(value, longest=is_doubled)

    def _expand_conditional(self, name: str, modifier: str, depth: int, used: bool) -> str:
        value = self.lookup(name)
        if value == UNKNOWN:
            self.until("}", depth + 1, used=False)
            return UNKNOWN
        is_set = bool(value) if modifier[0] == ":" else value is not None
        taken = is_set == (modifier[-1] == "+")
        other = self.until("}", depth + 1, used and taken)
        if not taken:
            return self._charge(value, used)
        if modifier[-1] == "?" and used:
            reason = other.replace(UNKNOWN, "...") or "must be set"
            raise InvalidRequest(f"{printable(name)}: {printable(reason)}")
        return other

    def _charge(self, value: str | None, used: bool) -> str:
        if not value or not used:
            return ""
        self.budget.spend(len(value))
        return value

    def _next(self) -> str:
        self.at += 1
        return self.word[self.at - 1 : self.at]

    def _take(self, pattern: re.Pattern[str]) -> str:
        if not (found := pattern.match(self.word, self.at)):
            return ""
        self.at = found.end()
        return found[0]

    def _unclosed(self, end: str) -> InvalidRequest:
        return InvalidRequest(f"a closing {end} is missing in {printable(self.word, 100)}")
