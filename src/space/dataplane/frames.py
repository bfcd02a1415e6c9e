"""What a session tells its client. An event stream and a WebSocket carry the same frames."""

import asyncio
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import count
from typing import NamedTuple

from pybase64 import b64encode

from space.control import access
from space.dataplane.attachment import Attached, Detached, Target
from space.guest.protocol import SEQUENCE_BITS, from_wire
from space.model.errors import Conflict, ServiceUnavailable, SpaceError
from space.model.ids import Kind
from space.rpc.replies import Change, Exit, Gap, Heartbeat, Output

_RETRY_AFTER_S = 0.25


class Frame(NamedTuple):
    kind: str
    data: bytes
    """A JSON object."""
    event_id: int | None = None


Batch = Sequence[Frame]
"""Frames to send at once. An empty one only shows that the sandbox is there."""


def frame(kind: str, event_id: int | None = None, /, **fields: object) -> Frame:
    return Frame(kind, json.dumps({"type": kind, **fields}).encode(), event_id)


def closed(reason: str) -> Frame:
    return frame("closed", reason=reason)


def failure(error: SpaceError, code: str | None = None) -> Frame:
    return frame("error", code=code or error.code, message=error.message, retryable=error.retryable)


def attached(target: Target) -> Frame:
    generation = target.sandbox.generation
    return frame(
        "attached",
        session_id=target.session.id,
        route_generation=generation,
        current_node_id=target.sandbox.node,
    )


async def of_session(target: Target, after_id: int) -> AsyncGenerator[Batch]:
    """A failure to attach is raised. A later one is told in frames."""
    source = _of_watch(target) if target.session.kind is Kind.WATCH else _of_process(target, after_id)
    async with aclosing(source) as batches:
        yield await anext(batches)
        try:
            async for batch in batches:
                yield batch
        except SpaceError as error:
            yield failure(error), closed("error")


async def _of_process(target: Target, after_id: int) -> AsyncGenerator[Batch]:
    process_id, truncated = target.session.process_id, False
    async with aclosing(target.follow(after_id)) as followed:
        started = await anext(followed)
        assert isinstance(started, Attached)
        yield attached(target), frame("process_started", process_id=process_id, pid=started.pid)
        while not isinstance(event := await anext(followed), Exit):
            match event:
                case Output():
                    yield [_output(event)]
                case Gap():
                    truncated = True
                    yield [frame("resync_required", event.event_id, reason="cursor_out_of_window")]
                case Detached(generation):
                    yield [
                        frame(
                            "backend_reconnecting", reason="sandbox_interrupted", route_generation=generation
                        )
                    ]
                case Attached(_, generation):
                    yield [
                        frame(
                            "backend_reconnected",
                            route_generation=generation,
                            current_node_id=target.sandbox.node,
                        )
                    ]
                case Heartbeat():
                    yield ()
    # First, because many clients hang up at the exit.
    await target.close()
    how = {"exit_code": event.exit_code, "status": event.status, "reason": event.reason}
    yield (
        frame("process_exited", process_id=process_id, **how, output_truncated=truncated),
        closed("backend_closed"),
    )


async def _of_watch(target: Target) -> AsyncGenerator[Batch]:
    asked, numbers, has_attached = target.session.arguments, count(1), False
    missed = frame("resync_required", reason="file_watch_restarted")
    files = await access.files(target.plane, target.sandbox, asked["user"])
    while True:
        try:
            with target.plane.activity.streaming(target.sandbox.id):
                async with files.watching(from_wire(asked["path"]), asked["recursive"]) as changes:
                    yield [missed if has_attached else attached(target)]
                    has_attached = True
                    async for change in changes:
                        if not isinstance(change, Change):
                            yield ()
                        elif change.kind == "overflow":
                            yield [missed]
                        else:
                            yield [frame("file_event", seq=next(numbers), path=change.path, kind=change.kind)]
            yield [closed("backend_closed")]
            return
        except (ServiceUnavailable, Conflict):
            if not has_attached:
                raise
        await asyncio.sleep(_RETRY_AFTER_S)
        async with aclosing(target.wait_running()) as beats:
            async for _ in beats:
                yield ()


def _output(output: Output) -> Frame:
    # By hand: base64 needs no escaping, and this is the path that every byte takes.
    fields = (
        output.stream.encode(),
        output.event_id % (1 << SEQUENCE_BITS),
        b64encode(output.data),
    )
    return Frame(output.stream, b'{"type": "%b", "seq": %d, "data_base64": "%b"}' % fields, output.event_id)
