"""The key that opens a sandbox's public ports. Its id would not do, since lists and logs show that.

The SDKs' `get_host` gives `PORT-ID.DOMAIN`, where the domain is whatever a create or a connect answered.
So the key goes into the domain: as a label, or as a path where a wildcard certificate allows no more labels.
Each API key gets another, which lasts no longer than it does.
"""

import hmac
from contextlib import suppress
from urllib.parse import urljoin, urlsplit
from uuid import UUID

from starlette.requests import Request
from starlette.responses import Response

from space.api.e2b.addresses import SandboxAddress, uuid_of
from space.control.db import url_signers
from space.control.egress.keyring import Keyring
from space.control.plane import ControlPlane
from space.dataplane.header_filters import COOKIE
from space.dataplane.ports import is_own_doing
from space.dataplane.proxy import Headers
from space.model.credentials import Credential


def keys_of(keyring: Keyring, sandbox_id: str, key_id: UUID) -> list[str]:
    """The current one first. Each ends in its signature, which is all that a label holds."""
    named = f"{Credential.PORTS_KEY}_{uuid_of(sandbox_id).hex}"
    return [named + signature for signature in keyring.signatures(named + key_id.hex)]


async def issued_to(
    plane: ControlPlane, request: Request, address: SandboxAddress, sandbox_id: str
) -> UUID | None:
    """The API key that got the key which the request shows, if that API key is still valid."""
    may_use_cookie = address.is_own_origin and (_is_navigation(request) or is_own_doing(request))
    if not (shown := address.key or (may_use_cookie and request.cookies.get(COOKIE))):
        return None
    async with plane.database.connection() as connection:
        holders = await url_signers.list_valid(connection, sandbox_id)
    keyring = plane.gateways.keyring()
    for _, key_id in holders:
        if any(
            hmac.compare_digest(shown.encode(), key.encode()) for key in keys_of(keyring, sandbox_id, key_id)
        ):
            return key_id
    return None


def redirect(request: Request, address: SandboxAddress, target: bytes) -> Response | None:
    """A page's links leave a path out, so a browser gets the key as a cookie, and is sent on without it."""
    if not (address.is_key_in_path and _is_navigation(request)):
        return None
    headers = {
        "location": "/" + target.decode("latin-1").lstrip("/\\"),
        # Partitioned, so that it also works in another site's frame, and for that site alone.
        "set-cookie": f"{COOKIE}={address.key}; Path=/; Secure; HttpOnly; SameSite=None; Partitioned",
    }
    return Response(status_code=303, headers=headers)


def with_key_in_location(headers: Headers, key: str, host: str, target: bytes) -> Headers:
    """The guest knows nothing of the key in the path, so its redirects to its own origin would lose it."""

    def keyed(location: bytes) -> bytes:
        with suppress(ValueError):
            url = urlsplit(urljoin(f"https://{host}{target.decode('latin-1')}", location.decode("latin-1")))
            if url.scheme in ("http", "https") and url.netloc.lower() == host.lower():
                # With no scheme: a guest that says `http` must not have the key sent in the clear.
                return url._replace(scheme="", netloc="", path=f"/{key}{url.path}").geturl().encode("latin-1")
        return location

    return [(name, keyed(value) if name == b"location" else value) for name, value in headers]


def _is_navigation(request: Request) -> bool:
    return request.method == "GET" and request.headers.get("sec-fetch-mode") == "navigate"
