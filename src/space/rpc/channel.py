"""Length-prefixed JSON messages, and a Unix socket that carries them along with file descriptors."""

import asyncio
import json
import socket
import struct
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import suppress
from typing import Any

from pydantic_core import to_json

from space.guest.waiting import wait_readable
from space.model.errors import SpaceError

_LENGTH = struct.Struct(">I")
_MAX_ATTACHED = 3
_MAX_MESSAGE_BYTES = 16 * 1024 * 1024


class Frames(ABC):
    """A connection that carries frames. Reading raises ConnectionError once the peer has hung up."""

    _next_size: int | None = None
    """The size of a frame whose payload is still unread, so that a cancelled read loses nothing."""

    async def send(self, message: object) -> None:
        await self.send_frame(to_json(message))

    async def receive(self) -> Any:
        return json.loads(await self.receive_frame())

    async def result(self) -> object:
        reply = await self.receive()
        if "error" in reply:
            raise SpaceError.from_json(reply["error"])
        return reply["result"]

    async def send_stream(self, parts: AsyncIterable[bytes]) -> None:
        async for part in parts:
            for start in range(0, len(part), _MAX_MESSAGE_BYTES):
                await self.send_frame(part[start : start + _MAX_MESSAGE_BYTES])
        await self.send_frame(b"")

    async def receive_stream(self) -> AsyncIterator[bytes]:
        while part := await self.receive_frame():
            yield part
            await asyncio.sleep(0)  # Reading what is buffered never yields to other calls.

    async def send_frame(self, payload: bytes) -> None:
        await self._write(_LENGTH.pack(len(payload)) + payload)

    async def receive_frame(self) -> bytes:
        if (size := self._next_size) is None:
            size = self._next_size = _LENGTH.unpack(await self._read(_LENGTH.size))[0]
        if size > _MAX_MESSAGE_BYTES:
            raise ConnectionAbortedError(f"a message of {size} bytes is too large")
        payload = await self._read(size)
        self._next_size = None
        return payload

    @abstractmethod
    def close(self) -> None:
        """Closes after the pending writes."""

    @abstractmethod
    def hang_up(self) -> None:
        """Closes at once. A task that is waiting on the connection gets ConnectionError."""

    @abstractmethod
    async def _write(self, data: bytes) -> None: ...

    @abstractmethod
    async def _read(self, size: int) -> bytes: ...


class Channel(Frames):
    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(False)
        self._socket = connected
        self._loop = asyncio.get_running_loop()
        self._buffer = bytearray()
        self._received: list[socket.socket] = []

    async def send(self, message: object, *attached: socket.socket) -> None:
        payload = to_json(message)
        data = _LENGTH.pack(len(payload)) + payload
        if attached:
            # Callers wait for each answer, so there is room, and this cannot block.
            data = data[socket.send_fds(self._socket, [data], [each.fileno() for each in attached]) :]
        if data:
            await self._write(data)

    def take_sockets(self, limit: int = _MAX_ATTACHED) -> list[socket.socket]:
        taken, self._received = self._received[:limit], self._received[limit:]
        return taken

    def hang_up(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for held in (self._socket, *self._received):
            held.close()

    async def _write(self, data: bytes) -> None:
        await self._loop.sock_sendall(self._socket, data)

    async def _read(self, size: int) -> bytes:
        while len(self._buffer) < size:
            try:
                data, fds, _, _ = socket.recv_fds(self._socket, 65_536, _MAX_ATTACHED)
            except BlockingIOError:
                await wait_readable(self._socket.fileno())
                continue
            self._received += (socket.socket(fileno=fd) for fd in fds)
            if not data:
                raise ConnectionResetError("the peer hung up")
            self._buffer += data
        taken, self._buffer = self._buffer[:size], self._buffer[size:]
        return bytes(taken)
