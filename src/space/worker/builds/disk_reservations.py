"""Shares the free disk between the builds that unpack at the same time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from space.images import layers
from space.model.errors import CapacityUnavailable, InvalidRequest
from space.model.limits import MIB

T = TypeVar("T")

COPIES = 3
"""New layers are on the disk as blobs, as their decompressed copies, and as the result."""

_MIN_BYTES = 64 * MIB


class DiskReservations:
    def __init__(self, free_bytes: Callable[[], int], max_bytes: int) -> None:
        self._free_bytes = free_bytes
        self._max_bytes = max_bytes
        self._reserved_bytes = 0
        self._turn = asyncio.Lock()
        self._released = asyncio.Event()

    async def run(self, expected_bytes: int, unpack: Callable[[int], Awaitable[T]]) -> T:
        """Calls `unpack` with the most bytes that it may write, and again with more if those are too few.

        What an archive expands to is known only afterwards. If each reserved a template's limit, most disks
        would have room for one at a time.
        """
        wanted = min(expected_bytes + _MIN_BYTES, self._max_bytes)
        while True:
            async with self._hold(wanted) as allowed:
                try:
                    return await unpack(allowed)
                except InvalidRequest as error:
                    if allowed == self._max_bytes or not layers.is_over_limit(error, allowed):
                        raise
                    if allowed < wanted:
                        raise InvalidRequest(
                            f"{error.message} (the host's disk has room to unpack {allowed // MIB} MiB)"
                        ) from None
            wanted = self._max_bytes

    @asynccontextmanager
    async def _hold(self, wanted: int) -> AsyncIterator[int]:
        """Waits rather than take less than it would get alone, so no build fails because of another."""
        async with self._turn:
            while (allowed := min(wanted, self._unreserved())) < wanted and self._reserved_bytes:
                self._released.clear()
                await self._released.wait()
            if allowed < min(MIB, wanted):
                raise CapacityUnavailable("the host's disk has no room for a build", resource="disk")
            self._reserved_bytes += allowed
        try:
            yield allowed
        finally:
            self._reserved_bytes -= allowed
            self._released.set()

    def _unreserved(self) -> int:
        return self._free_bytes() // COPIES - self._reserved_bytes
