"""Limits a request's body, in bytes and in JSON values."""

from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

from space.model.documents import TOO_MANY_VALUES, has_too_many_values


def limit_body(receive: Receive, declared_bytes: int, max_bytes: int, *, counts_values: bool) -> Receive:
    """Wraps `receive` with the limits. FastAPI's own answers in plain text, which clients cannot parse."""
    body = bytearray()

    async def limited_receive() -> Message:
        if declared_bytes <= max_bytes:
            message = await receive()
            body.extend(message.get("body", b""))
            if len(body) <= max_bytes:
                if not message.get("more_body"):
                    if counts_values and has_too_many_values(body):
                        raise HTTPException(413, TOO_MANY_VALUES)
                    body.clear()
                return message
        raise HTTPException(413, f"the body exceeds {max_bytes} bytes")

    return limited_receive
