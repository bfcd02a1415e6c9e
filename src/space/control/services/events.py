"""Lists and follows lifecycle events."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from dataclasses import dataclass

from space.control.db import api_keys, events, sandboxes
from space.control.notifications import ANYTHING, Notifications
from space.control.records.callers import Caller
from space.control.records.events import EventFilter, EventRecord
from space.control.services.base import Service, query
from space.control.services.sandboxes import parse_sandbox_id
from space.model import limits
from space.model.errors import ServiceUnavailable, Unauthorized

_REREAD_EVERY_S = 1
_AT_MOST_EVERY_S = 0.05


@dataclass
class EventService(Service):
    _notifications: Notifications

    list_page = query(events.list_page)
    list_newest = query(events.list_newest)
    latest_sequence = query(events.assign_sequences)

    async def filter_for_sandbox(self, caller: Caller, sandbox_id: str) -> EventFilter:
        """Raises NotFound unless the caller has access to the sandbox, which may be deleted."""
        sandbox_id = parse_sandbox_id(sandbox_id)
        await self._database.run(sandboxes.get_policy, caller, sandbox_id)
        return EventFilter(caller, sandbox_id)

    async def follow(
        self, wanted: EventFilter, after: int, api_key: str
    ) -> AsyncGenerator[list[EventRecord]]:
        """Yields the new events, or none, at least once a second. It ends when the API key is invalid."""
        with (
            self._notifications.subscribe(wanted.sandbox_id or ANYTHING) as subscription,
            suppress(Unauthorized),
        ):
            while True:
                found: list[EventRecord] = []
                with suppress(ServiceUnavailable):
                    async with self._database.connection() as connection:
                        await api_keys.authenticate(connection, api_key)
                        found, after = await events.list_page(connection, wanted, after, limits.MAX_PAGE_SIZE)
                yield found
                if found and wanted.operation_id:
                    return
                if len(found) < limits.MAX_PAGE_SIZE:
                    await asyncio.sleep(_AT_MOST_EVERY_S)
                    await subscription.wait(_REREAD_EVERY_S)
