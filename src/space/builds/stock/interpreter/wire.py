"""HTTP, one request to a connection, so that the end of a connection means that its client has gone."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import NoReturn

import h11

from .limits import MAX_BODY_BYTES, MAX_HEAD_BYTES, MIB, REQUEST_WITHIN_S, Refusal
from .runs import Event

_STEP_BYTES = 256 * 1024
_LINGER_S = 2


class Exchange:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.method = self.path = ""
        self.body = bytearray()
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.SERVER, MAX_HEAD_BYTES)

    async def read(self) -> None:
        too_large = Refusal(413, f"the body must be at most {MAX_BODY_BYTES // MIB} MiB")
        while True:
            match event := self._http.next_event():
                case h11.Request():
                    self.method, self.path = event.method.decode(), event.target.decode().partition("?")[0]
                    if int(dict(event.headers).get(b"content-length", 0)) > MAX_BODY_BYTES:
                        raise too_large
                    if self._http.they_are_waiting_for_100_continue:
                        self._write(h11.InformationalResponse(status_code=100, headers=[]))
                case h11.Data():
                    self.body += event.data
                    if len(self.body) > MAX_BODY_BYTES:
                        raise too_large
                case h11.EndOfMessage():
                    return
                case h11.ConnectionClosed():
                    raise ConnectionResetError
                case _:
                    self._http.receive_data(await self._reader.read(_STEP_BYTES))

    def reply(self, body: object, status: int = 200) -> None:
        """Text goes as it is, since clients show a refusal's body as its message."""
        is_text = isinstance(body, str)
        data = (str(body) if is_text else json.dumps(body)).encode(errors="replace")
        kind = "text/plain; charset=utf-8" if is_text else "application/json"
        self._begin(status, kind, ("content-length", str(len(data))))
        if self.method != "HEAD":
            self._write(h11.Data(data))
        self.end()

    def begin_events(self) -> None:
        self._begin(200, "application/x-ndjson")

    async def send(self, events: list[Event]) -> None:
        # Only ASCII, and no empty line: some clients also split at U+2028, and parse every line.
        if events:
            self._write(h11.Data("".join(json.dumps(event) + "\n" for event in events).encode()))
            await self._writer.drain()

    def end(self) -> None:
        self._write(h11.EndOfMessage())

    async def wait_gone(self) -> NoReturn:
        while await self._reader.read(_STEP_BYTES):
            pass
        raise ConnectionResetError

    def _begin(self, status: int, kind: str, *more: tuple[str, str]) -> None:
        headers = [("content-type", kind), ("connection", "close"), *more]
        self._write(h11.Response(status_code=status, headers=headers, reason=HTTPStatus(status).phrase))

    def _write(self, event: h11.Event) -> None:
        self._writer.write(self._http.send(event) or b"")


Answer = Callable[[Exchange], Awaitable[None]]


async def serve(port: int, answer: Answer) -> None:
    # The agent's tunnels come from the guest's own loopback.
    server = await asyncio.start_server(partial(_converse, answer), "127.0.0.1", port, backlog=512)
    await server.serve_forever()


async def _converse(answer: Answer, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    exchange = Exchange(reader, writer)
    try:
        try:
            async with asyncio.timeout(REQUEST_WITHIN_S):
                await exchange.read()
            await answer(exchange)
        except h11.RemoteProtocolError as failure:
            exchange.reply("the request is not valid HTTP", failure.error_status_hint)
        except Refusal as refusal:
            exchange.reply(str(refusal), refusal.status)
            # Closing with some of the body unread would reset the connection, and lose the reply.
            with suppress(TimeoutError):
                async with asyncio.timeout(_LINGER_S):
                    await exchange.wait_gone()
    except* OSError:
        writer.transport.abort()
    finally:
        writer.close()
