"""The SDK's logic for lifecycle events."""

import time
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self

from space.client.http import MAX_OUTAGE_S, Http
from space.client.options import Metadata, filters_of
from space.client.sandboxes import path_of
from space.client.sse import Events
from space.client.streams import AsyncStream, Stream
from space.client.urls import query_of
from space.model.errors import ServiceUnavailable


@dataclass(frozen=True)
class LifecycleEvent:
    sequence: int
    sandbox_id: str
    type: str
    """`sandbox.` and its new state, or `operation.completed`."""
    state: str
    """The state of the sandbox, or of the operation."""
    operation: str | None
    """The operation's kind, such as `suspend_sandbox`."""
    reason: str | None
    at: datetime

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        event, at = body["event"], datetime.fromisoformat(body["created_at"])
        return cls(
            body["sequence"],
            body["sandbox_id"],
            body["event_type"],
            event["state"],
            event.get("kind"),
            event["reason"],
            at,
        )


class AsyncEventStream(AsyncStream[LifecycleEvent]):
    """Reads lifecycle events, and resumes after a broken connection without missing any."""

    def __init__(
        self, http: Http, sandbox_id: str | None, metadata: Metadata | None, after: int | None
    ) -> None:
        self._http = http
        self._path = f"{'/v1' if sandbox_id is None else path_of(sandbox_id)}/lifecycle-events"
        self._query = filters_of(metadata)
        self._after = "now" if after is None else str(after)

    async def open(self) -> Self:
        url = f"{self._http.address.url}{self._path}?{query_of([*self._query, ('after', self._after)])}"
        reply = await self._http.open("GET", url, headers={"Accept": "text/event-stream"})
        self._events, self._after = Events(reply), reply.headers["x-after"]
        return self

    async def next(self) -> LifecycleEvent:
        deadline = None
        while True:
            try:
                if not self._events:
                    await self.open()
                    deadline = None
                if self._events and (body := await self._events.next()):
                    self._after = body["id"]
                    return LifecycleEvent.from_json(body)
            except ServiceUnavailable:
                deadline = deadline or time.monotonic() + MAX_OUTAGE_S
                if time.monotonic() > deadline:
                    raise
            await self.close()
            await self._http.transport.sleep(0.2)


class EventStream(Stream[LifecycleEvent]):
    """Lifecycle events, without end. As a context manager, it hangs up on the way out."""
