"""Carries the host's connections to the sandbox's own ports."""

import asyncio
import socket
from contextlib import suppress

from space.guest import protocol
from space.guest.protocol import OK, CallError, encode_message

_ADDRESSES = ("127.0.0.1", "::1", protocol.GUEST_ADDRESS)
_CONNECT_TIMEOUT_S = 20
_BUFFER_BYTES = 256 * 1024


async def tunnel(
    from_host: asyncio.StreamReader,
    to_host: asyncio.StreamWriter,
    port: int,
    spares_loopback: bool = False,
    **_: object,
) -> None:
    """After the reply, the connection carries the port's bytes, and each side's end."""
    from_port, to_port = await _connect(port, spares_loopback)
    try:
        to_host.write(encode_message(OK))
        async with asyncio.TaskGroup() as tasks:
            copies = [
                tasks.create_task(_copy(from_host, to_port)),
                tasks.create_task(_copy(from_port, to_host)),
            ]
            while (await asyncio.wait(copies, timeout=protocol.HEARTBEAT_S))[1]:
                _require_host(to_host)
    except* OSError:
        pass
    finally:
        to_port.transport.abort()


def _require_host(writer: asyncio.StreamWriter) -> None:
    """Raises if the host is gone. That looks like a half-close until a keepalive is sent."""
    connection = writer.get_extra_info("socket")
    if writer.is_closing() or connection.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise ConnectionResetError
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, protocol.HEARTBEAT_S)


async def _connect(port: int, spares_loopback: bool) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    if port == protocol.PORT:
        raise CallError("forbidden", f"port {port} is the agent's own")
    for address in _ADDRESSES[-1:] if spares_loopback else _ADDRESSES:
        with suppress(OSError):
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                return await asyncio.open_connection(address, port)
    raise CallError("conflict", f"nothing in the sandbox listens on port {port}", reason="ECONNREFUSED")


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.transport.set_write_buffer_limits(0)  # So that nothing is unsent at the end.
    while data := await reader.read(_BUFFER_BYTES):
        writer.write(data)
        await writer.drain()
    with suppress(OSError):
        writer.write_eof()
