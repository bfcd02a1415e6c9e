"""The audit trail. Requests note their entries here, and one statement writes many."""

import asyncio
import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from space.control.db.database import Connection, Database
from space.model import tenancy
from space.model.errors import ServiceUnavailable
from space.model.ids import uuid7

_BATCH_EVERY_S = 0.1
_RETRY_AFTER_S = 1

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AuditEntry:
    id: UUID
    organization_id: UUID
    at: datetime
    event: dict[str, Any]


class AuditLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: list[AuditEntry] = []
        self._has_unwritten = asyncio.Event()
        self._writing = asyncio.Lock()

    def require_room(self) -> None:
        """Nothing is done that could not be recorded."""
        if len(self._unwritten) >= tenancy.MAX_UNWRITTEN_AUDIT_EVENTS:
            raise ServiceUnavailable("the audit trail cannot be written")

    def note(self, organization_id: UUID, event: dict[str, Any]) -> None:
        self._unwritten.append(AuditEntry(uuid7(), organization_id, datetime.now(UTC), event))
        self._has_unwritten.set()

    async def write(self) -> None:
        """All that has been noted so far. What fails is kept for the next time."""
        async with self._writing:
            if not (batch := self._unwritten[:]):
                return
            async with self._database.connection() as connection:
                await connection.executemany(
                    "INSERT INTO audit_events VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
                    [(entry.id, entry.organization_id, entry.at, entry.event) for entry in batch],
                )
            del self._unwritten[: len(batch)]

    async def run(self) -> None:
        while True:
            await self._has_unwritten.wait()
            await asyncio.sleep(_BATCH_EVERY_S)
            self._has_unwritten.clear()
            try:
                await self.write()
            except Exception as error:
                if not isinstance(error, ServiceUnavailable):
                    logger.exception("cannot write the audit trail")
                await asyncio.sleep(_RETRY_AFTER_S)
                self._has_unwritten.set()


async def newest(
    connection: Connection, organization_id: UUID | None, before: UUID | None, limit: int
) -> list[AuditEntry]:
    """With no organization, everyone's."""
    rows = await connection.fetch(
        f"""
        SELECT * FROM audit_events
        WHERE {"organization_id = $1" if organization_id else "$1::uuid IS NULL"} AND id < $2
        ORDER BY id DESC LIMIT $3
        """,
        *(organization_id, before or UUID(int=2**128 - 1), limit),
    )
    return [AuditEntry(**row) for row in rows]
