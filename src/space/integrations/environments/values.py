"""Takes typed values out of a Compose mapping, and remembers the keys that nothing took."""

import re
import shlex
from collections.abc import Collection, Iterator
from typing import Any

from space.model.errors import InvalidRequest
from space.model.text import printable

_NUMBER = r"[0-9]{1,18}(?:\.[0-9]*)?|\.[0-9]+"
_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION = rf"({_NUMBER})({'|'.join(_SECONDS)})"


class Section:
    def __init__(self, values: object, path: str) -> None:
        if not isinstance(values, dict | None):
            raise InvalidRequest(f"{printable(path)} must be a mapping")
        self._path = path
        self._values: dict[str, Any] = dict(values or {})
        self._taken: set[str] = set()
        self._sections: list[Section] = []
        self._refusals: list[str] = []

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def refusals(self) -> list[str]:
        """Names each key, at any depth, that was refused or never taken. An `x-` key is for other tools."""
        left = (key for key in self._values if key not in self._taken and not key.startswith("x-"))
        inner = (refusal for section in self._sections for refusal in section.refusals())
        return [*map(self.name, left), *self._refusals, *inner]

    def name(self, key: str) -> str:
        return printable(f"{self._path}.{key}" if self._path else key)

    def refuse(self, key: str, why: str) -> None:
        self._taken.add(key)
        self._refusals.append(f"{self.name(key)} ({why})")

    def invalid(self, key: str, expected: str) -> InvalidRequest:
        return InvalidRequest(f"{self.name(key)} must be {expected}")

    def take(self, key: str) -> Any:
        self._taken.add(key)
        return self._values.get(key)

    def take_all(self, keys: Collection[str]) -> dict[str, Any]:
        return {key: value for key in keys if (value := self.take(key)) is not None}

    def section(self, key: str) -> "Section":
        return self.adopt(self.take(key), key)

    def adopt(self, values: object, key: str) -> "Section":
        self._sections.append(section := Section(values, self.name(key)))
        return section

    def items(self, key: str) -> list[Any]:
        if not isinstance(value := self.take(key), list | None):
            raise self.invalid(key, "a list")
        return value or []

    def text(self, key: str) -> str | None:
        if isinstance(value := self.take(key), dict | list):
            raise self.invalid(key, "text")
        return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)

    def flag(self, key: str) -> bool:
        text = (self.text(key) or "false").lower()
        if text not in ("true", "yes", "on", "y", "false", "no", "off", "n"):
            raise self.invalid(key, "true or false")
        return text in ("true", "yes", "on", "y")

    def number(self, key: str) -> float | None:
        if (text := self.text(key)) and not re.fullmatch(_NUMBER, text):
            raise self.invalid(key, "a number")
        return float(text) if text else None

    def seconds(self, key: str) -> float | None:
        if not (text := self.text(key)) or text == "0":
            return None
        if not re.fullmatch(f"(?:{_DURATION})+", text):
            raise self.invalid(key, "a duration, such as 30s or 1m30s")
        return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION, text))

    def size_bytes(self, key: str) -> int | None:
        if not (text := self.text(key)):
            return None
        if not (size := re.fullmatch(rf"({_NUMBER}) ?(?:([kmgt])i?)?b?", text.lower())):
            raise self.invalid(key, "a size, such as 512m or 2g")
        return int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))

    def words(self, key: str) -> list[str] | None:
        """Compose splits a string as a shell would, but runs no shell."""
        if isinstance(value := self.take(key), list):
            return [str(word).lower() if isinstance(word, bool) else str(word) for word in value]
        try:
            return None if (text := self.text(key)) is None else shlex.split(text)
        except ValueError:
            raise self.invalid(key, "a list, or text with every quote closed") from None
