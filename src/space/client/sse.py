"""Server-sent events, as a client reads them."""

import json
from collections import deque
from io import BytesIO
from typing import Any

from space.client.transport import Reply


class Events:
    """Reads one response's server-sent events."""

    def __init__(self, reply: Reply) -> None:
        self.close = reply.close
        self._read = reply.read
        self._lines: deque[bytes] = deque()
        self._rest = b""
        self._fields: dict[bytes, bytes] = {}

    async def next(self) -> dict[str, Any] | None:
        """Returns the next event's data, with its `id` if it has one, or None at the end of the response."""
        while True:
            while self._lines:
                name, _, value = self._lines.popleft().partition(b": ")
                if name != b"\n":
                    self._fields[name] = value
                    continue
                fields, self._fields = self._fields, {}
                if b"data" in fields:
                    event: dict[str, Any] = json.loads(fields[b"data"])
                    return event | {"id": fields[b"id"].decode().strip()} if b"id" in fields else event
            if not (part := await self._read()):
                return None
            self._lines += BytesIO(self._rest + part)
            self._rest = b"" if self._lines[-1].endswith(b"\n") else self._lines.pop()
