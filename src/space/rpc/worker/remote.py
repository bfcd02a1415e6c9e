"""The clients of a worker and a gateway on another host, through that host's relay."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from space.model.errors import SpaceError
from space.model.nodes import HostPort, Peer
from space.rpc.channel import Frames
from space.rpc.cluster.identity import ClusterIdentity
from space.rpc.cluster.tls import TlsConnection
from space.rpc.cluster.tunnel import TunnelledConnection
from space.rpc.gateway import GatewayClient, GatewayUnreachable, SandboxGrant
from space.rpc.worker.client import CALL_WITHIN_S, STREAMING_CALLS, WorkerCalls, WorkerUnreachable, requesting
from space.tasks import Tasks

_MAX_IDLE = 4
_MAX_IDLE_S = 300


class RemoteWorker(WorkerCalls):
    """A handshake costs more than most calls, so a few connections are kept for the next."""

    def __init__(self, identity: ClusterIdentity, peer: Peer, address: HostPort, tasks: Tasks) -> None:
        self._identity = identity
        self._peer = peer
        self._address = address
        self._tasks = tasks
        self._idle: list[tuple[TlsConnection, float]] = []
        self._busy: set[TlsConnection] = set()

    async def connect(self, sandbox_id: str) -> socket.socket:
        async with self._asking("connect", CALL_WITHIN_S, {"sandbox_id": sandbox_id}) as link:
            await link.result()
            self._busy.discard(link)
            return TunnelledConnection.over(link, self._tasks)

    async def open_gateway(self, key: str) -> GatewayClient:
        try:
            async with self._asking("gateway", CALL_WITHIN_S, {"key": key}) as link:
                await link.result()
                self._busy.discard(link)
                return _RemoteGateway(link)
        except SpaceError as error:
            raise GatewayUnreachable(error.message) from None

    def hang_up(self) -> None:
        """Fails the calls that are under way, which might otherwise wait long for a host that has gone."""
        for link in (*self._busy, *(link for link, _ in self._idle)):
            link.hang_up()

    @asynccontextmanager
    async def _calling(
        self, method: str, timeout_s: float | None, /, **arguments: object
    ) -> AsyncIterator[Frames]:
        async with self._asking(method, timeout_s, arguments) as link:
            yield link
            if method not in STREAMING_CALLS and len(self._idle) < _MAX_IDLE:
                self._busy.discard(link)
                self._idle.append((link, time.monotonic()))

    @asynccontextmanager
    async def _asking(
        self, method: str, timeout_s: float | None, arguments: dict[str, Any]
    ) -> AsyncIterator[TlsConnection]:
        """The link is closed afterwards, unless the block takes it out of `_busy`."""
        try:
            with requesting(method, arguments) as request:
                async with asyncio.timeout(timeout_s):
                    self._busy.add(link := await self._link())
                    try:
                        await link.send(request)
                        yield link
                    finally:
                        if link in self._busy:
                            self._busy.remove(link)
                            link.hang_up()
        except OSError as error:
            raise WorkerUnreachable(f"node {self._peer.name} is not answering") from error

    async def _link(self) -> TlsConnection:
        while self._idle:
            link, since = self._idle.pop()
            if link.is_open and time.monotonic() < since + _MAX_IDLE_S:
                return link
            link.hang_up()
        return await TlsConnection.open(self._identity, self._address, self._peer.__eq__)


class _RemoteGateway(GatewayClient):
    async def introduce(self, grant: SandboxGrant) -> None:
        if refusal := await self._call("introduce", grant=grant):
            raise SpaceError.from_json(refusal)
