"""Firecracker's API: HTTP on a Unix socket. A guest that took the process over controls the replies."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from space.model.errors import HostError
from space.model.text import printable
from space.worker.machines.slot import short_path

_MAX_REPLY_BYTES = 64 * 1024


class Api:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    async def call(self, method: str, path: str, /, **fields: object) -> None:
        body = json.dumps(fields)
        self._writer.write(f"{method} {path} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        try:
            head = await self._reader.readuntil(b"\r\n\r\n")
            if not head.startswith(b"HTTP/1.1 204"):
                output = (
                    await self._reader.read(_MAX_REPLY_BYTES)
                    if re.search(rb"(?i)content-length", head)
                    else head
                )
                raise HostError(f"Firecracker refused {path}: {printable(output.decode(errors='replace'))}")
        except (OSError, EOFError, asyncio.LimitOverrunError):
            raise HostError("Firecracker ended; the worker's log has its last output") from None


@asynccontextmanager
async def connect(path: Path) -> AsyncIterator[Api]:
    """Waits for the socket, which Firecracker can only make itself."""
    pause_s = 0.001
    while True:
        with suppress(FileNotFoundError, ConnectionRefusedError), short_path(path) as address:
            reader, writer = await asyncio.open_unix_connection(address, limit=_MAX_REPLY_BYTES)
            break
        await asyncio.sleep(pause_s)
        pause_s = min(pause_s * 1.1, 0.05)
    try:
        yield Api(reader, writer)
    finally:
        writer.close()
