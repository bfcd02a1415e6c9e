"""Server-sent events, as a client reads them."""

import json
from collections import deque
from typing import Any

from space.client.transport import Reply


class Events:
    """Reads one response's server-sent events."""

    def __init__(self, reply: Reply) -> None:
        self.close = reply.close
        self._read = reply.read
        self._whole: deque[bytes] = deque()
        self._rest = b""

    async def next(self) -> dict[str, Any] | None:
        """The event's data, with its `id` if it has one; None at the end of the response."""
        while True:
            while self._whole:
                fields = dict(line.partition(b": ")[::2] for line in self._whole.popleft().split(b"\n"))
                if b"data" in fields:
                    event: dict[str, Any] = json.loads(fields[b"data"])
                    return event | {"id": fields[b"id"].decode()} if b"id" in fields else event
            if not (part := await self._read()):
                return None
            *whole, self._rest = (self._rest + part).split(b"\n\n")
            self._whole += whole
