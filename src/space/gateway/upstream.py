"""The host's side of the gateway: what it knows of an address, and how it dials one."""

import asyncio
import os
import socket
import ssl
import struct
from contextlib import suppress
from ipaddress import IPv4Address
from pathlib import Path

from space.guest.waiting import wait_writable
from space.linux.routes import is_local
from space.model.egress.decision import ConnectionTarget

_CONNECT_WITHIN_S = 10
_PROTOCOLS = {True: ["h2", "http/1.1"], False: ["http/1.1"]}


class Upstream:
    def __init__(self, more_roots: Path | None, own_endpoints: list[str]) -> None:
        """An endpoint is `ADDRESS:PORT`, or `:PORT` for each of this host's addresses."""
        self._own_endpoints = set(own_endpoints)
        self._more_roots = more_roots
        self._contexts: dict[bool, ssl.SSLContext] = {}

    def goal(self, name: str | None, port: int | None, address: IPv4Address) -> ConnectionTarget:
        is_this_host = is_local(address)
        is_space = f"{address}:{port}" in self._own_endpoints or (
            is_this_host and f":{port}" in self._own_endpoints
        )
        return ConnectionTarget(name, port, address, is_this_host=is_this_host, is_space=is_space)

    def context(self, *, offers_http2: bool) -> ssl.SSLContext:
        """Verifies an origin against the host's trust store."""
        if offers_http2 not in self._contexts:
            context = self._contexts[offers_http2] = ssl.create_default_context()
            # Python 3.13's extra demands turn down many companies' own authorities.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            context.set_alpn_protocols(_PROTOCOLS[offers_http2])
            if self._more_roots:
                context.load_verify_locations(self._more_roots)
        return self._contexts[offers_http2]

    async def dial(self, goal: ConnectionTarget, dialled: socket.socket) -> socket.socket:
        """By address, so that what was judged is what is reached."""
        try:
            dialled.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            dialled.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            dialled.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
            # Not the loop's sock_connect, which would hand even an address to the C library's resolver.
            with suppress(BlockingIOError):
                dialled.connect((str(goal.address), goal.port))
            async with asyncio.timeout(_CONNECT_WITHIN_S):
                await wait_writable(dialled.fileno())
            if number := dialled.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(number, os.strerror(number))
        except BaseException:
            dialled.close()
            raise
        return dialled


def reset(connection: socket.socket) -> None:
    """Closes it so that its peer sees an error, not an end."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()
