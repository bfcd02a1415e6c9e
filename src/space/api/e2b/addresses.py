"""Ids and host names as E2B's SDKs see them, and which sandbox a request names."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit
from uuid import UUID

from starlette.datastructures import Headers
from starlette.types import Scope

from space.model.credentials import Credential
from space.model.errors import NotFound
from space.model.ids import IdKind, uuid_of
from space.model.text import printable

ENVD_PORT = 49_983

_KEY_IN_PATH = re.compile(rf"/({Credential.PORTS_KEY}_[0-9a-f]{{64}})(?=/|$)".encode())
_LABEL_CHARS = 32


def e2b_id(native_id: str) -> str:
    """Returns an id in E2B's form: valid in a DNS label, and with no dash, at which some programs cut it."""
    return uuid_of(native_id).hex


def find_id(kind: IdKind, text: str) -> str | None:
    """Returns the native id for either form of an id, or None if it is malformed."""
    with suppress(ValueError):
        return f"{kind}_{UUID(text.removeprefix(f'{kind}_'))}"
    return None


def native_id(kind: IdKind, text: str) -> str:
    if not (found := find_id(kind, text)):
        raise NotFound(f"there is no {kind.name.lower()} {printable(text, 100)}")
    return found


@dataclass(frozen=True)
class SandboxAddress:
    sandbox: str
    port: int
    is_own_origin: bool
    """Named by Host. If not, it was named by headers, on the API's origin."""
    key: str | None = field(default=None, repr=False)
    """The ports key that the request carries."""
    is_key_in_path: bool = False


class SandboxAddresses:
    def __init__(self, ports_url: str | None) -> None:
        self._base = urlsplit(ports_url) if ports_url else None
        domain = re.escape(self._base.hostname or "" if self._base else "localhost")
        self._host = re.compile(
            rf"([0-9]{{1,5}})-([0-9a-f]{{32}})\.(?:([0-9a-f]{{{_LABEL_CHARS}}})\.)?{domain}\.?(:[0-9]*)?",
            re.IGNORECASE,
        )

    def domain(self, scope: Scope, key: str | None = None) -> str:
        api_port = re.search(r":[0-9]{1,5}$", Headers(scope=scope).get("host", ""))
        domain = self._base.netloc if self._base else f"localhost{api_port[0] if api_port else ''}"
        if not key:
            return domain
        # A wildcard certificate covers only one label, which the port and the id take.
        is_tls = self._base and self._base.scheme == "https"
        return f"{domain}/{key}" if is_tls else f"{key[-_LABEL_CHARS:]}.{domain}"

    def take_key_from_path(self, scope: Scope) -> None:
        """Removes a ports key from the path before routing, so that nothing else sees it there."""
        match = _KEY_IN_PATH.match(scope["raw_path"])
        if match and (address := self.of(scope)) and address.is_own_origin:
            scope["ports_key"] = match[1].decode()
            scope["raw_path"] = scope["raw_path"][match.end() :] or b"/"
            scope["path"] = scope["path"][match.end() :] or "/"

    def of(self, scope: Scope) -> SandboxAddress | None:
        headers = Headers(scope=scope)
        if match := self._host.fullmatch(headers.get("host", "").strip()):
            in_label = match[3] and f"{Credential.PORTS_KEY}_{match[2]}{match[3]}".lower()
            return SandboxAddress(
                match[2], int(match[1]), True, scope.get("ports_key", in_label), "ports_key" in scope
            )
        sandbox, port = headers.get("e2b-sandbox-id"), headers.get("e2b-sandbox-port", str(ENVD_PORT))
        return (
            SandboxAddress(sandbox, int(port), False)
            if sandbox and re.fullmatch("[0-9]{1,5}", port)
            else None
        )
