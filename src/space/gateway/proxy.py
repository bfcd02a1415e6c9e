"""The gateway as a client of a company's HTTP proxy."""

import asyncio
import errno
import re
import socket
import time
import zlib
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network

from space.gateway.resolver import LookupFailed, NoSuchName, Resolver
from space.gateway.upstream import Upstream
from space.guest.waiting import wait_readable
from space.linux.routes import is_local
from space.model.egress.decision import ConnectionTarget
from space.model.proxies import Proxies, Proxy, describe_proxy_error

_HTTP_PORT = 80
_ANSWER_TIMEOUT_S = 30
_MAX_HEAD_BYTES = 16 * 1024
# Such a host's resolver may drop queries for external names, and a guest's own gives up after 5 s.
_RESOLVE_TIMEOUT_S = 3
_CACHE_TTL_S = 30
_MAX_CACHED = 4096
_PLACEHOLDERS = IPv4Network("198.18.0.0/15")  # Reserved for benchmarks, so no policy allows it.


def placeholder_for(name: str) -> IPv4Address:
    """The address that a guest gets for a name that only the proxy resolves. Any reaches the gateway."""
    return _PLACEHOLDERS[1 + zlib.crc32(name.encode()) % (_PLACEHOLDERS.num_addresses - 2)]


class ProxyClient:
    def __init__(self, proxies: Proxies, resolver: Resolver, upstream: Upstream) -> None:
        self._proxies = proxies
        self._resolver = resolver
        self._upstream = upstream
        self._timed_out: dict[str, float] = {}
        self._proxy_addresses: dict[str, tuple[float, list[IPv4Address]]] = {}

    @property
    def is_configured(self) -> bool:
        return bool(self._proxies.https or self._proxies.http)

    def choose(self, target: ConnectionTarget) -> Proxy | None:
        if target.is_this_host or not self.is_configured:
            return None
        is_plain_http = target.port == _HTTP_PORT or (target.port is None and not self._proxies.https)
        return self._proxies.choose(target.name, target.port, target.address, is_plain_http=is_plain_http)

    def trusts(self, target: ConnectionTarget) -> bool:
        return self._proxies.trusts(target.name, target.port)

    async def resolve(self, name: str, port: int | None) -> list[ConnectionTarget]:
        """Returns a target for each address, or one without an address if only the proxy can resolve it."""
        if not self.choose(by_name := ConnectionTarget(name, port, is_left_to_proxy=True)):
            addresses = await self._resolver.addresses(name)
        elif not (addresses := await self._try_resolve(name)):
            return [by_name]
        return [self._upstream.classify(name, port, address) for address in addresses]

    async def is_proxy(self, target: ConnectionTarget) -> bool:
        """Whether the target is the proxy itself, which would relay requests that the policy never saw."""
        for proxy in (self._proxies.https, self._proxies.http):
            if proxy and target.port == proxy.port:
                addresses = await self._resolve_proxy(proxy)
                is_here = target.is_this_host and any(map(is_local, addresses))
                if is_here or target.name == proxy.host or target.address in addresses:
                    return True
        return False

    async def dial(
        self, proxy: Proxy, target: ConnectionTarget, connection: socket.socket, *, tunnels: bool
    ) -> socket.socket:
        """Connects to the proxy and, with `tunnels`, through it to the target."""
        try:
            addresses = await self._resolve_proxy(proxy)
            address = addresses[0]
            try:
                await self._upstream.dial(ConnectionTarget(None, proxy.port, address), connection)
            except OSError as error:
                if addresses[0] == address:  # The next connection tries its next address.
                    addresses.append(addresses.pop(0))
                why = f"cannot reach the proxy ({error.strerror or 'it did not answer'})"
                raise OSError(errno.EHOSTUNREACH, why) from None
            if tunnels:
                async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                    await _open_tunnel(connection, proxy, f"{target.address or target.name}:{target.port}")
        except BaseException:
            connection.close()
            raise
        return connection

    async def _try_resolve(self, name: str) -> list[IPv4Address]:
        if self._timed_out.get(name, 0) > time.monotonic():
            return []
        try:
            with suppress(NoSuchName, LookupFailed):
                async with asyncio.timeout(_RESOLVE_TIMEOUT_S):
                    return await self._resolver.addresses(name)
        except TimeoutError:
            self._timed_out.pop(name, None)
            self._timed_out[name] = time.monotonic() + _CACHE_TTL_S
            if len(self._timed_out) > _MAX_CACHED:
                del self._timed_out[next(iter(self._timed_out))]
        return []

    async def _resolve_proxy(self, proxy: Proxy) -> list[IPv4Address]:
        """Resolves with the C library, as the host's other programs do: the name may need a search domain."""
        until, addresses = self._proxy_addresses.get(proxy.host, (0, []))
        if until < time.monotonic():
            with suppress(OSError):
                async with asyncio.timeout(_ANSWER_TIMEOUT_S):
                    found = await asyncio.get_running_loop().getaddrinfo(
                        proxy.host, None, family=socket.AF_INET, type=socket.SOCK_STREAM
                    )
                latest = [IPv4Address(info[4][0]) for info in found]
                addresses = addresses if set(latest) == set(addresses) else latest
            if not addresses:
                raise OSError(errno.EHOSTUNREACH, "cannot find the proxy's address")
            self._proxy_addresses[proxy.host] = time.monotonic() + _CACHE_TTL_S, addresses
        return addresses


class TunnelRefused(OSError):
    """The proxy's own rules forbid the tunnel."""


async def _open_tunnel(connection: socket.socket, proxy: Proxy, authority: str) -> None:
    lines = [f"CONNECT {authority} HTTP/1.1".encode(), f"Host: {authority}".encode()]
    lines += map(b": ".join, proxy.headers)
    connection.sendall(b"\r\n".join([*lines, b"", b""]))  # An empty socket has room for it.
    head = b""
    # Only the head is taken: the origin may speak first, and what it says must stay in the socket.
    while not re.search(rb"\n\r?\n", head):
        await wait_readable(connection.fileno())
        if not (waiting := connection.recv(_MAX_HEAD_BYTES - len(head), socket.MSG_PEEK)):
            break
        end = re.search(rb"\n\r?\n", head + waiting)
        head += connection.recv(end.end() - len(head) if end else len(waiting))
        if len(head) == _MAX_HEAD_BYTES:
            break
    if not (answer := re.fullmatch(rb"HTTP/1\.[01] ([0-9]{3})\b.*\n\r?\n", head, re.DOTALL)):
        raise OSError(errno.EPROTO, "the proxy hung up, or did not answer in HTTP")
    if not 200 <= (status := int(answer[1])) < 300:
        raise (TunnelRefused if status == 403 else OSError)(errno.EPROTO, describe_proxy_error(status))
