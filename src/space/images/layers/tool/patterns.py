"""One part of a path, as a pattern of Go's `filepath.Match`."""

import re

from .limits import BadArchive, quoted

_CHARACTER = r"(?:\\.|[^\\\]-])"
_RANGE = re.compile(rf"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_TOKEN = re.compile(rf"\[\^?+(?:{_CHARACTER}(?:-{_CHARACTER})?+)++\]|\\.|[^\\\[]", re.DOTALL)


def has_wildcard(pattern: bytes) -> bool:
    return bool(re.search(rb"[*?\[]", re.sub(rb"(?s)\\.", b"", pattern)))


def unescaped(pattern: bytes) -> bytes:
    return re.sub(rb"(?s)\\(.)", rb"\1", pattern)


class Wildcard:
    def __init__(self, pattern: bytes) -> None:
        tokens = _TOKEN.findall(text := _characters(pattern))
        if "".join(tokens) != text:
            raise BadArchive(f"{quoted(pattern)} is not a valid pattern")
        runs = [""]
        for token in tokens:
            if token == "*":
                runs.append("")
            else:
                runs[-1] += _expression(token)
        # Each run between stars takes its first fit for good, or many stars would take exponential time.
        middle = "".join(f"(?>.*?{run})" for run in runs[1:-1])
        self._whole = re.compile(runs[0] + middle + (f".*{runs[-1]}" if runs[1:] else ""), re.DOTALL)

    def matches(self, name: bytes) -> bool:
        return bool(self._whole.fullmatch(_characters(name)))


def _expression(token: str) -> str:
    if not token.startswith("["):
        return "." if token == "?" else re.escape(token[-1])
    is_negated = token[1] == "^"
    ends = [(low[-1], (high or low)[-1]) for low, high in _RANGE.findall(token[1 + is_negated : -1])]
    ranges = "".join(f"{re.escape(low)}-{re.escape(high)}" for low, high in ends if low <= high)
    inside = f"[{ranges}]" if ranges else "(?!)"
    return f"(?!{inside})." if is_negated else inside


def _characters(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
