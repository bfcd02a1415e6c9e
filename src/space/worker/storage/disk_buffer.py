"""Writes long streams from a guest or a caller to the host's disk, without parsing them, and reads them."""

import asyncio
import os
from collections.abc import AsyncIterable, AsyncIterator
from pathlib import Path
from typing import BinaryIO

from space.model.errors import CapacityUnavailable, InvalidRequest
from space.model.limits import MIB
from space.worker.storage.local_store import LocalStore

_CHUNK_BYTES = MIB
_SPACE_CHECK_BYTES = 32 * MIB


class DiskBuffer:
    def __init__(self, store: LocalStore, reserve_mib: int) -> None:
        self.store = store
        self._reserve_mib = reserve_mib

    def free_bytes(self) -> int:
        return (self.store.free_mib() - self._reserve_mib) * MIB

    async def write(self, parts: AsyncIterable[bytes], target: Path, max_bytes: int, what: str) -> int:
        """Returns the size of the stream."""
        size, allowance, unwritten = 0, 0, bytearray()
        with target.open("wb") as file:
            async for part in parts:
                if (size := size + len(part)) > max_bytes:
                    raise InvalidRequest(f"{what} must be at most {max_bytes // MIB} MiB")
                if (allowance := allowance - len(part)) < 0:
                    await self.store.make_room(_SPACE_CHECK_BYTES // MIB)
                    allowance = min(self.free_bytes(), _SPACE_CHECK_BYTES)
                    if allowance <= 0:
                        raise CapacityUnavailable(f"the host's disk has no room for {what}", resource="disk")
                unwritten += part
                if len(unwritten) >= _CHUNK_BYTES:
                    await asyncio.to_thread(_write_sparsely, file, unwritten)
                    unwritten = bytearray()
            file.write(unwritten)
            file.truncate()
        target.chmod(0o644)
        return size


def _write_sparsely(file: BinaryIO, data: bytearray) -> None:
    """Skips zeros: a guest's holes cost it nothing, and must not cost the host."""
    if data.count(0) == len(data):
        file.seek(len(data), os.SEEK_CUR)
    else:
        file.write(data)


async def read_parts(path: Path) -> AsyncIterator[bytes]:
    with path.open("rb", 0) as file:
        while part := await asyncio.to_thread(file.read, _CHUNK_BYTES):
            yield part
