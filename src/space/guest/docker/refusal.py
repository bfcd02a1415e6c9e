"""Tells Docker's clients why there is no daemon, as an error of Docker's API."""

import asyncio
import json
import socket
from contextlib import suppress

# A client makes a few requests, and only the last one's error is shown.
_REFUSING_S = 3


async def refuse_clients(listener: socket.socket, message: str) -> None:
    loop, body = asyncio.get_running_loop(), json.dumps({"message": message}).encode()
    head = b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nConnection: close\r\n"
    with suppress(TimeoutError):
        async with asyncio.timeout(_REFUSING_S):
            while True:
                with suppress(OSError), (await loop.sock_accept(listener))[0] as client:
                    await loop.sock_recv(client, 65_536)
                    await loop.sock_sendall(
                        client, b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body)
                    )
                await asyncio.sleep(0.01)
