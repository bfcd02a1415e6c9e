"""The little of SSH that it takes to recognize a client, and to tell it why it is refused: RFC 4253."""

import asyncio
import struct
from contextlib import suppress

from space.gateway.byte_stream import ByteStream

GREETING = b"SSH-"

_DISCONNECT, _HOST_NOT_ALLOWED_TO_CONNECT = 1, 1
_BLOCK_BYTES, _MIN_PADDING_BYTES = 8, 4
_LINGER_S = 30


async def refuse(guest: ByteStream, reason: str) -> None:
    text = f"Space's egress gateway refused this connection: {reason}".encode("ascii", "replace")
    payload = struct.pack(">BII", _DISCONNECT, _HOST_NOT_ALLOWED_TO_CONNECT, len(text)) + text + bytes(4)
    padding = _MIN_PADDING_BYTES + -(5 + len(payload) + _MIN_PADDING_BYTES) % _BLOCK_BYTES
    packet = struct.pack(">IB", 1 + len(payload) + padding, padding) + payload + bytes(padding)
    await guest.write(b"SSH-2.0-Space\r\n" + packet)
    # Closing on a client that is still sending would reset the connection before it had read why.
    with suppress(TimeoutError):
        async with asyncio.timeout(_LINGER_S):
            while await guest.read():
                pass
