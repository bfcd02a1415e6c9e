"""Carries the host's connections to the sandbox's own ports."""

import asyncio
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

from space.guest import protocol
from space.guest.protocol import OK, CallError, encode_message

_ADDRESSES = ("127.0.0.1", "::1", protocol.GUEST_ADDRESS)
_LISTENING = "0A"  # The state in /proc/net/tcp.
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
    for address in _addresses(port, spares_loopback):
        with suppress(OSError):
            async with asyncio.timeout(_CONNECT_TIMEOUT_S):
                return await asyncio.open_connection(address, port)
    raise CallError("conflict", f"nothing in the sandbox listens on port {port}", reason="ECONNREFUSED")


def _addresses(port: int, spares_loopback: bool) -> Iterator[str]:
    """Yields the usual addresses, and then any other that a server is bound to, such as the hostname's."""
    yield from _ADDRESSES[-1:] if spares_loopback else _ADDRESSES
    for table in ("tcp", "tcp6"):
        with suppress(OSError):
            for _, local, _, state, *_ in map(str.split, Path("/proc/net", table).read_text().splitlines()):
                words, _, local_port = local.partition(":")
                if state == _LISTENING and int(local_port, 16) == port:
                    # Each 32-bit word is printed in the processor's byte order.
                    packed = (
                        struct.pack("=I", int(words[at : at + 8], 16)) for at in range(0, len(words), 8)
                    )
                    address = ip_address(b"".join(packed))
                    address = getattr(address, "ipv4_mapped", None) or address
                    if not address.is_unspecified and not (spares_loopback and address.is_loopback):
                        yield str(address)


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    writer.transport.set_write_buffer_limits(0)  # So that nothing is unsent at the end.
    while data := await reader.read(_BUFFER_BYTES):
        writer.write(data)
        await writer.drain()
    with suppress(OSError):
        writer.write_eof()
