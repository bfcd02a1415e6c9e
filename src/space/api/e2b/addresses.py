"""Ids and host names as E2B's SDKs see them, and which sandbox a request names."""

import re
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit
from uuid import UUID

from starlette.datastructures import Headers
from starlette.types import Scope

from space.model.errors import NotFound
from space.model.ids import Kind
from space.model.text import printable

ENVD_PORT = 49_983


def uuid_of(own_id: str) -> UUID:
    return UUID(own_id.partition("_")[2])


def shown(own_id: str) -> str:
    """Valid in a DNS label, and with no dash, at which some programs cut an id."""
    return uuid_of(own_id).hex


def find_id(kind: Kind, text: str) -> str | None:
    """From either spelling."""
    with suppress(ValueError):
        return f"{kind}_{UUID(text.removeprefix(f'{kind}_'))}"
    return None


def own_id(kind: Kind, text: str) -> str:
    if not (found := find_id(kind, text)):
        raise NotFound(f"there is no {kind.name.lower()} {printable(text, 100)}")
    return found


@dataclass(frozen=True)
class Address:
    sandbox: str
    port: int
    is_own_origin: bool
    """Named by Host. If not, it was named by headers, on the API's origin."""


class Addresses:
    def __init__(self, ports_url: str | None) -> None:
        self._base = urlsplit(ports_url) if ports_url else None
        domain = re.escape(self._base.hostname or "" if self._base else "localhost")
        self._host = re.compile(rf"([0-9]{{1,5}})-([0-9a-f]{{32}})\.{domain}\.?(:[0-9]*)?", re.IGNORECASE)

    def domain(self, scope: Scope) -> str:
        own_port = re.search(r":[0-9]{1,5}$", Headers(scope=scope).get("host", ""))
        return self._base.netloc if self._base else f"localhost{own_port[0] if own_port else ''}"

    def of(self, scope: Scope) -> Address | None:
        headers = Headers(scope=scope)
        if match := self._host.fullmatch(headers.get("host", "").strip()):
            return Address(match[2], int(match[1]), True)
        sandbox, port = headers.get("e2b-sandbox-id"), headers.get("e2b-sandbox-port", str(ENVD_PORT))
        return Address(sandbox, int(port), False) if sandbox and re.fullmatch("[0-9]{1,5}", port) else None
