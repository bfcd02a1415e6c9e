"""Work that one api does for all. Two may overlap for a moment, so the work must be safe to repeat."""

import time
from datetime import timedelta

from space.control.db.database import Database
from space.model.ids import uuid7

_LASTS = timedelta(seconds=10)


class LeaderTask:
    def __init__(self, database: Database, name: str) -> None:
        self._database = database
        self._name = name
        self._holder = uuid7()
        self._ask_at = 0.0
        self._is_ours = False

    async def is_ours(self) -> bool:
        """It stays ours for as long as we keep asking."""
        if time.monotonic() > self._ask_at:
            self._is_ours = False
            async with self._database.connection() as connection:
                self._is_ours = bool(
                    await connection.fetchval(
                        """
                        INSERT INTO duties VALUES ($1, $2, now() + $3)
                        ON CONFLICT (name) DO UPDATE SET holder = $2, expires_at = excluded.expires_at
                        WHERE duties.holder = $2 OR duties.expires_at < now() RETURNING true
                        """,
                        *(self._name, self._holder, _LASTS),
                    )
                )
            self._ask_at = time.monotonic() + _LASTS.total_seconds() / 3
        return self._is_ours
