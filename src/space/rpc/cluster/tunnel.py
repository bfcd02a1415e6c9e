"""Tunnels a connection to a guest over TLS. TLS cannot close one direction, so an empty frame does that."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from space.model.errors import ServiceUnavailable, SpaceError
from space.rpc.channel import Frames
from space.tasks import Tasks, first_of

_CHUNK_BYTES = 256 * 1024
_LINGER_S = 5


class TunnelledConnection(socket.socket):
    """The api's end. It behaves like the connection itself, except that the tunnel can break."""

    on_broken: Callable[[SpaceError], None]
    is_released: asyncio.Event

    @classmethod
    def over(cls, connection: Frames, tasks: Tasks) -> "TunnelledConnection":
        near, far = socket.socketpair()
        tunnelled = cls(fileno=near.detach())
        tunnelled.on_broken, tunnelled.is_released = lambda _: None, asyncio.Event()
        far.setblocking(False)
        tasks.start(tunnelled._run(connection, far), "connection to a guest")
        return tunnelled

    async def _run(self, connection: Frames, far: socket.socket) -> None:
        async def receive() -> None:
            try:
                await _frames_to_socket(connection, far)
            except ConnectionError:
                self.on_broken(ServiceUnavailable("the connection to the sandbox's node broke"))
                return
            await linger()

        async def send() -> None:
            with suppress(ConnectionError):  # The other direction reports it.
                await _socket_to_frames(far, connection)
            await self.is_released.wait()

        async def linger() -> None:
            await self.is_released.wait()
            await asyncio.sleep(_LINGER_S)

        try:
            await first_of(receive(), send(), linger())
        finally:
            connection.close()
            far.close()


async def serve(connection: Frames, guest: socket.socket) -> None:
    """Runs the node's end, until the api hangs up."""
    guest.setblocking(False)

    async def receive() -> None:
        await _frames_to_socket(connection, guest)
        await connection.receive_frame()

    async def send() -> None:
        await _socket_to_frames(guest, connection)
        await asyncio.Event().wait()

    await first_of(receive(), send())


async def _frames_to_socket(connection: Frames, target: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    async for part in connection.receive_stream():
        with suppress(OSError):  # A socket that has closed may still have data to read.
            await loop.sock_sendall(target, part)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


async def _socket_to_frames(source: socket.socket, connection: Frames) -> None:
    loop, part = asyncio.get_running_loop(), None
    while part != b"":
        try:
            part = await loop.sock_recv(source, _CHUNK_BYTES)
        except OSError:
            part = b""
        await connection.send_frame(part)
        await asyncio.sleep(0)  # A socket that is always ready never yields to other connections.
