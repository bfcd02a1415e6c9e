"""The client of a worker. Each call has its own connection, so none can hold up another."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from space.model.errors import ServiceUnavailable, SpaceError
from space.rpc.channel import Channel
from space.rpc.messages import Description, MachineSpec, Pool, StartPath, Status

_CALL_WITHIN_S = 60
# A first start may unpack a large template and boot it under emulation.
_START_WITHIN_S = 1800

_DESCRIPTION = TypeAdapter(Description)
_STATUSES = TypeAdapter(list[Status])


class WorkerUnreachable(ServiceUnavailable):
    """The call may or may not have been carried out. Every call is safe to repeat."""


class WorkerClient:
    def __init__(self, socket_path: Path) -> None:
        self._socket_path = str(socket_path)

    async def describe(self) -> Description:
        return _DESCRIPTION.validate_json(json.dumps(await self._call("describe")))

    async def set_pools(self, pools: list[Pool]) -> None:
        await self._call("set_pools", pools=pools)

    async def start(self, sandbox_id: str, generation: int, spec: MachineSpec) -> StartPath:
        path = await self._call(
            "start", _START_WITHIN_S, sandbox_id=sandbox_id, generation=generation, spec=spec
        )
        return StartPath(path)

    async def remove(self, sandbox_id: str, generation: int) -> None:
        await self._call("remove", _START_WITHIN_S, sandbox_id=sandbox_id, generation=generation)

    async def statuses(self) -> list[Status]:
        return _STATUSES.validate_python(await self._call("statuses"))

    async def connect(self, sandbox_id: str) -> socket.socket:
        """A connection to the sandbox's agent. What crosses it never passes through the worker."""
        async with self._calling("connect", _CALL_WITHIN_S, sandbox_id=sandbox_id) as channel:
            await _result(channel)
            return channel.take_sockets()[0]

    async def listen(self, sandbox_id: str) -> list[socket.socket]:
        """The listeners, TCP and UDP, that get the sandbox's outbound traffic. Only one may hold them."""
        async with self._calling("listen", _CALL_WITHIN_S, sandbox_id=sandbox_id) as channel:
            await _result(channel)
            return channel.take_sockets()

    async def watch(self, on_watching: Callable[[], None], on_ended: Callable[[Status], None]) -> None:
        """Reports each machine that ends, until the worker goes away."""
        async with self._calling("watch", None) as channel:
            await _result(channel)
            on_watching()
            while True:
                on_ended(Status(**await _result(channel)))

    async def _call(self, method: str, timeout_s: float = _CALL_WITHIN_S, /, **arguments: object) -> Any:
        async with self._calling(method, timeout_s, **arguments) as channel:
            return await _result(channel)

    @asynccontextmanager
    async def _calling(
        self, method: str, timeout_s: float | None, /, **arguments: object
    ) -> AsyncIterator[Channel]:
        connection = socket.socket(socket.AF_UNIX)
        channel = Channel(connection)
        try:
            async with asyncio.timeout(timeout_s):
                connection.connect(self._socket_path)  # On a Unix socket this succeeds or fails at once.
                await channel.send({"method": method, "arguments": arguments})
                yield channel
        except OSError as error:
            raise WorkerUnreachable("the worker is not answering; it may be restarting") from error
        finally:
            channel.close()


async def _result(channel: Channel) -> Any:
    reply = await channel.receive()
    if "error" in reply:
        raise SpaceError.from_json(reply["error"])
    return reply["result"]
