"""Routes for lifecycle events: a page of them, or a stream."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any

from fastapi import Header, Query
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from space.api.context import Managing, RequestContext, management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas.fields import MetadataFilter, pairs_of, refuse_near_misses
from space.api.schemas.responses import Page
from space.control.db import api_keys, events, operations, sandboxes
from space.control.notifications import ANYTHING
from space.control.records.events import EventFilter, EventRecord
from space.dataplane.events import DESCRIPTION, MEDIA_TYPE
from space.dataplane.tokens import bearer
from space.model import limits
from space.model.errors import ServiceUnavailable, Unauthorized
from space.model.ids import IdKind

router = management_router("events")

After = Annotated[
    str | None, Query(pattern="^([0-9]{1,18}|now)$", description="A sequence to follow on from, or `now`.")
]
LastEventId = Annotated[str | None, Header(pattern="^[0-9]{1,18}$")]

_KEEP_ALIVE_S = 15
_REREAD_EVERY_S = 1
_AT_MOST_EVERY_S = 0.05


class LifecycleEvent(BaseModel):
    sequence: int
    sandbox_id: str
    operation_id: str | None
    event_type: str = Field(description="`sandbox.` and a state, or `operation.completed`.")
    event: dict[str, Any]
    created_at: datetime


_ROUTE: dict[str, Any] = {
    "openapi_extra": INCUBATING,
    "response_model": Page[LifecycleEvent],
    "responses": {200: DESCRIPTION},
}
Answer = Page[LifecycleEvent] | StreamingResponse


@router.get("/lifecycle-events", **_ROUTE)
async def list_lifecycle_events(
    context: Managing,
    metadata: MetadataFilter = None,
    after: After = None,
    limit: Limit = 0,
    cursor: Cursor = None,
    last_event_id: LastEventId = None,
) -> Answer:
    """List what happened to sandboxes, oldest first; with `Accept: text/event-stream`, follow it."""
    wanted = EventFilter(context.caller, metadata=pairs_of(metadata or []))
    return await _answer(context, wanted, last_event_id or after, Paging("lifecycle events", limit, cursor))


@router.get("/sandboxes/{sandbox_id}/lifecycle-events", **_ROUTE)
async def list_sandbox_events(
    context: Managing,
    sandbox_id: str,
    after: After = None,
    limit: Limit = 0,
    cursor: Cursor = None,
    last_event_id: LastEventId = None,
) -> Answer:
    """The same for one sandbox, even a deleted one."""
    wanted = EventFilter(context.caller, IdKind.SANDBOX.parse(sandbox_id, "sandbox_id"))
    async with context.plane.database.connection() as connection:
        await sandboxes.get_policy(connection, context.caller, str(wanted.sandbox_id))
    return await _answer(context, wanted, last_event_id or after, Paging("lifecycle events", limit, cursor))


@router.get("/operations/{operation_id}/events", **_ROUTE)
async def list_operation_events(context: Managing, operation_id: str) -> Answer:
    """The same for one operation. Its stream ends with `operation.completed`."""
    operation_id = IdKind.OPERATION.parse(operation_id, "operation_id")
    async with context.plane.database.connection() as connection:
        operation = await operations.get(connection, context.caller, operation_id)
    wanted = EventFilter(context.caller, operation.sandbox_id, operation.id)
    return await _answer(context, wanted, None, Paging("lifecycle events", 0, None))


async def _answer(context: RequestContext, wanted: EventFilter, after: str | None, paging: Paging) -> Answer:
    refuse_near_misses(context.request.query_params, ("metadata", "after", "limit", "cursor"), {})
    async with context.plane.database.connection() as connection:
        sequence = (
            await events.assign_sequences(connection)
            if after == "now"
            else max(int(after or 0), paging.last_number)
        )
        if MEDIA_TYPE in context.request.headers.get("accept", "").lower():
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no", "X-After": str(sequence)}
            return StreamingResponse(
                _follow(context, wanted, sequence), headers=headers, media_type=MEDIA_TYPE
            )
        found, _ = await events.list_page(connection, wanted, sequence, paging.to_fetch)
    return paging.page([LifecycleEvent(**vars(event)) for event in found], lambda event: str(event.sequence))


async def _follow(context: RequestContext, wanted: EventFilter, sequence: int) -> AsyncIterator[str]:
    plane, key, spoke_at = context.plane, str(bearer(context.request)), 0.0
    # A stream must not outlive its key.
    with plane.notifications.subscribe(wanted.sandbox_id or ANYTHING) as subscription, suppress(Unauthorized):
        while True:
            if time.monotonic() > spoke_at + _KEEP_ALIVE_S:
                spoke_at = time.monotonic()
                yield ": keep-alive\n\n"
            found: list[EventRecord] = []
            with suppress(ServiceUnavailable):
                async with plane.database.connection() as connection:
                    await api_keys.authenticate(connection, key)
                    found, sequence = await events.list_page(
                        connection, wanted, sequence, limits.MAX_PAGE_SIZE
                    )
            for event in found:
                data = LifecycleEvent(**vars(event)).model_dump_json()
                yield f"id: {event.sequence}\nevent: {event.event_type}\ndata: {data}\n\n"
            if found and wanted.operation_id:
                return
            if len(found) < limits.MAX_PAGE_SIZE:
                await asyncio.sleep(_AT_MOST_EVERY_S)
                await subscription.wait(_REREAD_EVERY_S)
