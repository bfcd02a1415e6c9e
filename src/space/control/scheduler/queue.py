"""Creates that wait for capacity, in the order in which they were accepted."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from space.control.db.operations import OperationRecord
from space.control.notifications import ANYTHING, Notifications
from space.model import limits
from space.model.errors import CapacityUnavailable

T = TypeVar("T")

# Most room is made by an operation, whose end is announced. A machine that dies makes some too.
_RETRY_EVERY_S = 1


@dataclass
class _Place:
    position: int
    is_abandoned: bool = False
    called: asyncio.Event = field(default_factory=asyncio.Event)


class Queue:
    def __init__(self, news: Notifications) -> None:
        self._news = news
        self._places: dict[str, _Place] = {}
        self._attempting = asyncio.Lock()

    async def admit(
        self, operation: OperationRecord, patience_s: float, start: Callable[[], Awaitable[T]]
    ) -> T:
        """Only the first in line tries. An attempt that has begun is never cut short."""
        if len(self._places) >= limits.MAX_QUEUED_CREATES:
            raise CapacityUnavailable(f"{limits.MAX_QUEUED_CREATES} creates are already waiting for room")
        place = self._places[operation.sandbox_id] = _Place(operation.position)
        deadline, why = operation.created_at + timedelta(seconds=patience_s), "others were ahead of it"
        try:
            while not place.is_abandoned:
                if place is self._first():
                    with self._news.of(ANYTHING) as news:
                        try:
                            async with self._attempting:
                                return await start()
                        except CapacityUnavailable as full:
                            why = full.message
                        await news.wait(min(_RETRY_EVERY_S, _left_s(deadline)))
                else:
                    place.called.clear()
                    with suppress(TimeoutError):
                        async with asyncio.timeout(_left_s(deadline)):
                            await place.called.wait()
                if _left_s(deadline) <= 0:
                    raise CapacityUnavailable(f"there was no room within queue_timeout: {why}")
            raise CapacityUnavailable("the sandbox was deleted while it waited for room")
        finally:
            if self._places.get(operation.sandbox_id) is place:
                del self._places[operation.sandbox_id]
            if first := self._first():
                first.called.set()

    def abandon(self, sandbox_id: str) -> None:
        if place := self._places.get(sandbox_id):
            place.is_abandoned = True
            place.called.set()

    def _first(self) -> _Place | None:
        return min(self._places.values(), key=lambda place: place.position, default=None)


def _left_s(deadline: datetime) -> float:
    return (deadline - datetime.now(UTC)).total_seconds()
