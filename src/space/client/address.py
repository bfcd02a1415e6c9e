"""Which server to talk to."""

import os
import socket
import sys
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from space.client import saved_logins
from space.installation import Installation
from space.model.errors import HostError, InvalidRequest, ServiceUnavailable, Unauthorized
from space.model.text import is_unicode

if TYPE_CHECKING:
    from ssl import SSLContext


@dataclass(frozen=True)
class ServerAddress:
    url: str
    data_plane_url: str
    api_key: str = field(repr=False)

    def may_use_proxy(self) -> bool:
        """A proxy must not be handed the key of a server on this machine."""
        return not _is_this_machine(urlsplit(self.url).hostname or "")

    def tls_context(self) -> "SSLContext | None":
        """Loading certificates takes longer than creating a sandbox, and plain HTTP has none to verify."""
        if not any(urlsplit(url).scheme == "https" for url in (self.url, self.data_plane_url)):
            return None
        import ssl

        import certifi

        if file := os.environ.get("SSL_CERT_FILE"):
            return ssl.create_default_context(cafile=file)
        if directory := os.environ.get("SSL_CERT_DIR"):
            return ssl.create_default_context(capath=directory)
        return ssl.create_default_context(cafile=certifi.where())


def configured_url() -> str | None:
    """Returns the URL of a configured server, or None to use the one on this machine."""
    return login.url if (login := saved_logins.chosen()) else _url_of_environment()


def _url_of_environment() -> str | None:
    return None if _has_context() else os.environ.get("SPACE_API_URL", "").strip() or None


def _has_context() -> bool:
    return bool(os.environ.get("SPACE_CONTEXT", "").strip())


def find_address(url: str | None = None, api_key: str | None = None) -> ServerAddress:
    """Looks in the arguments, then the environment or a context, then this machine's installation."""
    if not url and (login := saved_logins.chosen()):
        url, api_key = login.url, api_key or login.api_key
    data_plane_url = None if url else _url_of_environment() and os.environ.get("SPACE_DATA_PLANE_URL")
    url = url or _url_of_environment()
    if url or not _has_context():
        api_key = api_key or os.environ.get("SPACE_API_KEY") or os.environ.get("SPACE_API_TOKEN")
    if not url:  # The local key goes to the local server only.
        local = local_address(Installation.configured(has_key=bool(api_key)), api_key)
        url, api_key = local.url, local.api_key
    if not api_key:
        raise Unauthorized("no API key is set: set SPACE_API_KEY")
    if not (api_key := api_key.strip()).isascii() or not api_key.isprintable():
        raise Unauthorized("the API key holds characters that no key has")
    return ServerAddress(origin_of(url), origin_of(data_plane_url or url), api_key)


def local_address(installation: Installation, api_key: str | None = None) -> ServerAddress:
    try:
        if installation.is_private:
            _require_own_server(installation)
        if not (url := installation.url_file.read_text()):
            raise ServiceUnavailable(
                "this host is only a node of a cluster: set SPACE_API_URL and SPACE_API_KEY"
            )
        return ServerAddress(url, url, api_key or _local_key(installation))
    except FileNotFoundError:
        raise ServiceUnavailable(
            "no server is up here: run `space up --detach`, or set SPACE_API_URL"
        ) from None
    except PermissionError:
        raise HostError(
            "only root and the group `space` can read this server's API keys",
            hint='Join the group and log in again, or run: eval "$(sudo space env)"',
        ) from None


def _require_own_server(installation: Installation) -> None:
    # Its URL outlasts a reboot, after which another user may be listening there.
    if not installation.is_up():
        raise FileNotFoundError
    # In a place such as /tmp, another user could have made the directory first, with a server in it.
    if sys.platform != "win32" and installation.data_dir.stat().st_uid != os.geteuid():
        raise HostError(
            f"{installation.data_dir} belongs to another user", hint="Choose another with SPACE_DATA_DIR."
        )


def _local_key(installation: Installation) -> str:
    try:
        return installation.api_key_file.read_text().strip()
    except PermissionError:
        if not installation.group_key_file.exists():
            raise HostError(
                "only root can read the local API key, since the server admits no group",
                hint='Run: eval "$(sudo space env)". Or, for a private server, set SPACE_GROUP=off.',
            ) from None
    return installation.group_key_file.read_text().strip()


def origin_of(url: str) -> str:
    try:
        parts = urlsplit(url.strip())
        is_http = parts.scheme in ("http", "https") and is_unicode(url)
        if is_http and parts.hostname and parts.port != 0 and not parts.username:
            return parts.geturl().rstrip("/").removesuffix("/v1")
    except ValueError:
        pass
    raise InvalidRequest("the server's URL must look like https://space.example.com or http://127.0.0.1:8080")


def _is_this_machine(host: str) -> bool:
    try:
        family = socket.AF_INET if ip_address(host).version == 4 else socket.AF_INET6
        with socket.socket(family) as probe:
            probe.bind((host, 0))
    except (ValueError, OSError):
        return f".{host}".endswith(".localhost")
    return True
