"""Passes one HTTP request to a guest's port, and its reply back. After an upgrade, it passes bytes."""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import h11
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from space.dataplane.disconnect import wait_disconnected
from space.dataplane.tunnels import Tunnel
from space.model.errors import GuestError, InvalidRequest, SpaceError
from space.model.limits import MAX_HEAD_BYTES
from space.tasks import first_of

Headers = list[tuple[bytes, bytes]]

UPGRADE = "space.upgrade"
"""In the scope of a WebSocket's request: the reader and writer of its connection."""

_HOP_BY_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-connection",
    b"proxy-authorization",
    b"te",
    b"trailer",
    b"transfer-encoding",
    b"upgrade",
    b"expect",
    b"http2-settings",
}
_CONTROL = re.compile(rb"[\x00-\x08\x0a-\x1f\x7f]")
_MAX_INTERIM_REPLIES = 16
_STEP_BYTES = 256 * 1024


class ProxyExchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.has_started = False
        """Whether the client has been sent any of the reply."""
        self._scope = scope
        self._receive = receive
        self._send = send
        self._http = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)

    async def run(
        self, tunnel: Tunnel, target: bytes, headers: Headers, filter_headers: Callable[[Headers], Headers]
    ) -> None:
        """`filter_headers` is applied to the reply's headers."""
        hop_headers = (
            [(b"connection", b"upgrade"), (b"upgrade", b"websocket")]
            if UPGRADE in self._scope
            else [(b"connection", b"close")]
        )
        if any(name == b"transfer-encoding" for name, _ in headers):
            hop_headers.append((b"transfer-encoding", b"chunked"))
        try:
            request = h11.Request(
                method=self._scope["method"], target=target, headers=_end_to_end(headers) + hop_headers
            )
            head = self._http.send(request)
        except h11.LocalProtocolError:
            raise InvalidRequest("the request's line or headers are not valid HTTP") from None
        await tunnel.write(head)
        if upgrade := await first_of(
            self._forward_response(tunnel, filter_headers), self._forward_body(tunnel)
        ):
            await self._splice(tunnel, filter_headers(_end_to_end(list(upgrade.headers))))

    async def _forward_body(self, tunnel: Tunnel) -> NoReturn:
        # A server may answer and hang up without reading it all. Its answer still counts.
        with suppress(SpaceError, h11.LocalProtocolError):
            while True:
                if (message := await self._receive())["type"] == "http.disconnect":
                    raise ClientDisconnect
                await tunnel.write(
                    self._http.send(h11.Data(message.get("body", b""))) if message.get("body") else b""
                )
                if not message.get("more_body"):
                    await tunnel.write(self._http.send(h11.EndOfMessage()))
                    break
        await wait_disconnected(self._receive)

    async def _forward_response(
        self, tunnel: Tunnel, filter_headers: Callable[[Headers], Headers]
    ) -> h11.InformationalResponse | None:
        for _ in range(_MAX_INTERIM_REPLIES):
            if not isinstance(head := await self._next(tunnel), h11.InformationalResponse):
                break
            if head.status_code == 101:
                return head
        if not isinstance(head, h11.Response) or head.status_code > 599:
            raise _not_http()
        dropped = (b"date", b"content-length") if head.status_code in (204, 304) else (b"date",)
        headers = [(name, value) for name, value in _end_to_end(list(head.headers)) if name not in dropped]
        self.has_started = True
        await self._send(
            {"type": "http.response.start", "status": head.status_code, "headers": filter_headers(headers)}
        )
        while isinstance(event := await self._next(tunnel), h11.Data):
            await self._send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
        await self._send({"type": "http.response.body"})
        return None

    async def _next(self, tunnel: Tunnel) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await tunnel.read())
        except h11.RemoteProtocolError:
            raise _not_http() from None
        await asyncio.sleep(0)  # Reading what is buffered never yields to other requests.
        return event

    async def _splice(self, tunnel: Tunnel, headers: Headers) -> None:
        reader: asyncio.StreamReader
        writer: asyncio.StreamWriter
        reader, writer = self._scope[UPGRADE]

        async def to_guest() -> None:
            while data := await reader.read(_STEP_BYTES):
                await tunnel.write(data)

        async def to_client() -> None:
            while (data := await tunnel.read()) and not writer.is_closing():
                writer.write(data)
                await writer.drain()

        self.has_started = True
        lines = [
            b"HTTP/1.1 101 Switching Protocols",
            b"connection: upgrade",
            b"upgrade: websocket",
            *map(b": ".join, headers),
        ]
        with suppress(OSError):
            if not writer.is_closing():
                writer.write(b"\r\n".join(lines) + b"\r\n\r\n" + self._http.trailing_data[0])
                await first_of(to_guest(), to_client())


def _end_to_end(headers: Headers) -> Headers:
    named = {
        word.strip().lower() for name, value in headers if name == b"connection" for word in value.split(b",")
    }
    # Naming these in Connection must not change where a message ends, or whom it is for.
    dropped = _HOP_BY_HOP | named - {b"content-length", b"host"}
    if any(name == b"transfer-encoding" for name, _ in headers):
        dropped.add(b"content-length")
    return [
        (name, value)
        for name, value in headers
        if name not in dropped and not name.startswith(b"x-space-") and not _CONTROL.search(value)
    ]


def _not_http() -> GuestError:
    return GuestError("what listens on the sandbox's port sent no whole HTTP reply")
