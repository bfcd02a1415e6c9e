"""Extends uvicorn with limits on a request's head, WebSocket pass-through, and a quiet idle loop."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from types import FrameType
from typing import Any

import httptools
import uvicorn
from starlette.types import Message, Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from space.dataplane.disconnect import ABORT
from space.dataplane.proxy import UPGRADE
from space.model.limits import HEAD_TIMEOUT_S, MAX_HEAD_BYTES

_STEP_BYTES = 16 * 1024


class _Parser(httptools.HttpRequestParser):
    """Tells uvicorn only of upgrades to WebSocket. Of any other, it keeps where the head ended."""

    upgraded_at = 0

    def __init__(self, protocol: "BoundedProtocol") -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's own parser has.
        self._protocol = protocol

    def feed_data(self, data: Any) -> None:
        try:
            super().feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            if self._protocol.is_websocket():
                raise
            self.upgraded_at = upgrade.args[0]


class BoundedProtocol(HttpToolsProtocol):
    """Limits the size and the duration of a request's head, which anyone can send without a key."""

    _head_bytes = 0
    _head_timer: asyncio.TimerHandle | None = None
    _is_upgraded = False
    _head_to_reparse = b""
    """A head to read again, without the upgrade that it offered."""
    parser: _Parser

    def __init__(self, is_proxied: Callable[[Scope], bool], **options: Any) -> None:
        super().__init__(**options)
        self._is_proxied = is_proxied
        self.parser = _Parser(self)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        is_between_requests = not self.cycle or self.cycle.response_complete
        if is_between_requests:
            self._await_head()
        # In steps, since one read may hold a small head and much of a large body.
        size = _STEP_BYTES if is_between_requests or not self.cycle.more_body else len(data)
        for start in range(0, len(data), size):
            step = data[start : start + size]
            self._head_bytes += min(len(step), _STEP_BYTES)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The request's line and headers exceed {MAX_HEAD_BYTES} bytes.")
            if self.transport.is_closing() or self._is_upgraded:
                return
            super().data_received(step)
            while (head := self._head_to_reparse) and not self.transport.is_closing():
                step = head + step[self.parser.upgraded_at :]
                self._head_to_reparse, self.parser = b"", _Parser(self)
                super().data_received(step)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        # The parser would skip the body, and Java's client for one offers HTTP/2 with every request.
        if (
            self.parser.should_upgrade()
            and not self.is_websocket()
            and self.parser.get_method() != b"CONNECT"
        ):
            line = b"%b %b HTTP/%b" % (
                self.parser.get_method(),
                self.url,
                self.parser.get_http_version().encode(),
            )
            kept = (b": ".join(header) for header in self.headers if header[0] != b"upgrade")
            self._head_to_reparse = b"\r\n".join([line, *kept, b"", b""])
            return
        self._stop_timer()
        self.scope[ABORT] = self.transport.abort  # type: ignore[literal-required]
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._head_to_reparse:
            super().on_message_complete()

    def handle_websocket_upgrade(self) -> None:
        self._is_upgraded = True
        path, _, query = self.url.partition(b"?")
        scope: Scope = {**self.scope, "path": path.decode("latin-1"), "raw_path": path, "query_string": query}
        if not self._is_proxied(scope):
            super().handle_websocket_upgrade()
            return
        self.connections.discard(self)
        protocol = asyncio.StreamReaderProtocol(reader := asyncio.StreamReader())
        self.transport.set_protocol(protocol)
        protocol.connection_made(self.transport)
        scope[UPGRADE] = reader, asyncio.StreamWriter(self.transport, protocol, reader, self.loop)
        self.tasks.add(task := self.loop.create_task(self._serve_upgrade(scope)))
        task.add_done_callback(self.tasks.discard)

    async def _serve_upgrade(self, scope: Scope) -> None:
        """The application sees a request with no body. Any answer but an upgrade is the last reply."""
        reader, writer = scope[UPGRADE]
        waiting: list[Message] = [{"type": "http.request"}]

        async def receive() -> Message:
            if waiting:
                return waiting.pop()
            with suppress(OSError):  # A client sends nothing until it has the answer.
                await reader.read(1)
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            data = message.get("body", b"")
            if message["type"] == "http.response.start":
                lines = [b"HTTP/1.1 %d " % message["status"], *map(b": ".join, message["headers"])]
                data = b"\r\n".join([*lines, b"connection: close", b"", b""])
            with suppress(OSError):
                if not writer.is_closing():
                    writer.write(data)
                    await writer.drain()

        try:
            await self.app(scope, receive, send)
        finally:
            writer.close()

    def is_websocket(self) -> bool:
        headers = dict(self.headers)
        options = [option.strip() for option in headers.get(b"connection", b"").lower().split(b",")]
        return b"upgrade" in options and headers.get(b"upgrade", b"").lower() == b"websocket"

    def _await_head(self) -> None:
        self._head_timer = self._head_timer or self.loop.call_later(HEAD_TIMEOUT_S, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None


class ApiServer(uvicorn.Server):
    """Waits for signals. uvicorn polls for them ten times a second, much of an idle server's work."""

    def __init__(
        self,
        config: uvicorn.Config,
        before_shutdown: Callable[[], Awaitable[None]],
        after_shutdown: Callable[[], Awaitable[None]],
    ) -> None:
        """Nothing after `serve` runs: uvicorn raises the signal again, which ends the process."""
        super().__init__(config)
        self._before_shutdown = before_shutdown
        self._after_shutdown = after_shutdown
        self._loop = asyncio.get_running_loop()
        self._signalled = asyncio.Event()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        super().handle_exit(sig, frame)
        self._loop.call_soon_threadsafe(self._signalled.set)

    async def main_loop(self) -> None:
        while not await self.on_tick(0):  # Which renews the Date header.
            with suppress(TimeoutError):
                await asyncio.wait_for(self._signalled.wait(), 1)
            self._signalled.clear()
        await self._before_shutdown()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await self._after_shutdown()
