"""Carries a connection to a guest over a link. TLS cannot close one direction, so an empty frame does."""

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

from space.model.errors import ServiceUnavailable, SpaceError
from space.rpc.channel import Frames
from space.tasks import Tasks, first_of

_STEP_BYTES = 256 * 1024
_LINGER_S = 5


class TunnelledConnection(socket.socket):
    """The api's end. It behaves as the connection itself would, but that it can break half way."""

    on_broken: Callable[[SpaceError], None]
    is_released: asyncio.Event

    @classmethod
    def over(cls, link: Frames, tasks: Tasks) -> "TunnelledConnection":
        near, far = socket.socketpair()
        carried = cls(fileno=near.detach())
        carried.on_broken, carried.is_released = lambda _: None, asyncio.Event()
        far.setblocking(False)
        tasks.start(carried._carry(link, far), "connection to a guest")
        return carried

    async def _carry(self, link: Frames, far: socket.socket) -> None:
        async def receive() -> None:
            try:
                await _deliver(link, far)
            except ConnectionError:
                self.on_broken(ServiceUnavailable("the connection to the sandbox's node broke"))
                return
            await give_up()

        async def send() -> None:
            with suppress(ConnectionError):  # The other direction reports it.
                await _collect(far, link)
            await self.is_released.wait()

        async def give_up() -> None:
            await self.is_released.wait()
            await asyncio.sleep(_LINGER_S)

        try:
            await first_of(receive(), send(), give_up())
        finally:
            link.close()
            far.close()


async def carry(link: Frames, guest: socket.socket) -> None:
    """The node's end. It lasts until the api hangs up."""
    guest.setblocking(False)

    async def receive() -> None:
        await _deliver(link, guest)
        await link.receive_frame()

    async def send() -> None:
        await _collect(guest, link)
        await asyncio.Event().wait()

    await first_of(receive(), send())


async def _deliver(link: Frames, target: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    async for part in link.receive_stream():
        with suppress(OSError):  # One that has closed may still have last words to be read.
            await loop.sock_sendall(target, part)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)


async def _collect(source: socket.socket, link: Frames) -> None:
    loop, part = asyncio.get_running_loop(), None
    while part != b"":
        try:
            part = await loop.sock_recv(source, _STEP_BYTES)
        except OSError:
            part = b""
        await link.send_frame(part)
        await asyncio.sleep(0)  # A socket that is always ready never yields to other connections.
