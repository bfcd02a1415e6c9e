"""Answers the blocking SDK's requests without a server."""

import json

from space.client.connections import ConnectionPool
from space.client.transport import Reply


def answer_with(monkeypatch, answer):
    """`answer` gets each request, and returns a `reply` or raises what a connection would."""
    monkeypatch.setattr(ConnectionPool, "send", lambda _, request: answer(request))


def reply(*parts, status=200, **headers):
    """A part is bytes, or a value to send as JSON."""
    left = (part if isinstance(part, bytes) else json.dumps(part).encode() for part in parts)

    async def read():
        return next(left, b"")

    async def close():
        pass

    return Reply(status, read, close, {name.replace("_", "-"): value for name, value in headers.items()})
