"""A session's frames as server-sent events."""

from contextlib import aclosing, suppress
from typing import Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from space.control.services.sessions import Revoked
from space.dataplane import frames
from space.dataplane.attachment import AttachTarget
from space.dataplane.disconnect import while_connected
from space.dataplane.frames import Batch

MEDIA_TYPE = "text/event-stream"
_EVENT = {"type": "object", "properties": {name: {"type": "string"} for name in ("id", "event", "data")}}
DESCRIPTION = {"content": {MEDIA_TYPE: {"schema": _EVENT}}}
"""The OpenAPI description of an event stream. Its schema is that of one event."""
HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def description_with(schema_name: str) -> dict[str, Any]:
    """The same for events whose data is JSON of a schema that `space.api.openapi` defines."""
    data = {
        "type": "string",
        "contentMediaType": "application/json",
        "contentSchema": {"$ref": f"#/components/schemas/{schema_name}"},
    }
    fields = {"id": {"type": "string"}, "event": {"type": "string"}, "data": data}
    return {"content": {MEDIA_TYPE: {"schema": {"type": "object", "properties": fields}}}}


_HEADERS = Headers({"Content-Type": MEDIA_TYPE, **HEADERS}).raw


class EventStreamResponse(Response):
    """Attaches before it sends a status, so that a failure to attach is an ordinary HTTP error.

    Each event is read only when the last has been written, so a slow client slows its own process
    and costs the server no memory.
    """

    media_type = MEDIA_TYPE

    def __init__(
        self, target: AttachTarget, *, after_id: int = 0, status_code: int = 200, first_frames: Batch = ()
    ) -> None:
        super().__init__(status_code=status_code)
        self._target = target
        self._after_id = after_id
        self._first_frames = first_frames
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            last = b""
            try:
                await while_connected(receive, self._stream(send), self._target.wait_revoked())
            except Revoked:
                if not self._has_started:
                    raise
                last = _encode([frames.closed("revoked")])
            await send({"type": "http.response.body", "body": last})

    async def _stream(self, send: Send) -> None:
        async with aclosing(frames.session_frames(self._target, self._after_id)) as batches:
            first = await anext(batches)
            self._has_started = True
            await send({"type": "http.response.start", "status": self.status_code, "headers": _HEADERS})
            await send(
                {
                    "type": "http.response.body",
                    "body": _encode([*self._first_frames, *first]),
                    "more_body": True,
                }
            )
            async for batch in batches:
                await send({"type": "http.response.body", "body": _encode(batch), "more_body": True})


def _encode(batch: Batch) -> bytes:
    events = (
        b"%bevent: %b\ndata: %b\n\n"
        % (b"" if event_id is None else b"id: %d\n" % event_id, kind.encode(), data)
        for kind, data, event_id in batch
    )
    return b"".join(events) or b": keep-alive\n\n"
