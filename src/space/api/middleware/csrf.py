"""Protects the console against cross-site requests and DNS rebinding."""

from contextlib import suppress
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.requests import Request

from space.model.errors import Forbidden


def require_same_origin(request: Request) -> None:
    host, public_url = request.headers.get("host", ""), request.app.state.settings.public_url
    if not is_own_host(host, public_url):
        raise Forbidden("the console does not answer to this name; the setting public_url gives it one")
    allowed = (
        f"{request.scope['scheme']}://{host.lower()}",
        public_url and _without_default_port(public_url),
    )
    if (origin := request.headers.get("origin")) is not None and origin.lower() not in allowed:
        raise Forbidden("this request comes from another site")


def is_own_host(host: str, public_url: str | None) -> bool:
    """Accepts known names and any IP address: anyone can point a name at this server, but not an address."""
    with suppress(ValueError):
        if (name := urlsplit(f"//{host}").hostname) and not set("@/?#") & set(host):
            return name in ("localhost", urlsplit(public_url or "").hostname) or bool(ip_address(name))
    return False


def _without_default_port(url: str) -> str:
    return url.removesuffix(":443" if url.startswith("https") else ":80")
