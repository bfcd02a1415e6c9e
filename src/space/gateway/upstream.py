"""The gateway's connections to origins: classifies their addresses, and dials them."""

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

_CONNECT_TIMEOUT_S = 10
_PROTOCOLS = {True: ["h2", "http/1.1"], False: ["http/1.1"]}


class Upstream:
    def __init__(self, ca_file: Path | None, own_endpoints: list[str]) -> None:
        """An endpoint is `ADDRESS:PORT`, or `:PORT` for each of this host's addresses."""
        self._own_endpoints = set(own_endpoints)
        self._ca_file = ca_file
        self._contexts: dict[bool, ssl.SSLContext] = {}

    def classify(self, name: str | None, port: int | None, address: IPv4Address) -> ConnectionTarget:
        is_this_host = is_local(address)
        is_space = f"{address}:{port}" in self._own_endpoints or (
            is_this_host and f":{port}" in self._own_endpoints
        )
        return ConnectionTarget(name, port, address, is_this_host=is_this_host, is_space=is_space)

    def context(self, *, offers_http2: bool) -> ssl.SSLContext:
        """Returns a client context that verifies an origin against the host's trust store."""
        if offers_http2 not in self._contexts:
            context = self._contexts[offers_http2] = ssl.create_default_context()
            # Python 3.13's extra demands turn down many companies' own authorities.
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT
            context.set_alpn_protocols(_PROTOCOLS[offers_http2])
            if self._ca_file:
                context.load_verify_locations(self._ca_file)
        return self._contexts[offers_http2]

    async def dial(self, target: ConnectionTarget, connection: socket.socket) -> socket.socket:
        """Connects by address, so that the address that was checked is the one that is reached."""
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
            # Not the loop's sock_connect, which would hand even an address to the C library's resolver.
            with suppress(BlockingIOError):
                connection.connect((str(target.address), target.port))
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                await wait_writable(connection.fileno())
            if number := connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(number, os.strerror(number))
        except BaseException:
            connection.close()
            raise
        return connection


def reset(connection: socket.socket) -> None:
    """Closes a connection with RST, so that its peer sees an error and not a clean end."""
    with suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()
