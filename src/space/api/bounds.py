"""How large a request's body may be, in bytes and in values."""

import json
import re
from itertools import islice

from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

from space.model.limits import MAX_BODY_VALUES

TOO_MANY_VALUES = f"the body holds more than {MAX_BODY_VALUES} values"

# A string need not end, or each of its quotation marks would start another search.
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"?|([,\[{])', re.DOTALL)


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


def has_too_many_values(document: bytearray) -> bool:
    """Asked before it is parsed: two bytes of JSON can become a kilobyte of objects and errors."""
    if sum(map(document.count, b",[{")) <= MAX_BODY_VALUES:
        return False
    tokens = _TOKEN.finditer(document.decode(json.detect_encoding(document), "replace"))
    # A value has at most one mark before it, a key, and a string.
    marks = sum(bool(token[1]) for token in islice(tokens, 3 * MAX_BODY_VALUES))
    return marks > MAX_BODY_VALUES or any(tokens)


def _is_enveloped(body: bytearray) -> bool:
    """A message of the Connect protocol, which is counted once it has been unwrapped."""
    return body[:5] == max(len(body) - 5, 0).to_bytes(5, "big")
