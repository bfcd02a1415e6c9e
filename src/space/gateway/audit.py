"""Queues decisions until the api fetches them. Equal ones are counted, and none is dropped."""

import asyncio
import secrets
import time
from collections import Counter
from contextlib import suppress
from itertools import islice

from space.rpc.gateway import GatewayEvent, GatewayEventBatch, Tally

MAX_PENDING_PER_SANDBOX = 500
_MAX_BATCH = 2000


class AuditQueue:
    def __init__(self) -> None:
        self._pending: dict[tuple[str, GatewayEvent], Tally] = {}
        self._batch = GatewayEventBatch(secrets.token_hex(16), 0, [])
        self._unwritten: Counter[str] = Counter()
        self._changed = asyncio.Event()

    async def record(self, sandbox_id: str, event: GatewayEvent) -> Tally:
        """Blocks while the sandbox has too many unwritten events, so a guest cannot hide one in a flood."""
        key = (sandbox_id, event)
        while key not in self._pending and self._unwritten[sandbox_id] >= MAX_PENDING_PER_SANDBOX:
            await self._changed.wait()
        if tally := self._pending.get(key):
            tally.count += 1
            return tally
        if not self._pending:
            self._notify()
        tally = self._pending[key] = Tally(sandbox_id, event, time.time(), 1)
        self._unwritten[sandbox_id] += 1
        return tally

    async def wait_written(self, tally: Tally) -> None:
        """Returns once the api has committed it."""
        key = (tally.sandbox_id, tally.event)
        while self._pending.get(key) is tally or any(each is tally for each in self._batch.tallies):
            await self._changed.wait()

    def batch(self) -> GatewayEventBatch:
        if self._pending and not self._batch.tallies:
            taken = [self._pending.pop(key) for key in list(islice(self._pending, _MAX_BATCH))]
            self._batch = GatewayEventBatch(self._batch.source, self._batch.number + 1, taken)
        return self._batch

    def acknowledge(self, number: int) -> None:
        if number == self._batch.number:
            self._unwritten -= Counter(tally.sandbox_id for tally in self._batch.tallies)
            self._batch = GatewayEventBatch(self._batch.source, number, [])
            self._notify()

    async def wait_events(self, timeout_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not self._pending and not self._batch.tallies:
                    await self._changed.wait()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
