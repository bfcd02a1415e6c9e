"""Lets requests wait for operations, and for changes to a sandbox. A notification is only a hint."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from space.control.db import notify, operations
from space.control.db.database import Database
from space.control.loops import wait_set
from space.control.records.operations import OperationRecord
from space.model.errors import ServiceUnavailable

ANYTHING = "*"

_REREAD_EVERY_S = 2


class Subscription:
    def __init__(self) -> None:
        self.ended: OperationRecord | None = None
        self.notified = asyncio.Event()

    async def wait(self, timeout_s: float) -> None:
        """Waits until there has been a notification since the last call, or the timeout."""
        await wait_set(self.notified, timeout_s)
        self.notified.clear()


class Notifications:
    def __init__(self, database: Database) -> None:
        self.local_operations: set[str] = set()
        """The operations that this process is running, whose waiters need no read."""
        self._database = database
        self._subscriptions: defaultdict[str, set[Subscription]] = defaultdict(set)

    async def run(self) -> None:
        await self._database.listen(notify.OPERATION_ENDED, self._on_notification)

    @contextmanager
    def subscribe(self, *topics: str) -> Iterator[Subscription]:
        """A topic is the id of an operation, sandbox or session, SANDBOX:PORT, KEY_REVOKED or ANYTHING."""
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
        """Returns the operation once it has ended, or its current state at the timeout."""
        # The operation is on record, so an outage now must not look like a refusal.
        with self.subscribe(operation.id) as subscription, suppress(TimeoutError, ServiceUnavailable):
            if operation.id not in self.local_operations:
                subscription.notified.set()  # It may have ended already.
            async with asyncio.timeout(timeout_s):
                while not operation.completed_at:
                    await subscription.wait(_REREAD_EVERY_S)
                    operation = subscription.ended or await self._database.run(operations.reload, operation)
        return operation

    async def wait_all(self, batch: list[OperationRecord], timeout_s: float | None) -> list[OperationRecord]:
        """Waits for one operation at a time, so that a large batch does not multiply the reads."""
        with suppress(TimeoutError, ServiceUnavailable):
            async with asyncio.timeout(timeout_s):
                while unfinished := [operation for operation in batch if not operation.completed_at]:
                    await self.wait(unfinished[-1], None)
                    batch = await self._database.run(operations.list_batch, batch[0].batch_id)
            return batch
        with suppress(ServiceUnavailable):
            return await self._database.run(operations.list_batch, batch[0].batch_id)
        return batch

    def publish(self, *topics: str, ended: OperationRecord | None = None) -> None:
        for topic in (*topics, ANYTHING):
            for subscription in self._subscriptions.get(topic, ()):
                subscription.ended = ended
                subscription.notified.set()

    def _on_notification(self, payload: str) -> None:
        operation_id, _, sandbox_id = payload.partition(" ")
        if operation_id not in self.local_operations:
            self.publish(operation_id, sandbox_id)
