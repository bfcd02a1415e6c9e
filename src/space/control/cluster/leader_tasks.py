"""Elects one api to run a background task. Two may overlap briefly, so the task must be idempotent."""

import time
from datetime import timedelta

from space.control.db import leader_leases
from space.control.db.database import Database
from space.model.ids import uuid7

_LEASE = timedelta(seconds=10)


class LeaderTask:
    def __init__(self, database: Database, name: str) -> None:
        self._database = database
        self._name = name
        self._holder = uuid7()
        self._renew_at = 0.0
        self._is_leader = False

    async def is_leader(self) -> bool:
        """This api stays the leader for as long as it keeps calling this."""
        if time.monotonic() > self._renew_at:
            self._is_leader = False
            self._is_leader = await self._database.run(
                leader_leases.acquire, self._name, self._holder, _LEASE
            )
            self._renew_at = time.monotonic() + _LEASE.total_seconds() / 3
        return self._is_leader
