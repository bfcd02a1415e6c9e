"""A concurrency limit that organizations share."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from uuid import UUID
from weakref import WeakValueDictionary


class FairSemaphore:
    """Each organization holds at most one of its permits, so that none can take them all."""

    def __init__(self, permits: int) -> None:
        self._permits = asyncio.Semaphore(permits)
        self._owner_locks: WeakValueDictionary[UUID, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def hold(self, owner: UUID) -> AsyncIterator[None]:
        async with self._owner_locks.setdefault(owner, asyncio.Lock()), self._permits:
            yield
