"""The clients of a worker and a gateway on another host, through that host's relay."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from space.model.errors import SpaceError
from space.model.nodes import HostPort, Peer
from space.rpc.call import Reply
from space.rpc.channel import Frames
from space.rpc.cluster.identity import ClusterIdentity
from space.rpc.cluster.tls import TlsConnection
from space.rpc.cluster.tunnel import TunnelledConnection
from space.rpc.gateway import GatewayClient, GatewayUnreachable, Introduce, SandboxGrant
from space.rpc.worker.calls import ConnectAgent, OpenGateway, WorkerCall
from space.rpc.worker.client import STREAMING_CALLS, BaseWorkerClient, WorkerUnreachable, traced
from space.tasks import Tasks

_MAX_IDLE = 4
_MAX_IDLE_S = 300


class RemoteWorker(BaseWorkerClient):
    """Keeps a few connections for reuse, since a TLS handshake costs more than most calls."""

    def __init__(self, identity: ClusterIdentity, peer: Peer, address: HostPort, tasks: Tasks) -> None:
        self._identity = identity
        self._peer = peer
        self._address = address
        self._tasks = tasks
        self._idle: list[tuple[TlsConnection, float]] = []
        self._busy: set[TlsConnection] = set()

    async def connect(self, sandbox_id: str) -> socket.socket:
        async with self._send(ConnectAgent(sandbox_id)) as connection:
            await connection.result()
            self._busy.discard(connection)
            return TunnelledConnection.over(connection, self._tasks)

    async def open_gateway(self, key: str) -> GatewayClient:
        try:
            async with self._send(OpenGateway(key)) as connection:
                await connection.result()
                self._busy.discard(connection)
                return _RemoteGateway(connection)
        except SpaceError as error:
            raise GatewayUnreachable(error.message) from None

    def hang_up(self) -> None:
        """Fails the calls that are under way, which might otherwise wait long for a host that has gone."""
        for connection in (*self._busy, *(connection for connection, _ in self._idle)):
            connection.hang_up()

    @asynccontextmanager
    async def open(self, call: WorkerCall[Reply]) -> AsyncIterator[Frames]:
        async with self._send(call) as connection:
            yield connection
            if not isinstance(call, STREAMING_CALLS) and len(self._idle) < _MAX_IDLE:
                self._busy.discard(connection)
                self._idle.append((connection, time.monotonic()))

    @asynccontextmanager
    async def _send(self, call: WorkerCall[Reply]) -> AsyncIterator[TlsConnection]:
        """Closes the connection afterwards, unless the block takes it out of `_busy`."""
        try:
            with traced(call) as request:
                async with asyncio.timeout(call.timeout_s):
                    self._busy.add(connection := await self._take_connection())
                    try:
                        await connection.send(request)
                        yield connection
                    finally:
                        if connection in self._busy:
                            self._busy.remove(connection)
                            connection.hang_up()
        except OSError as error:
            raise WorkerUnreachable(f"node {self._peer.name} is not answering") from error

    async def _take_connection(self) -> TlsConnection:
        while self._idle:
            connection, since = self._idle.pop()
            if connection.is_open and time.monotonic() < since + _MAX_IDLE_S:
                return connection
            connection.hang_up()
        return await TlsConnection.open(self._identity, self._address, lambda peer: peer == self._peer)


class _RemoteGateway(GatewayClient):
    async def introduce(self, grant: SandboxGrant) -> None:
        if error := await self.call(Introduce(grant)):
            raise SpaceError.from_json(error)
