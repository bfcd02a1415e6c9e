"""Puts a caller's text in a URL."""

from collections.abc import Iterable
from urllib.parse import quote

from space.model.errors import InvalidRequest
from space.model.text import is_unicode, printable


def quoted(text: str) -> str:
    if not is_unicode(text):
        raise InvalidRequest(f"{printable(text, 100)} is not UTF-8 text")
    return quote(text, safe="")


def query_of(pairs: Iterable[tuple[str, object]]) -> str:
    return "&".join(f"{quoted(name)}={quoted(str(value))}" for name, value in pairs)
