"""Keyset pagination behind an opaque cursor."""

import base64
import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, TypeVar
from uuid import UUID

from fastapi import Query

from space.api.schemas.responses import Page
from space.control.records.callers import PageRequest
from space.model import limits
from space.model.errors import InvalidRequest
from space.model.ids import UUID_PATTERN

T = TypeVar("T")

Limit = Annotated[
    int, Query(ge=0, description=f"0 means {limits.DEFAULT_PAGE_SIZE}; at most {limits.MAX_PAGE_SIZE} count.")
]
Cursor = Annotated[str | None, Query(max_length=limits.MAX_CURSOR_CHARS)]


def id_of_name(name: str) -> str:
    """Encodes a name in hex, since a cursor cannot hold a dot."""
    return name.encode().hex()


class Paging(PageRequest):
    def __init__(self, listing: str, limit: int, cursor: str | None) -> None:
        """A cursor works only for the `listing` that made it."""
        self._listing = listing
        self._size = min(limit or limits.DEFAULT_PAGE_SIZE, limits.MAX_PAGE_SIZE)
        # One more row than the page holds shows whether there is a next page.
        super().__init__(self._size + 1, None if cursor is None else self._decode(cursor))

    @property
    def last_number(self) -> int:
        return int(self.last_id) if self.last_id and re.fullmatch("[0-9]{1,18}", self.last_id) else 0

    @property
    def last_uuid(self) -> UUID | None:
        return UUID(self.last_id) if self.last_id and re.fullmatch(UUID_PATTERN, self.last_id) else None

    @property
    def last_name(self) -> str:
        """The last name, in a listing whose ids come from `id_of_name`."""
        with suppress(ValueError):
            return bytes.fromhex(self.last_id or "").decode().replace("\0", "")
        return ""

    def page(self, fetched: list[T], id_of: Callable[[T], str]) -> Page[T]:
        data = fetched[: self._size]
        return Page(
            data=data, next_cursor=self.cursor_after(id_of(data[-1])) if len(fetched) > self._size else None
        )

    def cursor_after(self, last_id: str) -> str:
        # The checksum catches mistakes. A forged cursor only skips rows that the caller may see anyway.
        checksum = hashlib.sha256(f"{self._listing} {last_id}".encode()).digest()[:9]
        return f"pc1_{last_id}.{base64.urlsafe_b64encode(checksum).decode()}"

    def _decode(self, cursor: str) -> str:
        match = re.fullmatch(r"pc1_([A-Za-z0-9_-]+)\.[A-Za-z0-9_-]+", cursor)
        if not match or self.cursor_after(match[1]) != cursor:
            raise InvalidRequest("the cursor did not come from this listing", field="cursor")
        return match[1]
