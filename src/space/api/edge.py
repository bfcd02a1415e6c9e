"""What happens to every request before routing: its id, its size, and the other spellings of its path."""

import re

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from space.model.ids import uuid7
from space.model.limits import MAX_BODY_BYTES

_ACTION = re.compile(
    r"(/v1/sandboxes/[^/]+(?:/processes/[^/]+)?)"
    r"/(attach|kill|signal|pause|suspend|wake|resume|restore|start|fork|checkpoint|rollback|set_timeout)"
)


class Edge:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        offered = headers.get("x-request-id") or headers.get("x-correlation-id") or ""
        request_id = offered if re.fullmatch("[ -~]{1,256}", offered) else str(uuid7())
        scope.setdefault("state", {})["request_id"] = request_id
        scope["path"] = _usual_spelling(scope["path"])

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = [(b"x-request-id", request_id.encode()), (b"x-content-type-options", b"nosniff")]
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        await self._app(scope, _bounded(receive, int(headers.get("content-length", 0))), send_with_id)


def _bounded(receive: Receive, declared_bytes: int) -> Receive:
    """FastAPI's own limit answers in plain text, which no client of the contract can read."""
    received_bytes = 0

    async def bounded() -> Message:
        nonlocal received_bytes
        if declared_bytes <= MAX_BODY_BYTES:
            message = await receive()
            received_bytes += len(message.get("body", b""))
            if received_bytes <= MAX_BODY_BYTES:
                return message
        raise HTTPException(413, f"the body exceeds {MAX_BODY_BYTES} bytes")

    return bounded


def _usual_spelling(path: str) -> str:
    if path.startswith("/api/v1/"):
        path = path.removeprefix("/api")
    match = _ACTION.fullmatch(path)
    return f"{match[1]}:{match[2]}" if match else path
