"""A local TCP port that leads to a sandbox's. Each connection is a WebSocket."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from space.client.http import Http, error_from, once
from space.client.input import wait_for
from space.client.sandboxes import path_of
from space.client.sockets import Socket
from space.model.errors import HostError, SpaceError
from space.tasks import Tasks, first_of

OnError = Callable[[SpaceError], object]
"""Gets the error of a connection that failed. By default it is logged."""

# A token opens connections for five minutes.
_RENEW_AFTER_S = 200
_CHUNK_BYTES = 256 * 1024

logger = logging.getLogger("space")


@dataclass(frozen=True)
class Forward:
    host: str
    port: int

    @property
    def url(self) -> str:
        return f"http://[{self.host}]:{self.port}" if ":" in self.host else f"http://{self.host}:{self.port}"


@asynccontextmanager
async def forwarding(
    http: Http, sandbox_id: str, port: int, local: tuple[str, int], on_error: OnError | None
) -> AsyncIterator[Forward]:
    tasks, attach, renewed_at = Tasks(), dict[str, Any](), 0.0

    async def renew() -> None:
        nonlocal attach, renewed_at
        session = await http.call("POST", f"{path_of(sandbox_id)}/port-sessions", {"port": port}, once())
        attach, renewed_at = session["attach"], time.time()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            if time.time() > renewed_at + _RENEW_AFTER_S:
                await renew()
            socket = await http.socket(attach)
            try:
                await wait_for(socket, "attached")
                with suppress(OSError):
                    await first_of(_from_guest(socket, writer), _to_guest(reader, socket))
                writer.close()
            finally:
                await socket.close()
        except SpaceError as error:
            (on_error or (lambda error: logger.warning("port %d: %s", port, error)))(error)
        finally:
            if not writer.is_closing():
                writer.transport.abort()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.start(serve(reader, writer), "forwarded connection")

    await renew()
    try:
        server = await asyncio.start_server(accept, *local)
    except (OSError, OverflowError) as error:
        raise HostError(f"cannot listen on {local[0]} port {local[1]}: {error}") from None
    try:
        yield Forward(*server.sockets[0].getsockname()[:2])
    finally:
        server.close()
        await tasks.aclose()


async def _to_guest(reader: asyncio.StreamReader, socket: Socket) -> None:
    # If the guest has hung up, what it sent before that is still on its way.
    with suppress(SpaceError):
        while data := await reader.read(_CHUNK_BYTES):
            await socket.send(data)
        await socket.send('{"type": "close_stdin"}')
    await asyncio.Event().wait()


async def _from_guest(socket: Socket, writer: asyncio.StreamWriter) -> None:
    writer.transport.set_write_buffer_limits(0)  # So that nothing is unsent at the end.
    while isinstance(message := await socket.receive(), bytes):
        writer.write(message)
        await writer.drain()
    if (frame := json.loads(message))["type"] == "error":
        raise error_from(frame)
