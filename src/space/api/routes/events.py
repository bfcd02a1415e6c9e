"""Routes for lifecycle events: a page of them, or a stream."""

import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import Header, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from space.api.dependencies import CurrentCaller, Events, Operations
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas.fields import MetadataFilter, parse_pairs, reject_misspelt_query
from space.api.schemas.responses import Page
from space.control.records.events import EventFilter, EventRecord
from space.control.services.events import EventService
from space.dataplane.events import DESCRIPTION, HEADERS, MEDIA_TYPE
from space.dataplane.tokens import bearer
from space.model.errors import InvalidRequest

router = management_router("events")

After = Annotated[
    str | None, Query(pattern="^([0-9]{1,18}|now)$", description="A sequence to follow on from, or `now`.")
]
LastEventId = Annotated[str | None, Header(pattern="^[0-9]{1,18}$")]

_KEEP_ALIVE_S = 15


class LifecycleEvent(BaseModel):
    sequence: int
    sandbox_id: str
    operation_id: str | None
    event_type: str = Field(description="`sandbox.` and a state, `sandbox.slowed`, or `operation.completed`.")
    event: dict[str, Any]
    created_at: datetime


_ROUTE: dict[str, Any] = {
    "openapi_extra": INCUBATING,
    "response_model": Page[LifecycleEvent],
    "responses": {200: DESCRIPTION},
}
PageOrStream = Page[LifecycleEvent] | StreamingResponse


@router.get("/lifecycle-events", **_ROUTE)
async def list_lifecycle_events(
    request: Request,
    events: Events,
    caller: CurrentCaller,
    metadata: MetadataFilter = None,
    after: After = None,
    limit: Limit = 0,
    cursor: Cursor = None,
    last_event_id: LastEventId = None,
) -> PageOrStream:
    """List lifecycle events, oldest first. With `Accept: text/event-stream`, stream them."""
    wanted = EventFilter(caller, metadata=parse_pairs(metadata or []))
    return await _respond(request, events, wanted, last_event_id or after, limit, cursor)


@router.get("/sandboxes/{sandbox_id}/lifecycle-events", **_ROUTE)
async def list_sandbox_events(
    request: Request,
    events: Events,
    caller: CurrentCaller,
    sandbox_id: str,
    after: After = None,
    order: Literal["oldest", "newest"] = "oldest",
    limit: Limit = 0,
    cursor: Cursor = None,
    last_event_id: LastEventId = None,
) -> PageOrStream:
    """List or stream one sandbox's lifecycle events, even after its deletion."""
    wanted = await events.filter_for_sandbox(caller, sandbox_id)
    if order == "oldest":
        return await _respond(request, events, wanted, last_event_id or after, limit, cursor)
    if _wants_stream(request) or after == "now":
        raise InvalidRequest("a stream, and after=now, go only with the order oldest", field="order")
    reject_misspelt_query(request, "after", "order", "limit", "cursor")
    paging = Paging("newest lifecycle events", limit, cursor)
    found = await events.list_newest(wanted, int(after or 0), paging.last_number or None, paging.limit)
    return _page(paging, found)


@router.get("/operations/{operation_id}/events", **_ROUTE)
async def list_operation_events(
    request: Request, operations: Operations, events: Events, caller: CurrentCaller, operation_id: str
) -> PageOrStream:
    """List or stream one operation's events. The stream ends with `operation.completed`."""
    operation = await operations.get(caller, operation_id)
    wanted = EventFilter(caller, operation.sandbox_id, operation.id)
    return await _respond(request, events, wanted, None, 0, None)


async def _respond(
    request: Request,
    events: EventService,
    wanted: EventFilter,
    after: str | None,
    limit: int,
    cursor: str | None,
) -> PageOrStream:
    paging = Paging("lifecycle events", limit, cursor)
    reject_misspelt_query(request, "metadata", "after", "limit", "cursor")
    sequence = await events.latest_sequence() if after == "now" else max(int(after or 0), paging.last_number)
    if _wants_stream(request):
        stream = _encode(events.follow(wanted, sequence, str(bearer(request))))
        return StreamingResponse(stream, headers=HEADERS | {"X-After": str(sequence)}, media_type=MEDIA_TYPE)
    found, _ = await events.list_page(wanted, sequence, paging.limit)
    return _page(paging, found)


def _wants_stream(request: Request) -> bool:
    return MEDIA_TYPE in request.headers.get("accept", "").lower()


def _page(paging: Paging, found: list[EventRecord]) -> Page[LifecycleEvent]:
    return paging.page([LifecycleEvent(**vars(event)) for event in found], lambda event: str(event.sequence))


async def _encode(batches: AsyncGenerator[list[EventRecord]]) -> AsyncIterator[str]:
    kept_alive_at = 0.0
    async with aclosing(batches):
        async for batch in batches:
            if time.monotonic() > kept_alive_at + _KEEP_ALIVE_S:
                kept_alive_at = time.monotonic()
                yield ": keep-alive\n\n"
            for event in batch:
                data = LifecycleEvent(**vars(event)).model_dump_json()
                yield f"id: {event.sequence}\nevent: {event.event_type}\ndata: {data}\n\n"
