"""What builds are made from: contexts, archives and layers. Each organization sees only its own."""

import asyncio
import os
import time
from collections.abc import AsyncIterable
from contextlib import suppress
from pathlib import Path
from uuid import UUID

from space.linux import files
from space.model.digests import hex_of
from space.model.environment import Digest
from space.model.errors import NotFound
from space.worker.spool import Spool

_KEPT_S = 24 * 3600
_SWEEP_EVERY_S = 600


class Blobs:
    def __init__(self, spool: Spool, max_bytes: int) -> None:
        self._spool = spool
        self._max_bytes = max_bytes
        self._directory = spool.store.blobs_dir

    async def receive(self, owner: UUID, parts: AsyncIterable[bytes]) -> str:
        async with self._spool.store.scratch() as scratch:
            await self._spool.keep(parts, scratch / "blob", self._max_bytes, "an upload (max_template_mib)")
            return await self.add(owner, scratch / "blob")

    async def add(self, owner: UUID, path: Path) -> str:
        """Moves it here, and returns its digest."""
        digest = await asyncio.to_thread(files.digest_file, path)
        await asyncio.to_thread(files.sync, path)
        path.rename(self._path(owner, digest))
        return digest

    async def has_blob(self, owner: UUID, digest: Digest) -> bool:
        with suppress(NotFound):
            return bool(self.get(owner, digest))
        return False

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

    def _path(self, owner: UUID, digest: str) -> Path:
        return self._directory / f"{owner}-{hex_of(digest)}"
