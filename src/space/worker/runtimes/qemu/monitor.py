"""The part of QMP, QEMU's monitor protocol, that snapshots need."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from space.model.errors import HostError
from space.model.text import printable
from space.worker.machines.slot import short_path

_MAX_LINE_BYTES = 64 * 1024


class Monitor:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._migration: str | None = None

    async def execute(self, command: str, **arguments: object) -> None:
        self._writer.write(json.dumps({"execute": command, "arguments": arguments}).encode() + b"\n")
        while "return" not in (message := await self._receive()):
            if "error" in message:
                raise HostError(f"QEMU refused {command}: {printable(str(message['error']))}")

    async def save_devices(self, path: str) -> None:
        """This command needs no Xen. Unlike a migration, it leaves out privately mapped memory."""
        await self.execute("xen-save-devices-state", filename=path, live=False)

    async def load_devices(self, path: str) -> None:
        await self.execute("migrate-set-capabilities", capabilities=[{"capability": "events", "state": True}])
        await self.execute("migrate-incoming", uri=f"file:{path}")
        while self._migration not in ("completed", "failed"):
            await self._receive()
        if self._migration == "failed":
            raise HostError("QEMU could not load the snapshot")

    async def _receive(self) -> dict[str, Any]:
        try:
            message: dict[str, Any] = json.loads(await self._reader.readuntil())
            if message.get("event") == "MIGRATION":
                self._migration = message["data"]["status"]
        except (OSError, EOFError):
            raise HostError("QEMU ended; the worker's log has its last output") from None
        except (ValueError, LookupError, TypeError, AttributeError, asyncio.LimitOverrunError):
            raise HostError("QEMU's monitor sent a malformed reply") from None
        return message


@asynccontextmanager
async def connect(path: Path) -> AsyncIterator[Monitor]:
    with short_path(path) as address:
        reader, writer = await asyncio.open_unix_connection(address, limit=_MAX_LINE_BYTES)
    try:
        monitor = Monitor(reader, writer)
        await monitor.execute("qmp_capabilities")
        yield monitor
    finally:
        writer.close()
