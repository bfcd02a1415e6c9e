"""The audit log. Requests record their entries in memory, and one statement writes many."""

import asyncio
from dataclasses import dataclass
from datetime import UTC, datetime
from uuid import UUID

from space.control.db import audit_events
from space.control.db.database import Database
from space.control.loops import write_behind
from space.control.records.events import AuditedRequest, AuditEntry
from space.model import tenancy
from space.model.errors import ServiceUnavailable
from space.model.ids import uuid7


@dataclass
class AuditSubject:
    """The resource that a request made or changed, and the organization whose log gets its entry."""

    organization_id: UUID
    name: str | None = None

    def set(self, name: str, organization_id: UUID | None = None) -> None:
        self.name, self.organization_id = name, organization_id or self.organization_id


class AuditLog:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._unwritten: list[AuditEntry] = []
        self._has_unwritten = asyncio.Event()
        self._writing = asyncio.Lock()

    def require_room(self) -> None:
        """Refuses a request whose entry could not be recorded."""
        if len(self._unwritten) >= tenancy.MAX_UNWRITTEN_AUDIT_EVENTS:
            raise ServiceUnavailable("the audit trail cannot be written")

    def record(self, organization_id: UUID, event: AuditedRequest) -> None:
        self._unwritten.append(AuditEntry(uuid7(), organization_id, datetime.now(UTC), event))
        self._has_unwritten.set()

    async def flush(self) -> None:
        """Writes all entries recorded so far. After a failure they are kept for the next attempt."""
        async with self._writing:
            if not (batch := self._unwritten[:]):
                return
            await self._database.run(audit_events.insert_all, batch)
            del self._unwritten[: len(batch)]

    async def run(self) -> None:
        await write_behind(self._has_unwritten, self.flush, "cannot write the audit log")
