"""The symbolic modes of `--chmod`, such as `u=rwX,go=rX`. As in BuildKit, there is no umask."""

import re

_CLAUSE = re.compile(r"([ugoa]*)((?:[-+=](?:[ugo]|[rwxXst]*))+)")
_WHO = {"u": 0o4700, "g": 0o2070, "o": 0o1007, "a": 0o7777}
_BITS = {"r": 0o444, "w": 0o222, "x": 0o111, "s": 0o6000, "t": 0o1000}
_SHIFTS = {"u": 6, "g": 3, "o": 0}


def is_symbolic(text: str) -> bool:
    return len(text) <= 64 and all(_CLAUSE.fullmatch(clause) for clause in text.split(","))


def changed(mode: int, symbols: str, is_directory: bool) -> int:
    """Applies `symbols`, which has passed `is_symbolic`, to a mode."""
    bits_of = _BITS | {"X": 0o111 if is_directory or mode & 0o111 else 0}
    for who, actions in _CLAUSE.findall(symbols):
        mask = sum(_WHO[each] for each in ({"a"} if "a" in who or not who else set(who)))
        for operator, letters in re.findall("([-+=])([^-+=]*)", actions):
            bits = 0
            for letter in letters:
                bits |= (mode >> _SHIFTS[letter] & 7) * 0o111 if letter in _SHIFTS else bits_of[letter]
            if operator == "=":
                mode &= ~mask
            mode = mode & ~(bits & mask) if operator == "-" else mode | bits & mask
    return mode
