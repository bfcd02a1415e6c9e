"""Creates that wait for capacity, first come first served."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import TypeVar

from space.control.news import ANYTHING, News
from space.model import limits
from space.model.errors import CapacityUnavailable

T = TypeVar("T")

# Most room is made by an operation, whose end is announced. A machine that dies makes some too.
_RETRY_EVERY_S = 1


class Queue:
    def __init__(self, news: News) -> None:
        self._news = news
        self._head = asyncio.Lock()
        self._abandoned: dict[str, asyncio.Event] = {}

    async def admit(self, sandbox_id: str, deadline: datetime, start: Callable[[], Awaitable[T]]) -> T:
        """Only the first in line tries. An attempt that has begun is never cut short."""
        if len(self._abandoned) >= limits.MAX_QUEUED_CREATES:
            raise CapacityUnavailable(f"{limits.MAX_QUEUED_CREATES} creates are already waiting for room")
        abandoned = self._abandoned[sandbox_id] = asyncio.Event()
        turn, given_up = asyncio.ensure_future(self._head.acquire()), asyncio.ensure_future(abandoned.wait())
        why = "others were ahead of it"
        try:
            await asyncio.wait(
                [turn, given_up], timeout=max(_left_s(deadline), 0.01), return_when=asyncio.FIRST_COMPLETED
            )
            with self._news.of(ANYTHING) as news:
                while turn.done() and not abandoned.is_set():
                    try:
                        return await start()
                    except CapacityUnavailable as full:
                        why = full.message
                    if _left_s(deadline) <= 0:
                        break
                    await news.wait(min(_RETRY_EVERY_S, _left_s(deadline)))
        finally:
            self._abandoned.pop(sandbox_id, None)
            given_up.cancel()
            if not turn.cancel():
                self._head.release()
        if abandoned.is_set():
            raise CapacityUnavailable("the sandbox was deleted while it waited for room")
        raise CapacityUnavailable(f"there was no room within queue_timeout: {why}")

    def abandon(self, sandbox_id: str) -> None:
        with suppress(KeyError):
            self._abandoned[sandbox_id].set()


def _left_s(deadline: datetime) -> float:
    return (deadline - datetime.now(UTC)).total_seconds()
