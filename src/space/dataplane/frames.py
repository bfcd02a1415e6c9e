"""The frames that a session sends its client, over an event stream or a WebSocket."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import count
from typing import NamedTuple

from pybase64 import b64encode
from pydantic_core import to_jsonable_python

from space.dataplane import schemas
from space.dataplane.attachment import Attached, AttachTarget, Detached, PastEnd
from space.guest.protocol import SEQUENCE_BITS, from_wire
from space.model.errors import (
    Conflict,
    Forbidden,
    NotFound,
    NotReady,
    ServiceUnavailable,
    SpaceError,
    Unauthorized,
)
from space.model.ids import IdKind
from space.rpc.agent.replies import FileChange, Gap, KeepAlive, OutputEvent, ProcessExit

_RETRY_AFTER_S = 0.25
_CODES: dict[type[SpaceError], schemas.ErrorCode] = {
    Unauthorized: "invalid_token",
    Forbidden: "forbidden",
    NotFound: "session_not_found",
    NotReady: "session_not_ready",
}


class Frame(NamedTuple):
    kind: str
    data: bytes
    """A JSON object."""
    event_id: int | None = None


Batch = Sequence[Frame | OutputEvent]
"""Frames to send at once. An empty one only shows that the sandbox is there.

Output stays raw, since only some clients need it as JSON.
"""


def frame(content: schemas.ServerFrame, event_id: int | None = None) -> Frame:
    # Not pydantic's encoder, which refuses the lone surrogates that stand for a file name's odd bytes.
    return Frame(
        content.type, json.dumps(content.model_dump(), default=to_jsonable_python).encode(), event_id
    )


def closed(reason: schemas.CloseReason) -> Frame:
    return frame(schemas.ClosedFrame(type="closed", reason=reason))


def failure(error: SpaceError, code: schemas.ErrorCode | None = None) -> Frame:
    return frame(
        schemas.ErrorFrame(
            type="error",
            code=code or _CODES.get(type(error), "backend_stream_error"),
            cause=error.code,
            message=error.message,
            retryable=error.retryable,
        )
    )


def attached(target: AttachTarget) -> Frame:
    return frame(
        schemas.AttachedFrame(
            type="attached",
            session_id=target.session.id,
            route_generation=target.sandbox.generation,
            current_node_id=target.sandbox.node,
        )
    )


async def session_frames(target: AttachTarget, after_id: int) -> AsyncGenerator[Batch]:
    """Yields frames, the last of them `closed`. A failure to attach is raised; a later one is sent."""
    source = (
        _watch_frames(target) if target.session.kind is IdKind.WATCH else _process_frames(target, after_id)
    )
    async with aclosing(source) as batches:
        yield await anext(batches)
        try:
            async for batch in batches:
                yield batch
        except SpaceError as error:
            yield failure(error), closed("error")


async def _process_frames(target: AttachTarget, after_id: int) -> AsyncGenerator[Batch]:
    process_id, truncated = target.session.process_id, False
    async with aclosing(target.follow(after_id, checks_cursor=True)) as followed:
        started = await anext(followed)
        assert isinstance(started, Attached)
        yield (
            attached(target),
            frame(
                schemas.ProcessStartedFrame(type="process_started", process_id=process_id, pid=started.pid)
            ),
        )
        while not isinstance(event := await anext(followed), ProcessExit):
            match event:
                case OutputEvent():
                    yield [event]
                case Gap() | PastEnd():
                    truncated = True
                    resync = schemas.ResyncRequiredFrame(
                        type="resync_required", reason="cursor_out_of_window"
                    )
                    yield [frame(resync, event.event_id if isinstance(event, Gap) else None)]
                case Detached(generation, reason):
                    reconnecting = schemas.BackendReconnectingFrame(
                        type="backend_reconnecting", reason=reason, route_generation=generation
                    )
                    yield [frame(reconnecting)]
                case Attached(_, generation):
                    reconnected = schemas.BackendReconnectedFrame(
                        type="backend_reconnected",
                        route_generation=generation,
                        current_node_id=target.sandbox.node,
                    )
                    yield [frame(reconnected)]
                case KeepAlive():
                    yield ()
    # First, because many clients hang up at the exit.
    await target.close()
    exited = schemas.ProcessExitedFrame(
        type="process_exited",
        process_id=process_id,
        exit_code=event.exit_code,
        status=event.status,
        reason=event.reason,
        output_truncated=truncated,
    )
    yield frame(exited), closed("backend_closed")


async def _watch_frames(target: AttachTarget) -> AsyncGenerator[Batch]:
    watch, numbers, has_attached = target.session.watch, count(1), False
    assert watch
    missed = frame(schemas.ResyncRequiredFrame(type="resync_required", reason="file_watch_restarted"))
    files = await target.guests.files(target.sandbox, watch.user)
    while True:
        try:
            with target.guests.streaming(target.sandbox.id):
                async with files.watch(from_wire(watch.path), watch.recursive) as changes:
                    yield [missed if has_attached else attached(target)]
                    has_attached = True
                    async for change in changes:
                        if not isinstance(change, FileChange):
                            yield ()
                        elif change.kind == "overflow":
                            yield [missed]
                        else:
                            event = schemas.FileEventFrame(
                                type="file_event", seq=next(numbers), path=change.path, kind=change.kind
                            )
                            yield [frame(event)]
            yield [closed("backend_closed")]
            return
        except (ServiceUnavailable, Conflict):
            if not has_attached:
                raise
        await asyncio.sleep(_RETRY_AFTER_S)
        async with aclosing(target.wait_running()) as heartbeats:
            async for _ in heartbeats:
                yield ()


def as_json(output: Frame | OutputEvent) -> Frame:
    if isinstance(output, Frame):
        return output
    # By hand: base64 needs no escaping, and every byte of output takes this path.
    fields = (
        output.stream.encode(),
        output.event_id % (1 << SEQUENCE_BITS),
        b64encode(output.data),
    )
    return Frame(output.stream, b'{"type": "%b", "seq": %d, "data_base64": "%b"}' % fields, output.event_id)
