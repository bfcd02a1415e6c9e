"""The client of a worker. Each call has its own connection, so none can hold up another."""

import asyncio
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from space.model.errors import ServiceUnavailable
from space.rpc.call import Reply
from space.rpc.channel import Channel, Frames
from space.rpc.worker import calls
from space.rpc.worker.calls import WorkerCall
from space.rpc.worker.messages import (
    MachineStatus,
)
from space.telemetry import tracing

STREAMING_CALLS: tuple[type[WorkerCall[Any]], ...] = (calls.PutBlob, calls.ReadBlob, calls.WatchMachines)


class WorkerUnreachable(ServiceUnavailable):
    """The call may or may not have been carried out. Every call is safe to repeat."""


@contextmanager
def traced(call: WorkerCall[Reply]) -> Iterator[dict[str, object]]:
    """Opens the call's span, and yields the request to send."""
    with tracing.calling(f"call {call.method}") as span:
        yield call.encode() | {"trace": span.carrier()}


class BaseWorkerClient(ABC):
    async def call(self, call: WorkerCall[Reply]) -> Reply:
        async with self.open(call) as connection:
            return call.decode_reply(await connection.result())

    async def put_blob(self, owner: UUID, parts: AsyncIterable[bytes]) -> str:
        """Keeps an upload for that organization's builds, and returns its digest."""
        async with self.open(call := calls.PutBlob(owner)) as connection:
            with suppress(BrokenPipeError, ConnectionResetError):  # The worker refused; its reply says why.
                await connection.send_stream(parts)
            return call.decode_reply(await connection.result())

    async def read_blob(self, owner: UUID, digest: str) -> AsyncGenerator[bytes]:
        async with self.open(calls.ReadBlob(owner, digest)) as connection:
            await connection.result()
            async for part in connection.receive_stream():
                yield part

    async def watch(
        self, on_watching: Callable[[], None], on_change: Callable[[MachineStatus], None]
    ) -> None:
        """Reports each machine that ends or whose connections are cut, until the worker goes away."""
        with tracing.resumed(None):  # The watch is no part of the request that happened to start it.
            async with self.open(call := calls.WatchMachines()) as connection:
                await connection.result()
                on_watching()
                while True:
                    on_change(call.decode_reply(await connection.result()))

    @abstractmethod
    async def connect(self, sandbox_id: str) -> socket.socket:
        """Returns a connection to the sandbox's agent. Its traffic never passes through the worker."""

    @abstractmethod
    def open(self, call: WorkerCall[Reply]) -> AbstractAsyncContextManager[Frames]:
        """Sends the call, and yields the connection for its reply. Raises WorkerUnreachable if that fails."""


class WorkerClient(BaseWorkerClient):
    """The client of this host's worker."""

    def __init__(self, socket_path: Path) -> None:
        self._socket_path = str(socket_path)

    async def connect(self, sandbox_id: str) -> socket.socket:
        async with self.open(calls.ConnectAgent(sandbox_id)) as channel:
            await channel.result()
            return channel.take_sockets()[0]

    async def listen(self, sandbox_id: str) -> list[socket.socket]:
        """Returns the TCP and UDP listeners for the sandbox's outbound traffic. Only one caller gets them.

        For a sandbox in a Pod, a third socket leads to that Pod's shim.
        """
        async with self.open(calls.Listen(sandbox_id)) as channel:
            await channel.result()
            return channel.take_sockets()

    @asynccontextmanager
    async def open(self, call: WorkerCall[Reply]) -> AsyncIterator[Channel]:
        connection = socket.socket(socket.AF_UNIX)
        channel = Channel(connection)
        try:
            with traced(call) as request:
                async with asyncio.timeout(call.timeout_s):
                    connection.connect(self._socket_path)  # On a Unix socket this succeeds or fails at once.
                    await channel.send(request)
                    yield channel
        except OSError as error:
            raise WorkerUnreachable("the worker is not answering; it may be restarting") from error
        finally:
            channel.close()
