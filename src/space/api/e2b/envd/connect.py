"""The Connect protocol with its JSON codec, which is all that these SDKs use of it."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from typing import TypeVar

from fastapi import Request, Response
from pydantic import ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import from_json
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from space.api.e2b import errors
from space.api.e2b.envd.auth import EnvdRequest
from space.api.e2b.envd.endings import until_ended
from space.api.e2b.management.routing import Json
from space.api.e2b.requests import E2bBody, unsupported
from space.dataplane.disconnect import while_connected
from space.model import limits
from space.model.documents import TOO_MANY_VALUES, has_too_many_values
from space.model.errors import InvalidRequest, SpaceError

MAX_MESSAGE_BYTES = 16 * limits.MIB

_HEADER_BYTES = 5
# The oldest SDK raises a bare transport error unless the server is first to say that the time is up.
_EARLY_S = 0.05


class Message(E2bBody):
    model_config = ConfigDict(alias_generator=to_camel)


M = TypeVar("M", bound=Message)


class DeadlineExceeded(Exception):
    pass


def timeout_s(request: Request) -> float | None:
    if not re.fullmatch("[0-9]{1,10}", text := request.headers.get("connect-timeout-ms", "0")):
        raise InvalidRequest("Connect-Timeout-Ms must be a number of at most 10 digits")
    return int(text) / 1000 or None


async def messages(request: Request, kind: type[M]) -> AsyncGenerator[M]:
    """Yields the messages of a streaming request."""
    if not request.headers.get("content-type", "").startswith(errors.STREAM_TYPE):
        raise unsupported(f"a stream that is not {errors.STREAM_TYPE}")
    buffer = bytearray()
    async for part in request.stream():
        buffer += part
        while len(buffer) >= _HEADER_BYTES:
            if buffer[0]:
                raise unsupported("a compressed message")
            if (end := _HEADER_BYTES + int.from_bytes(buffer[1:_HEADER_BYTES], "big")) > MAX_MESSAGE_BYTES:
                raise InvalidRequest(f"a message exceeds {MAX_MESSAGE_BYTES} bytes")
            if len(buffer) < end:
                break
            payload, buffer = buffer[_HEADER_BYTES:end], buffer[end:]
            yield _parse(payload, kind)
    if buffer:
        raise InvalidRequest("the stream ends inside a message")


async def read_one_message(request: Request, kind: type[M]) -> M:
    found = None
    async for message in messages(request, kind):
        if found:
            raise InvalidRequest("this call takes one message")
        found = message
    if not found:
        raise InvalidRequest("this call takes one message")
    return found


def _parse(payload: bytearray, kind: type[M]) -> M:
    if has_too_many_values(payload):
        raise InvalidRequest(TOO_MANY_VALUES)
    try:
        return kind.model_validate(from_json(payload))
    except ValidationError as invalid:
        problem = invalid.errors()[0]
        where = ".".join(map(str, problem["loc"][:2]))
        raise InvalidRequest(f"{where}: {problem['msg'].removeprefix('Value error, ')}") from None
    except ValueError:
        raise InvalidRequest("a message is not valid JSON") from None


class ConnectStream(Response):
    """A streaming response. Its last frame carries any error, so the status is always 200."""

    def __init__(self, envd: EnvdRequest, source: AsyncGenerator[Json]) -> None:
        super().__init__()
        self._source = until_ended(envd.guests, envd.sandbox, source)
        self._timeout_s = timeout_s(envd.request)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = [(b"content-type", errors.STREAM_TYPE.encode()), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        with suppress(ClientDisconnect):
            trailer = await while_connected(receive, self._forward(send))
            await send({"type": "http.response.body", "body": errors.frame(trailer, is_last=True)})

    async def _forward(self, send: Send) -> Json:
        limit_s = self._timeout_s and self._timeout_s - min(_EARLY_S, self._timeout_s / 10)
        try:
            async with aclosing(self._source) as source, asyncio.timeout(limit_s):
                async for message in source:
                    await send(
                        {"type": "http.response.body", "body": errors.frame(message), "more_body": True}
                    )
        except (TimeoutError, DeadlineExceeded):
            return {"error": {"code": "deadline_exceeded", "message": "context deadline exceeded"}}
        except SpaceError as error:
            _, code, text = errors.to_envd_error(error)
            return {"error": {"code": code, "message": text}}
        return {}
