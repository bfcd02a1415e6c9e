"""A company's HTTP proxy, and which connections go through it."""

import base64
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Network
from typing import Literal, Self
from urllib.parse import quote, unquote

from space.model.egress.addresses import Address, special_kind
from space.model.egress.destinations import Destination

_URL = re.compile(r"(?i)(?:([a-z0-9]+)://)?(?:(.*)@)?([a-z0-9_.-]+)(?::([0-9]{1,5}))?/?")
_EXCEPTION = re.compile(r"(?:\*?\.)?([a-z0-9_][a-z0-9_.-]*?)\.?(?::([0-9]{1,5}))?")
# Last labels that the public DNS does not have, so that only a private address could be behind them.
_PRIVATE_DOMAINS = ("arpa", "corp", "home", "internal", "lan", "local", "localdomain", "localhost", "svc")


@dataclass(frozen=True)
class Proxy:
    host: str
    port: int
    login: tuple[str, str] | None = field(default=None, repr=False)

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises ValueError, which does not quote the text."""
        if not (match := _URL.fullmatch(text.strip())) or not 0 < int(match[4] or 80) < 65_536:
            raise ValueError("must look like http://USER:PASSWORD@proxy.example.com:3128, or be off")
        if (match[1] or "http").lower() != "http":
            raise ValueError("only a proxy with an http:// URL is supported; name one, or set this to off")
        user, _, password = (match[2] or "").partition(":")
        login = (unquote(user), unquote(password)) if match[2] else None
        return cls(match[3].lower(), int(match[4] or 80), login)

    @property
    def url(self) -> str:
        """The proxy's URL, including the password."""
        login = ":".join(quote(part, safe="") for part in self.login) + "@" if self.login else ""
        return f"http://{login}{self.host}:{self.port}"

    @property
    def headers(self) -> list[tuple[bytes, bytes]]:
        if not self.login:
            return []
        return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(":".join(self.login).encode()))]


def describe_proxy_error(status: int) -> str:
    """Describes a proxy's refusal without its own text, which may quote the request and the login."""
    if status in (401, 407):
        return f"the proxy wants a login, or refused the one in the proxy's URL ({status})"
    return f"the proxy answered {status}"


@dataclass(frozen=True)
class NoProxy:
    """The hosts that are dialled directly. A name also stands for those below it."""

    names: Sequence[tuple[str, int | None]] = ()
    networks: Sequence[tuple[IPv4Network, int | None]] = ()
    is_everything: bool = False

    @classmethod
    def parse(cls, text: str) -> Self:
        """Like other programs, skips an entry that it cannot use, such as an IPv6 address."""
        entries = text.lower().replace(",", " ").split()
        names: list[tuple[str, int | None]] = []
        networks: list[tuple[IPv4Network, int | None]] = []
        for entry in entries:
            if match := re.fullmatch(r"([0-9.]+(?:/[0-9]+)?)(?::([0-9]{1,5}))?", entry):
                with suppress(ValueError):
                    networks.append((IPv4Network(match[1], strict=False), int(match[2] or 0) or None))
            elif match := _EXCEPTION.fullmatch(entry):
                names.append((match[1], int(match[2] or 0) or None))
        return cls(names, networks, "*" in entries)

    def has(self, name: str | None, port: int | None, address: Address | None) -> bool:
        ports = [only for domain, only in self.names if f".{name or ''}".endswith(f".{domain}")]
        ports += [only for network, only in self.networks if address and address in network]
        return self.is_everything or None in ports or port in ports

    def __str__(self) -> str:
        """Formats the list as apt, pip and httpx all read it."""
        networks = [(str(network).removesuffix("/32"), port) for network, port in self.networks]
        return ",".join(f"{host}:{port}" if port else host for host, port in (*self.names, *networks))


@dataclass(frozen=True)
class Proxies:
    https: Proxy | None = None
    """The proxy for everything but plain HTTP."""
    http: Proxy | None = None
    exceptions: NoProxy = NoProxy()
    trusted: Sequence[Destination | Literal["*"]] = ()
    """Names whose addresses the operator trusts the proxy to resolve."""

    def choose(
        self, name: str | None, port: int | None, address: Address | None, *, is_plain_http: bool = False
    ) -> Proxy | None:
        """Returns the proxy to use, or None to dial directly. No address means that the name did not resolve.

        No private address is ever asked of the proxy: there it could mean another machine than the one that
        the operator opened.
        """
        proxy = self.http if is_plain_http else self.https
        if not proxy or self.exceptions.has(name, port, address) or (address and special_kind(address)):
            return None
        _, dot, last = (name or "").rpartition(".")
        is_private = not address and (not dot or last in _PRIVATE_DOMAINS)
        return None if is_private and not self._lists(name, port) else proxy

    def trusts(self, name: str | None, port: int | None) -> bool:
        return bool(name) and ("*" in self.trusted or self._lists(name, port))

    @property
    def variables(self) -> dict[str, str]:
        """The proxy variables for set-up's programs. apt reads only lower case."""
        urls = {"https_proxy": self.https, "http_proxy": self.http}
        values = {name: proxy.url for name, proxy in urls.items() if proxy}
        if not values:
            return {}
        values["no_proxy"] = f"localhost,127.0.0.1,{self.exceptions}".rstrip(",")
        if self.exceptions.is_everything:
            values = dict.fromkeys(urls, "") | {"no_proxy": "*"}
        return values | {name.upper(): value for name, value in values.items()}

    def _lists(self, name: str | None, port: int | None) -> bool:
        return any(
            entry != "*" and entry.has_name(name or "") and (port is None or entry.allows_port(port))
            for entry in self.trusted
        )
