"""The inputs of builds: contexts, archives and layers. Each organization sees only its own."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import AsyncIterable
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from space.linux import files
from space.model.digests import hex_of
from space.model.errors import NotFound, RateLimited
from space.worker.storage.disk_buffer import DiskBuffer

_RETENTION_S = 24 * 3600
_SWEEP_INTERVAL_S = 600
_MAX_AT_ONCE = 16
# An organization may keep this many of the largest blob: a context, and the files selected from it.
_QUOTA_FACTOR = 2


class Blobs:
    def __init__(self, buffer: DiskBuffer, max_bytes: int) -> None:
        self._buffer = buffer
        self._max_bytes = max_bytes
        self._uploading: Counter[UUID] = Counter()
        self._directory = buffer.store.blobs_dir

    async def receive(self, owner: UUID, parts: AsyncIterable[bytes]) -> str:
        if self._uploading[owner] >= _MAX_AT_ONCE:
            raise RateLimited(f"the organization already has {_MAX_AT_ONCE} uploads under way")
        self._uploading[owner] += 1
        try:
            async with self._buffer.store.scratch() as scratch:
                await self._buffer.write(
                    parts, scratch / "blob", self._max_bytes, "an upload (max_template_mib)"
                )
                return await self.add(owner, scratch / "blob")
        finally:
            self._uploading -= Counter([owner])

    async def add(self, owner: UUID, path: Path) -> str:
        """Moves the file into the store, and returns its digest."""
        digest = await asyncio.to_thread(files.digest_file, path)
        await asyncio.to_thread(files.sync, path)
        path.rename(self._path(owner, digest))
        await asyncio.to_thread(self._trim, owner)
        return digest

    async def has(self, owner: UUID, digest: str) -> bool:
        with suppress(NotFound):
            return bool(self.get(owner, digest))
        return False

    async def delete_all(self, owner: UUID) -> None:
        for path in list(self._directory.glob(f"{owner}-*")):
            await asyncio.to_thread(path.unlink, missing_ok=True)

    def get(self, owner: UUID, digest: str) -> Path:
        try:
            os.utime(path := self._path(owner, digest))
        except FileNotFoundError:
            raise NotFound(f"there is no upload {digest}; one is kept for a day") from None
        return path

    async def run(self) -> None:
        while True:
            for path in list(self._directory.iterdir()):
                with suppress(FileNotFoundError):
                    if path.stat().st_mtime < time.time() - _RETENTION_S:
                        await asyncio.to_thread(path.unlink)
            await asyncio.sleep(_SWEEP_INTERVAL_S)

    def _trim(self, owner: UUID) -> None:
        """Removes the least recently used blobs that exceed the organization's quota."""
        room = _QUOTA_FACTOR * self._max_bytes
        with suppress(FileNotFoundError):
            for path in sorted(self._directory.glob(f"{owner}-*"), key=lambda path: -path.stat().st_mtime):
                if (room := room - path.stat().st_size) < 0:
                    path.unlink()

    def _path(self, owner: UUID, digest: str) -> Path:
        return self._directory / f"{owner}-{hex_of(digest)}"
