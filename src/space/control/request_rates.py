"""Limits request rates in memory. In a cluster, API servers add up their counts in the background."""

import asyncio
import time
from collections import defaultdict
from uuid import UUID

from space.control.db import request_rates
from space.control.db.database import Database
from space.control.loops import write_behind
from space.model.ids import uuid7
from space.model.tenancy import RateLimit


class RequestRates:
    def __init__(self, database: Database, *, is_shared: bool) -> None:
        self._database = database
        self._is_shared = is_shared
        self._writer = uuid7()
        self._limits: defaultdict[UUID, RateLimit] = defaultdict(RateLimit)
        self._unreported: set[UUID] = set()
        self._has_work = asyncio.Event()

    def take(self, limit_id: UUID, per_second: int) -> float:
        """Returns 0 if the request may go ahead, or else the seconds until one may."""
        wait_s = self._limits[limit_id].take(per_second, time.monotonic())
        if self._is_shared and not wait_s:
            self._unreported.add(limit_id)
            self._has_work.set()
        return wait_s

    async def run(self) -> None:
        await write_behind(self._has_work, self._share, "cannot share the request rates")

    async def _share(self) -> None:
        async with self._database.connection() as connection:
            now = time.monotonic()
            spent = {limit_id: self._limits[limit_id].report(now) for limit_id in self._unreported}
            self._unreported.clear()
            backlogs = await request_rates.add(connection, self._writer, spent)
        for limit_id, backlog_s in backlogs.items():
            self._limits[limit_id].learn(backlog_s, time.monotonic())
