"""Timeouts on a guest's replies, which a guest that its host has frozen cannot meet."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class GuestTimeouts:
    def __init__(self) -> None:
        self._lengths_s: dict[asyncio.Timeout, float | None] = {}

    @asynccontextmanager
    async def after(self, length_s: float | None) -> AsyncIterator[None]:
        """Like `asyncio.timeout`, but it counts from the last `restart`."""
        async with asyncio.timeout(length_s) as timeout:
            self._lengths_s[timeout] = length_s
            try:
                yield
            finally:
                del self._lengths_s[timeout]

    def restart(self) -> None:
        now_s = asyncio.get_running_loop().time()
        for timeout, length_s in self._lengths_s.items():
            if length_s is not None and not timeout.expired():
                timeout.reschedule(now_s + length_s)
