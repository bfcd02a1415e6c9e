"""A connection as a stream of bytes, with or without TLS, and with small buffers."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import Any, Self, cast

_MAX_UNREAD_BYTES = 128 * 1024
_HANDSHAKE_TIMEOUT_S = 30
_FLUSH_TIMEOUT_S = 60


class ByteStream(asyncio.Protocol):
    def __init__(self) -> None:
        self.on_end: Callable[[bool], object] = lambda is_half_closed: None
        self._unread: list[bytes] = []
        self._unread_bytes = 0
        self._is_paused = False
        self._has_ended = False
        self._failure: Exception | None = None
        self._readable = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._lost = asyncio.Event()

    @classmethod
    async def over(
        cls, connection: socket.socket, tls: ssl.SSLContext | None = None, host: str | None = None
    ) -> Self:
        """Takes ownership of the socket. With `host`, acts as a TLS client that expects that host."""
        loop, stream = asyncio.get_running_loop(), cls()
        options: dict[str, Any] = {"ssl": tls, "ssl_handshake_timeout": _HANDSHAKE_TIMEOUT_S} if tls else {}
        if host and tls:
            await loop.create_connection(lambda: stream, sock=connection, server_hostname=host, **options)
        else:
            await loop.connect_accepted_socket(lambda: stream, connection, **options)
        return stream

    @property
    def speaks_http2(self) -> bool:
        tls = self._transport.get_extra_info("ssl_object")
        return bool(tls and tls.selected_alpn_protocol() == "h2")

    @property
    def is_stale(self) -> bool:
        """Whether the peer has closed or sent data between requests, so that it cannot be reused."""
        return self._has_ended or bool(self._unread)

    async def read(self) -> bytes:
        """Returns what has arrived, or b"" at the end of the stream."""
        if self._unread:
            await asyncio.sleep(0)  # A peer that always has more must not starve the others.
        await self._readable.wait()
        if not self._unread and self._failure:
            raise self._failure
        data = b"".join(self._unread)
        self._unread, self._unread_bytes = [], 0
        if not self._has_ended:
            self._readable.clear()
            if self._is_paused:
                self._is_paused = False
                self._transport.resume_reading()
        return data

    def send(self, data: bytes) -> None:
        if self._transport.is_closing():
            raise ConnectionResetError("the peer has hung up")
        self._transport.write(data)

    async def write(self, data: bytes) -> None:
        self.send(data)
        await self.wait_writable()

    async def wait_writable(self) -> None:
        await self._writable.wait()
        if self._lost.is_set():
            raise ConnectionResetError("the peer has hung up")

    async def finish(self) -> None:
        """Closes the connection once all written data has been sent."""
        self._transport.close()
        async with asyncio.timeout(_FLUSH_TIMEOUT_S):
            await self._lost.wait()

    def abort(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(_MAX_UNREAD_BYTES)

    def data_received(self, data: bytes) -> None:
        self._unread.append(data)
        self._unread_bytes += len(data)
        self._readable.set()
        if self._unread_bytes > _MAX_UNREAD_BYTES and not self._is_paused:
            self._is_paused = True
            self._transport.pause_reading()

    def eof_received(self) -> bool:
        self._has_ended = True
        self._readable.set()
        # A plain client may stop sending and still wait for its response. TLS has no half-close.
        is_plain = self._transport.get_extra_info("ssl_object") is None
        self.on_end(is_plain)
        return is_plain

    def connection_lost(self, exc: Exception | None) -> None:
        self._has_ended, self._failure = True, exc
        self.on_end(False)
        for event in (self._readable, self._writable, self._lost):
            event.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()
