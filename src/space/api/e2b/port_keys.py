"""The key that opens a sandbox's public ports. Its id would not do, since lists and logs show that.

The SDKs' `get_host` gives `PORT-ID.DOMAIN`, where the domain is whatever a create or a connect answered.
So the key goes into the domain: as a label, or as a path where a wildcard certificate allows no more labels.
Each API key gets another, which lasts no longer than it does.
"""

from contextlib import suppress
from urllib.parse import urljoin, urlsplit

from starlette.requests import Request
from starlette.responses import Response

from space.api.e2b.addresses import SandboxAddress
from space.control.services.tokens import TokenClaims, TokenService
from space.dataplane.header_filters import COOKIE
from space.dataplane.ports import is_same_origin
from space.dataplane.proxy import Headers


async def verify(
    tokens: TokenService, request: Request, address: SandboxAddress, sandbox_id: str
) -> TokenClaims | None:
    """Returns the claims of the ports key that the request carries, if that is valid."""
    may_use_cookie = address.is_own_origin and (_is_navigation(request) or is_same_origin(request))
    key = address.key or (may_use_cookie and request.cookies.get(COOKIE))
    return await tokens.verify_ports_key(sandbox_id, key) if key else None


def redirect(request: Request, address: SandboxAddress, target: bytes) -> Response | None:
    """Moves the key from a browser's path to a cookie, since a page's own links would omit it."""
    if not (address.is_key_in_path and _is_navigation(request)):
        return None
    headers = {
        "location": "/" + target.decode("latin-1").lstrip("/\\"),
        # Partitioned, so that it also works in another site's frame, and for that site alone.
        "set-cookie": f"{COOKIE}={address.key}; Path=/; Secure; HttpOnly; SameSite=None; Partitioned",
    }
    return Response(status_code=303, headers=headers)


def with_key_in_location(headers: Headers, key: str, host: str, target: bytes) -> Headers:
    """Adds the key to a guest's redirects to its own origin, which would otherwise lose it."""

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
