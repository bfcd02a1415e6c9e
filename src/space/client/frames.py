"""A session's events in binary frames, as a client reads them."""

import json
from typing import Any

from space.client.sse import Events
from space.client.transport import Reply
from space.model.frames import HEADER, MEDIA_TYPE, FrameKind

ACCEPT = {"Accept": f"{MEDIA_TYPE}, text/event-stream"}

_STREAMS: dict[int, str] = {FrameKind.STDOUT: "stdout", FrameKind.STDERR: "stderr"}


class Frames:
    """Reads one response's frames. It gives what `Events` does, except that output is raw, in `data`."""

    def __init__(self, reply: Reply) -> None:
        self.close = reply.close
        self._read = reply.read
        self._part = memoryview(b"")

    async def next(self) -> dict[str, Any] | None:
        """Returns the next event, or None at the end of the response. Part of a frame is never returned."""
        while header := await self._take(HEADER.size):
            kind, event_id, size = HEADER.unpack(header)
            if (payload := await self._take(size)) is None:
                break
            event: dict[str, Any]
            if kind in _STREAMS:
                event = {"type": _STREAMS[kind], "data": payload}
            elif kind == FrameKind.EVENT:
                event = json.loads(payload)
            else:  # A keep-alive, or a kind that a later server knows.
                continue
            if event_id:
                event["id"] = str(event_id)
            return event
        return None

    async def _take(self, size: int) -> bytes | None:
        pieces = []
        while size > len(self._part):
            pieces.append(self._part)
            size -= len(self._part)
            self._part = memoryview(await self._read())
            if not self._part:
                return None
        pieces.append(self._part[:size])
        self._part = self._part[size:]
        return b"".join(pieces)


def reader_for(reply: Reply) -> Frames | Events:
    """A server that does not know the binary frames sends server-sent events."""
    return Frames(reply) if reply.headers.get("content-type") == MEDIA_TYPE else Events(reply)
