"""Moves long streams between a guest or a caller and the host's disk, unread."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path
from typing import BinaryIO

from space.model.errors import CapacityUnavailable, InvalidRequest
from space.model.limits import MIB
from space.worker.storage.local_store import LocalStore

_STEP_BYTES = MIB
_LOOK_EVERY_BYTES = 32 * MIB


class DiskBuffer:
    def __init__(self, store: LocalStore, reserve_mib: int) -> None:
        self.store = store
        self._reserve_mib = reserve_mib

    def room_bytes(self) -> int:
        return (self.store.free_mib() - self._reserve_mib) * MIB

    async def keep(self, parts: AsyncIterable[bytes], target: Path, max_bytes: int, what: str) -> int:
        """Its size."""
        size, room, unwritten = 0, 0, bytearray()
        with target.open("wb") as file:
            async for part in parts:
                if (size := size + len(part)) > max_bytes:
                    raise InvalidRequest(f"{what} must be at most {max_bytes // MIB} MiB")
                if (room := room - len(part)) < 0 and (
                    room := min(self.room_bytes(), _LOOK_EVERY_BYTES)
                ) <= 0:
                    raise CapacityUnavailable(f"the host's disk has no room for {what}", resource="disk")
                unwritten += part
                if len(unwritten) >= _STEP_BYTES:
                    await asyncio.to_thread(_write_sparsely, file, unwritten)
                    unwritten = bytearray()
            file.write(unwritten)
            file.truncate()
        target.chmod(0o644)
        return size


def _write_sparsely(file: BinaryIO, data: bytearray) -> None:
    """A guest's holes cost it nothing, and must not cost the host."""
    if data.count(0) == len(data):
        file.seek(len(data), os.SEEK_CUR)
    else:
        file.write(data)


async def parts_of(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb", 0) as file:
        while part := await asyncio.to_thread(file.read, _STEP_BYTES):
            yield part
