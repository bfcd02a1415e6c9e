"""The SDK's logic for a command's input, which goes by a WebSocket of its own."""

import json
from binascii import b2a_base64
from collections.abc import Awaitable, Callable
from typing import Any

from space.client.http import Http, error_from
from space.client.sockets import Socket, Unsent
from space.model.errors import ServiceUnavailable

_FRAME_BYTES = 512 * 1024


class InputSocket:
    """Each call returns once the sandbox has taken what it sent. Threads or tasks may share it."""

    def __init__(self, http: Http, attach: Callable[[], Awaitable[dict[str, Any]]]) -> None:
        self._http = http
        self._attach = attach
        self._lock = http.transport.lock()
        self._socket: Socket | None = None

    async def open(self, attach: dict[str, Any]) -> Socket:
        """Connects, which starts the command if nothing has yet."""
        self._socket = socket = await self._http.socket(attach, "?output=false")
        try:
            await wait_for(socket, "process_started")
        except BaseException:
            await self.close()
            raise
        return socket

    async def write(self, data: bytes) -> None:
        async with self._lock:
            for start in range(0, len(data), _FRAME_BYTES):
                encoded = b2a_base64(data[start : start + _FRAME_BYTES], newline=False).decode()
                await self._send("input_accepted", type="input", data_base64=encoded)

    async def control(self, **fields: object) -> None:
        async with self._lock:
            await self._send("control_accepted", **fields)

    async def close(self) -> None:
        socket, self._socket = self._socket, None
        if socket:
            await socket.close()

    async def _send(self, answer: str, /, **fields: object) -> None:
        frame = json.dumps({"seq": 0, **fields})
        try:
            try:
                await (socket := self._socket or await self.open(await self._attach())).send(frame)
            except Unsent:
                await self.close()
                await (socket := await self.open(await self._attach())).send(frame)
            await wait_for(socket, answer)
        except BaseException:
            await self.close()  # Its answer would be taken for the next frame's.
            raise


async def wait_for(socket: Socket, kind: str) -> None:
    while (frame := json.loads(await socket.receive()))["type"] != kind:
        if frame["type"] == "error":
            raise error_from(frame)
        if frame["type"] == "closed":
            raise ServiceUnavailable(f"the server closed the session: {frame['reason']}")
