"""Lets requests wait for operations, and for whatever changes a sandbox. Notices are only hints."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from space.control.db import leases, operations
from space.control.db.database import Database
from space.control.db.operations import OperationRecord
from space.model.errors import ServiceUnavailable

ANYTHING = "*"

_REREAD_EVERY_S = 2


class Subscription:
    def __init__(self) -> None:
        self.ended: OperationRecord | None = None
        self.has_news = asyncio.Event()

    async def wait(self, timeout_s: float) -> None:
        """Until there has been news since the last call."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                await self.has_news.wait()
        self.has_news.clear()


class Notifications:
    def __init__(self, database: Database) -> None:
        self.ours: set[str] = set()
        """The operations that this process is carrying out, whose waiters need no read."""
        self._database = database
        self._subscriptions: defaultdict[str, set[Subscription]] = defaultdict(set)

    async def run(self) -> None:
        await self._database.listen(leases.ENDED_CHANNEL, self._heard)

    @contextmanager
    def of(self, *topics: str) -> Iterator[Subscription]:
        """Each is the id of an operation, sandbox or session, SANDBOX:PORT, `keys.REVOKED` or ANYTHING."""
        subscription = Subscription()
        for topic in topics:
            self._subscriptions[topic].add(subscription)
        try:
            yield subscription
        finally:
            for topic in topics:
                self._subscriptions[topic].remove(subscription)
                if not self._subscriptions[topic]:
                    del self._subscriptions[topic]

    async def wait(self, operation: OperationRecord, timeout_s: float | None) -> OperationRecord:
        """The operation once it has ended, or as it stands when the time is up."""
        # The operation is on record, so an outage now must not look like a refusal.
        with self.of(operation.id) as news, suppress(TimeoutError, ServiceUnavailable):
            if operation.id not in self.ours:
                news.has_news.set()  # It may have ended already.
            async with asyncio.timeout(timeout_s):
                while not operation.completed_at:
                    await news.wait(_REREAD_EVERY_S)
                    operation = news.ended or await self._read(operation)
        return operation

    async def wait_all(self, batch: list[OperationRecord], timeout_s: float | None) -> list[OperationRecord]:
        """One at a time, so that a thousand do not each keep reading."""
        with suppress(TimeoutError, ServiceUnavailable):
            async with asyncio.timeout(timeout_s):
                while unfinished := [operation for operation in batch if not operation.completed_at]:
                    await self.wait(unfinished[-1], None)
                    batch = await self._read_batch(batch)
            return batch
        with suppress(ServiceUnavailable):
            return await self._read_batch(batch)
        return batch

    def tell(self, *topics: str, ended: OperationRecord | None = None) -> None:
        for topic in (*topics, ANYTHING):
            for subscription in self._subscriptions.get(topic, ()):
                subscription.ended = ended
                subscription.has_news.set()

    def _heard(self, notice: str) -> None:
        operation_id, _, sandbox_id = notice.partition(" ")
        if operation_id not in self.ours:
            self.tell(operation_id, sandbox_id)

    async def _read(self, operation: OperationRecord) -> OperationRecord:
        async with self._database.connection() as connection:
            return await operations.reread(connection, operation)

    async def _read_batch(self, batch: list[OperationRecord]) -> list[OperationRecord]:
        async with self._database.connection() as connection:
            return await operations.of_batch(connection, batch[0].batch_id)
