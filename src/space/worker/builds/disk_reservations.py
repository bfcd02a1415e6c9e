"""Shares the free disk between the builds that unpack at the same time."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from space.model.errors import CapacityUnavailable
from space.model.limits import MIB

COPIES = 3
"""New layers are on the disk as blobs, as their decompressed copies, and as the result."""


class DiskReservations:
    def __init__(self, free_bytes: Callable[[], int], max_bytes: int) -> None:
        self._free_bytes = free_bytes
        self._max_bytes = max_bytes
        self._reserved_bytes = 0
        self._turn = asyncio.Lock()
        self._released = asyncio.Event()

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[int]:
        """Yields the most bytes that a build may unpack, which is known only afterwards.

        It waits rather than take less than it would get alone, so no build fails because another is running.
        """
        async with self._turn:
            while (allowed := self._unreserved()) < self._max_bytes and self._reserved_bytes:
                self._released.clear()
                await self._released.wait()
            if allowed < min(MIB, self._max_bytes):
                raise CapacityUnavailable("the host's disk has no room for a build", resource="disk")
            self._reserved_bytes += allowed
        try:
            yield allowed
        finally:
            self._reserved_bytes -= allowed
            self._released.set()

    def _unreserved(self) -> int:
        return min(self._max_bytes, self._free_bytes() // COPIES - self._reserved_bytes)
