"""A client of the code interpreter in a guest. Whatever listens there may be hostile."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar

import h11
from pydantic import TypeAdapter, ValidationError

from space.control.records.sandboxes import SandboxRecord
from space.control.services.guests import GuestService
from space.dataplane.tunnels import Tunnel, open_tunnel
from space.model.errors import Conflict, FailedPrecondition, GuestError, InvalidRequest, NotFound, RateLimited
from space.model.idle import ActivitySource
from space.model.limits import MAX_HEAD_BYTES
from space.model.template import INTERPRETER_PORT, INTERPRETER_TEMPLATE
from space.model.text import printable

T = TypeVar("T")

# While a cell runs, the interpreter sends a line every few seconds.
_READ_TIMEOUT_S = 60
_MAX_REPLY_BYTES = 256 * 1024
_ERRORS = {400: InvalidRequest, 404: NotFound, 409: Conflict, 413: InvalidRequest, 429: RateLimited}


class InterpreterReply:
    def __init__(self, tunnel: Tunnel) -> None:
        self._tunnel = tunnel
        self._http = h11.Connection(h11.CLIENT, MAX_HEAD_BYTES)

    async def send_request(self, method: str, path: str, body: object) -> None:
        data = b"" if body is None else json.dumps(body, ensure_ascii=False).encode()
        headers = [("host", "localhost"), ("connection", "close"), ("content-length", str(len(data)))]
        events = (
            h11.Request(method=method, target=path, headers=headers),
            h11.Data(data),
            h11.EndOfMessage(),
        )
        async with _read_timeout():
            await self._tunnel.write(b"".join(self._http.send(event) or b"" for event in events))
            if not isinstance(head := await self._next(), h11.Response):
                raise _invalid_reply()
        if head.status_code in _ERRORS:
            raise _ERRORS[head.status_code](printable((await self._read_all()).decode(errors="replace")))
        if head.status_code != 200:
            raise _invalid_reply()

    async def parts(self) -> AsyncIterator[bytes]:
        """Yields the body as it arrives."""
        while True:
            async with _read_timeout():
                event = await self._next()
            if not isinstance(event, h11.Data):
                return
            yield bytes(event.data)

    async def parse(self, adapter: TypeAdapter[T]) -> T:
        try:
            return adapter.validate_json(await self._read_all())
        except ValidationError:
            raise _invalid_reply() from None

    async def _read_all(self) -> bytes:
        body = bytearray()
        async with _read_timeout():
            async for part in self.parts():
                body += part
                if len(body) > _MAX_REPLY_BYTES:
                    raise _invalid_reply()
        return bytes(body)

    async def _next(self) -> object:
        try:
            while (event := self._http.next_event()) is h11.NEED_DATA:
                self._http.receive_data(await self._tunnel.read())
        except h11.RemoteProtocolError:
            raise _invalid_reply() from None
        await asyncio.sleep(0)  # Reading what is buffered never yields to other requests.
        return event


async def require_interpreter(
    guests: GuestService, sandbox: SandboxRecord, source: ActivitySource
) -> SandboxRecord:
    """Returns the running sandbox, or raises FailedPrecondition if its template has no interpreter."""
    # First, since the template is not known while its first build goes on.
    sandbox = await guests.wait_running(sandbox, source)
    start = (await guests.manifest(sandbox)).start
    if not start or start.ready_port != INTERPRETER_PORT:
        raise FailedPrecondition(
            f"the sandbox's template, {sandbox.template}, has no code interpreter; "
            f"create one from {INTERPRETER_TEMPLATE}, or from a template that is built on it"
        )
    return sandbox


@asynccontextmanager
async def request(
    guests: GuestService, sandbox: SandboxRecord, method: str, path: str, body: object = None
) -> AsyncIterator[InterpreterReply]:
    """Yields a successful reply. Leaving the block closes the connection, which interrupts a cell."""
    async with AsyncExitStack() as stack:
        try:
            reply = InterpreterReply(
                await stack.enter_async_context(open_tunnel(guests, sandbox, INTERPRETER_PORT))
            )
        except Conflict as error:
            if error.details.get("reason") != "ECONNREFUSED":
                raise
            raise FailedPrecondition(
                "the sandbox's code interpreter has ended; to get another, start the sandbox from its disk"
            ) from None
        await reply.send_request(method, path, body)
        yield reply


@asynccontextmanager
async def _read_timeout() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_READ_TIMEOUT_S):
            yield
    except TimeoutError:
        raise GuestError(
            f"timed out: the sandbox's code interpreter did not answer within {_READ_TIMEOUT_S} s"
        ) from None


def _invalid_reply() -> GuestError:
    return GuestError("the sandbox's code interpreter sent no valid reply")
