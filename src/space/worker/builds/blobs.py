"""What builds are made from: contexts, archives and layers. Each organization sees only its own."""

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
from space.model.environment import Digest
from space.model.errors import NotFound, RateLimited
from space.worker.storage.spool import DiskBuffer

_KEPT_S = 24 * 3600
_SWEEP_EVERY_S = 600
_MAX_AT_ONCE = 16
# Times the largest: a context, and what is selected from it.
_KEPT_PER_OWNER = 2


class Blobs:
    def __init__(self, spool: DiskBuffer, max_bytes: int) -> None:
        self._spool = spool
        self._max_bytes = max_bytes
        self._arriving: Counter[UUID] = Counter()
        self._directory = spool.store.blobs_dir

    async def receive(self, owner: UUID, parts: AsyncIterable[bytes]) -> str:
        if self._arriving[owner] >= _MAX_AT_ONCE:
            raise RateLimited(f"the organization already has {_MAX_AT_ONCE} uploads under way")
        self._arriving[owner] += 1
        try:
            async with self._spool.store.scratch() as scratch:
                await self._spool.keep(
                    parts, scratch / "blob", self._max_bytes, "an upload (max_template_mib)"
                )
                return await self.add(owner, scratch / "blob")
        finally:
            self._arriving -= Counter([owner])

    async def add(self, owner: UUID, path: Path) -> str:
        """Moves it here, and returns its digest."""
        digest = await asyncio.to_thread(files.digest_file, path)
        await asyncio.to_thread(files.sync, path)
        path.rename(self._path(owner, digest))
        await asyncio.to_thread(self._trim, owner)
        return digest

    async def has_blob(self, owner: UUID, digest: Digest) -> bool:
        with suppress(NotFound):
            return bool(self.get(owner, digest))
        return False

    async def read_blob(self, owner: UUID, digest: Digest) -> Path:
        return self.get(owner, digest)

    async def forget_blobs(self, owner: UUID) -> None:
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
                    if path.stat().st_mtime < time.time() - _KEPT_S:
                        await asyncio.to_thread(path.unlink)
            await asyncio.sleep(_SWEEP_EVERY_S)

    def _trim(self, owner: UUID) -> None:
        """Keeps the most recently used."""
        room = _KEPT_PER_OWNER * self._max_bytes
        with suppress(FileNotFoundError):
            for path in sorted(self._directory.glob(f"{owner}-*"), key=lambda path: -path.stat().st_mtime):
                if (room := room - path.stat().st_size) < 0:
                    path.unlink()

    def _path(self, owner: UUID, digest: str) -> Path:
        return self._directory / f"{owner}-{hex_of(digest)}"
