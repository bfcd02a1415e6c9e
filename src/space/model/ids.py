"""Identifiers: a prefix and a UUIDv7, so that they sort by creation."""

import re
import secrets
import time
from datetime import datetime
from enum import StrEnum
from uuid import UUID

from space.model.errors import InvalidRequest

UUID_PATTERN = "-".join(f"[0-9a-fA-F]{{{digits}}}" for digits in (8, 4, 4, 4, 12))


class IdKind(StrEnum):
    SANDBOX = "sbx"
    OPERATION = "op"
    SESSION = "proc"
    SNAPSHOT = "snap"
    TERMINAL = "term"
    WATCH = "watch"
    PORT = "port"
    VOLUME = "vol"
    BUILD = "bld"

    def new(self) -> str:
        return f"{self}_{uuid7()}"

    def min_at(self, moment: datetime) -> str:
        """Returns an id that sorts before all those made after `moment`."""
        return f"{self}_{UUID(int=int(moment.timestamp() * 1000) << 80)}"

    def parse(self, text: str, field: str) -> str:
        if not re.fullmatch(f"{self}_{UUID_PATTERN}", text):
            raise InvalidRequest(f"{field} must be {self}_ followed by a UUID", field=field)
        return text.lower()


def parse_session_id(text: str) -> str:
    others = (kind for kind in (IdKind.TERMINAL, IdKind.WATCH, IdKind.PORT) if text.startswith(f"{kind}_"))
    return next(others, IdKind.SESSION).parse(text, "session_id")


def uuid7() -> UUID:
    # RFC 9562 method 3: the 12 bits after the milliseconds hold their fraction.
    milliseconds, nanoseconds = divmod(time.time_ns(), 1_000_000)
    fraction = nanoseconds * 4096 // 1_000_000
    return UUID(int=milliseconds << 80 | 7 << 76 | fraction << 64 | 2 << 62 | secrets.randbits(62))


def uuid_of(resource_id: str) -> UUID:
    return UUID(resource_id.partition("_")[2])


def hostname_of(sandbox_id: str) -> str:
    return f"sbx-{sandbox_id[-12:]}"
