"""A session's frames as server-sent events, or in binary for a client that accepts that."""

import re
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
from space.dataplane.frames import Batch, Frame
from space.model import frames as binary

MEDIA_TYPE = "text/event-stream"
_EVENT = {"type": "object", "properties": {name: {"type": "string"} for name in ("id", "event", "data")}}
DESCRIPTION = {"content": {MEDIA_TYPE: {"schema": _EVENT}}}
"""The OpenAPI description of an event stream. Its schema is that of one event."""
HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def description_with(schema_name: str) -> dict[str, Any]:
    """The same for a session's events, whose data is JSON of a schema that `space.api.openapi` defines."""
    data = {
        "type": "string",
        "contentMediaType": "application/json",
        "contentSchema": {"$ref": f"#/components/schemas/{schema_name}"},
    }
    fields = {"id": {"type": "string"}, "event": {"type": "string"}, "data": data}
    return {
        "content": {
            MEDIA_TYPE: {"schema": {"type": "object", "properties": fields}},
            binary.MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}},
        }
    }


def accepts_binary(headers: Headers) -> bool:
    """Only a client that names the type gets it: one that accepts anything expects server-sent events."""
    choices = (each.partition(";") for each in ",".join(headers.getlist("accept")).lower().split(","))
    return any(
        media_type.strip() == binary.MEDIA_TYPE and not re.search(r"\bq=0(?!\.0*[1-9])", parameters)
        for media_type, _, parameters in choices
    )


_HEADERS = Headers({"Content-Type": MEDIA_TYPE, **HEADERS}).raw
_BINARY_HEADERS = Headers({"Content-Type": binary.MEDIA_TYPE, **HEADERS}).raw
_KINDS = {"stdout": binary.FrameKind.STDOUT, "stderr": binary.FrameKind.STDERR}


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
        is_binary = accepts_binary(Headers(scope=scope))
        encode, headers = (encode_binary, _BINARY_HEADERS) if is_binary else (encode_events, _HEADERS)

        async def send_batch(batch: Batch) -> None:
            # The response ends in the same packet, so the client need not wait for its connection.
            is_last = any(isinstance(each, Frame) and each.kind == "closed" for each in batch)
            await send({"type": "http.response.body", "body": encode(batch), "more_body": not is_last})

        async def stream() -> None:
            async with aclosing(frames.session_frames(self._target, self._after_id)) as batches:
                first = await anext(batches)
                self._has_started = True
                await send({"type": "http.response.start", "status": self.status_code, "headers": headers})
                await send_batch([*self._first_frames, *first])
                async for batch in batches:
                    await send_batch(batch)

        with suppress(ClientDisconnect):
            try:
                await while_connected(receive, stream(), self._target.wait_revoked())
            except Revoked:
                if not self._has_started:
                    raise
                await send_batch([frames.closed("revoked")])


def encode_binary(batch: Batch) -> bytes:
    parts: list[bytes] = []
    for each in batch:
        kind = binary.FrameKind.EVENT if isinstance(each, Frame) else _KINDS[each.stream]
        parts += binary.HEADER.pack(kind, each.event_id or 0, len(each.data)), each.data
    return b"".join(parts) or binary.HEADER.pack(binary.FrameKind.KEEP_ALIVE, 0, 0)


def encode_events(batch: Batch) -> bytes:
    events = (
        b"%bevent: %b\ndata: %b\n\n"
        % (b"" if event_id is None else b"id: %d\n" % event_id, kind.encode(), data)
        for kind, data, event_id in map(frames.as_json, batch)
    )
    return b"".join(events) or b": keep-alive\n\n"
