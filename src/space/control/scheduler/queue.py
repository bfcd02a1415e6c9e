"""Creates that wait for capacity, in the order in which they were accepted."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from space.control.loops import wait_set
from space.control.notifications import ANYTHING, Notifications
from space.control.records.operations import OperationRecord
from space.model import limits
from space.model.errors import CapacityUnavailable

T = TypeVar("T")

# Most room is made by an operation, whose end is announced. A machine that dies makes some too.
_RETRY_EVERY_S = 1


@dataclass
class _Waiter:
    position: int
    is_abandoned: bool = False
    is_first: asyncio.Event = field(default_factory=asyncio.Event)


class Queue:
    def __init__(self, notifications: Notifications) -> None:
        self._notifications = notifications
        self._waiters: dict[str, _Waiter] = {}
        self._attempting = asyncio.Lock()

    async def admit(
        self, operation: OperationRecord, timeout_s: float, start: Callable[[], Awaitable[T]]
    ) -> T:
        """Retries `start` while this create is first in the queue. An attempt that has begun is never
        cancelled.
        """
        if len(self._waiters) >= limits.MAX_QUEUED_CREATES:
            raise CapacityUnavailable(f"{limits.MAX_QUEUED_CREATES} creates are already waiting for room")
        waiter = self._waiters[operation.sandbox_id] = _Waiter(operation.position)
        deadline, why = operation.created_at + timedelta(seconds=timeout_s), "others were ahead of it"
        try:
            while not waiter.is_abandoned:
                if waiter is self._first():
                    with self._notifications.subscribe(ANYTHING) as subscription:
                        try:
                            async with self._attempting:
                                return await start()
                        except CapacityUnavailable as full:
                            why = full.message
                        await subscription.wait(min(_RETRY_EVERY_S, _left_s(deadline)))
                else:
                    waiter.is_first.clear()
                    await wait_set(waiter.is_first, _left_s(deadline))
                if _left_s(deadline) <= 0:
                    raise CapacityUnavailable(f"there was no room within queue_timeout: {why}")
            raise CapacityUnavailable("the sandbox was deleted while it waited for room")
        finally:
            if self._waiters.get(operation.sandbox_id) is waiter:
                del self._waiters[operation.sandbox_id]
            if first := self._first():
                first.is_first.set()

    def abandon(self, sandbox_id: str) -> None:
        if waiter := self._waiters.get(sandbox_id):
            waiter.is_abandoned = True
            waiter.is_first.set()

    def _first(self) -> _Waiter | None:
        return min(self._waiters.values(), key=lambda waiter: waiter.position, default=None)


def _left_s(deadline: datetime) -> float:
    return (deadline - datetime.now(UTC)).total_seconds()
