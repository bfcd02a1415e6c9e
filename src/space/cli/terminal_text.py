"""A guest's output, made safe to show on a terminal."""

import codecs
import re

_COLOUR = r"\x1b\[[0-9;:]{0,64}m"
_SEQUENCE = r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}[@-~]|\][^\x07\x1b\n]{0,256}(?:\x07|\x1b\\)|[()][0-~]|[0-Z^-~])"
_CONTROL = re.compile(rf"({_COLOUR})|{_SEQUENCE}|\x07|([\x00-\x07\x0b\x0c\x0e-\x1f\x7f-\x9f])")
_UNFINISHED = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]{0,4}|\][^\x07\x1b\n]{0,256}\x1b?|[()])?\Z")


class TerminalFilter:
    """Keeps text and colours. It drops the other escape sequences, and shows stray control characters."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def feed(self, data: bytes, *, is_last: bool = False) -> str:
        text = self._held + self._decoder.decode(data, is_last)
        unfinished = None if is_last else _UNFINISHED.search(text)
        end = unfinished.start() if unfinished else len(text)
        self._held = text[end:]
        return _CONTROL.sub(_replace, text[:end])


def _replace(match: re.Match[str]) -> str:
    colour, stray = match.groups()
    return colour or (ascii(stray)[1:-1] if stray else "")
