"""A process's events as server-sent events."""

import json
from binascii import b2a_base64
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from space.dataplane.attachment import Attached, Detached, Event, Target
from space.dataplane.disconnect import while_connected
from space.guest.protocol import SEQUENCE_BITS
from space.model.errors import SpaceError
from space.rpc.replies import Exit, Gap, Heartbeat, Output

MEDIA_TYPE = "text/event-stream"

_HEADERS = [
    (b"content-type", MEDIA_TYPE.encode()),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def encode(kind: str, event_id: int | None = None, /, **fields: object) -> bytes:
    identified = "" if event_id is None else f"id: {event_id}\n"
    return f"{identified}event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def encode_output(output: Output) -> bytes:
    # By hand: base64 needs no escaping, and this is the path that every byte takes.
    stream, seq = output.stream.encode(), output.event_id % (1 << SEQUENCE_BITS)
    return b'id: %d\nevent: %b\ndata: {"type": "%b", "seq": %d, "data_base64": "%b"}\n\n' % (
        *(output.event_id, stream, stream, seq),
        b2a_base64(output.data, newline=False),
    )


class EventStream(Response):
    """Attaches before it sends a status, so that a failure to attach is an ordinary HTTP error.

    Each event is read only when the last has been written, so a slow client slows its own process
    and costs the server no memory.
    """

    media_type = MEDIA_TYPE

    def __init__(
        self, target: Target, *, after_id: int = 0, status_code: int = 200, lead: bytes = b""
    ) -> None:
        super().__init__(status_code=status_code)
        self._target = target
        self._after_id = after_id
        self._lead = lead

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await while_connected(receive, self._stream(send))
            await send({"type": "http.response.body"})

    async def _stream(self, send: Send) -> None:
        async with aclosing(self._target.follow(self._after_id)) as followed:
            started = await anext(followed)
            assert isinstance(started, Attached)
            await send({"type": "http.response.start", "status": self.status_code, "headers": _HEADERS})
            async for event in self._events(started, followed):
                await send({"type": "http.response.body", "body": event, "more_body": True})

    async def _events(self, started: Attached, followed: AsyncIterator[Event]) -> AsyncIterator[bytes]:
        process_id = self._target.session.process_id
        yield (
            self._lead
            + encode(
                "attached",
                session_id=self._target.session.id,
                route_generation=started.generation,
                current_node_id="local",
            )
            + encode("process_started", process_id=process_id, pid=started.pid)
        )
        truncated = False
        try:
            while not isinstance(event := await anext(followed), Exit):
                match event:
                    case Output():
                        yield encode_output(event)
                    case Gap():
                        truncated = True
                        yield encode("resync_required", event.event_id, reason="cursor_out_of_window")
                    case Detached(generation):
                        yield encode(
                            "backend_reconnecting", reason="sandbox_interrupted", route_generation=generation
                        )
                    case Attached(_, generation):
                        yield encode(
                            "backend_reconnected", route_generation=generation, current_node_id="local"
                        )
                    case Heartbeat():
                        yield b": keep-alive\n\n"
        except SpaceError as error:
            yield encode("error", code=error.code, message=error.message, retryable=error.retryable)
            yield encode("closed", reason="error")
            return
        # First, because many clients hang up at the exit.
        await self._target.close()
        yield encode(
            "process_exited",
            process_id=process_id,
            exit_code=event.exit_code,
            status=event.status,
            reason=event.reason,
            output_truncated=truncated,
        ) + encode("closed", reason="backend_closed")
