"""Mutual TLS between hosts. Each end's certificate names its role, which decides what it may call."""

import asyncio
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

from cryptography import x509

from space.model.errors import Unauthorized
from space.model.nodes import HostPort, Peer
from space.rpc.channel import Frames
from space.rpc.cluster.identity import ClusterIdentity
from space.tasks import Tasks

_CONNECT_TIMEOUT_S = 5
# A host that has vanished sends no reset. Three probes go unanswered in about 20 s.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 8, socket.TCP_KEEPINTVL: 4, socket.TCP_KEEPCNT: 3}
_BUFFER_BYTES = 512 * 1024


class TlsConnection(Frames):
    def __init__(
        self, identity: ClusterIdentity, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self._identity = identity
        self._reader = reader
        self._writer = writer
        names = (writer.get_extra_info("peercert") or {}).get("subjectAltName", ())
        if len(names) != 1 or not (peer := Peer.parse(names[0][1])):
            self.hang_up()
            raise ConnectionRefusedError("the peer's certificate names no role")
        self.peer = peer
        certificate = x509.load_der_x509_certificate(writer.get_extra_info("ssl_object").getpeercert(True))
        self.issuer = identity.issuer_of(certificate)
        self.expires_at = certificate.not_valid_after_utc
        self._is_distrusted = False
        identity.connections.add(self)
        tcp = writer.get_extra_info("socket")
        tcp.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in {socket.TCP_NODELAY: 1, **_KEEPALIVE}.items():
            tcp.setsockopt(socket.IPPROTO_TCP, option, value)

    @classmethod
    async def open(
        cls, identity: ClusterIdentity, address: HostPort, is_expected: Callable[[Peer], bool]
    ) -> "TlsConnection":
        """Connects, and sends nothing to a peer that is not the expected one."""
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            reader, writer = await asyncio.open_connection(
                address.host, address.port, ssl=identity.client, limit=_BUFFER_BYTES
            )
        connection = cls(identity, reader, writer)
        peer = connection.peer
        if connection.refusal or not is_expected(peer):
            connection.hang_up()
            raise ConnectionRefusedError(connection.refusal or f"it is the {peer.role} {peer.name}")
        return connection

    @property
    def refusal(self) -> str | None:
        return self._identity.refusal(self.peer, self.issuer)

    def recheck(self) -> None:
        if self.refusal and not self._is_distrusted:
            self._is_distrusted = True
            if not self._writer.is_closing():
                self.hang_up()

    @property
    def is_open(self) -> bool:
        return not self._reader.at_eof() and not self._writer.is_closing()

    def close(self) -> None:
        self._writer.close()

    def hang_up(self) -> None:
        self._writer.transport.abort()

    async def _write(self, data: bytes) -> None:
        try:
            if self._writer.is_closing():
                raise ConnectionResetError
            self._writer.write(data)
            await self._writer.drain()
        except OSError as error:
            raise ConnectionResetError("the peer hung up") from error

    async def _read(self, size: int) -> bytes:
        try:
            data = await self._reader.readexactly(size)
        except (EOFError, OSError) as error:
            raise ConnectionResetError("the peer hung up") from error
        if self._is_distrusted:  # What it sent ahead is still in the buffer.
            raise ConnectionResetError("the peer is no longer trusted")
        return data


async def _refuse(connection: TlsConnection, reason: str) -> None:
    """Replies to the peer's first call, since closing with that unread could lose the reason."""
    async with asyncio.timeout(_CONNECT_TIMEOUT_S):
        await connection.receive_frame()
        await connection.send({"error": Unauthorized(reason).to_json()})


@asynccontextmanager
async def serving(
    identity: ClusterIdentity, listener: socket.socket, handle: Callable[[TlsConnection], Awaitable[None]]
) -> AsyncIterator[None]:
    tasks = Tasks()

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(ConnectionError, TimeoutError):
                connection = TlsConnection(identity, reader, writer)
                await (_refuse(connection, connection.refusal) if connection.refusal else handle(connection))
        finally:
            writer.close()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        tasks.start(serve(reader, writer), "connection")

    server = await asyncio.start_server(
        accept,
        sock=listener,
        ssl=identity.server,
        ssl_handshake_timeout=_CONNECT_TIMEOUT_S,
        limit=_BUFFER_BYTES,
        backlog=2048,
    )
    try:
        yield
    finally:
        server.close()
        await tasks.aclose()
