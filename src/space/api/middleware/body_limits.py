"""How large a request's body may be, in bytes and in values."""

from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

from space.model.documents import TOO_MANY_VALUES, has_too_many_values


def bounded(receive: Receive, declared_bytes: int, max_bytes: int) -> Receive:
    """FastAPI's own limit answers in plain text, which no client of the contract can read."""
    body = bytearray()

    async def receive_within_bounds() -> Message:
        if declared_bytes <= max_bytes:
            message = await receive()
            body.extend(message.get("body", b""))
            if len(body) <= max_bytes:
                if not message.get("more_body"):
                    if not _is_enveloped(body) and has_too_many_values(body):
                        raise HTTPException(413, TOO_MANY_VALUES)
                    body.clear()
                return message
        raise HTTPException(413, f"the body exceeds {max_bytes} bytes")

    return receive_within_bounds


def _is_enveloped(body: bytearray) -> bool:
    """A message of the Connect protocol, which is counted once it has been unwrapped."""
    return body[:5] == max(len(body) - 5, 0).to_bytes(5, "big")
