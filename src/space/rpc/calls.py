"""One connection to a guest's agent. Every length has a cap, and every silence a deadline."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

from space.guest import protocol
from space.guest.protocol import HEADER, MAX_DATA_BYTES, MAX_REPLY_BYTES, Kind
from space.model.errors import (
    Conflict,
    FailedPrecondition,
    Forbidden,
    GuestError,
    InvalidRequest,
    NotFound,
    RateLimited,
    ServiceUnavailable,
    SpaceError,
)
from space.model.text import printable
from space.rpc.replies import Heartbeat, Message, Ok, Output, Refused, parse_reply

T = TypeVar("T")

REPLY_WITHIN_S = 60
BUSY_WITHIN_S = 3600
_MAX_GATHERED_BYTES = 32 * 1024 * 1024

# Only these: a guest must not be able to tell a caller that, say, its API key is wrong.
_REFUSALS: dict[str, type[SpaceError]] = {
    kind.code: kind
    for kind in (InvalidRequest, NotFound, Conflict, RateLimited, Forbidden, FailedPrecondition)
}


class Interrupted(ServiceUnavailable):
    """The sandbox was paused, saved or rolled back. Its processes can be attached to again once it runs."""


class AgentTooOld(FailedPrecondition):
    """It has done nothing of the call."""


class Call:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        self.failure: SpaceError | None = None
        """Why it was cut, if it was."""
        self._received_bytes = 0

    async def receive(self) -> Message | Output:
        return await self._receive(REPLY_WITHIN_S)

    async def expect(self, kind: type[T]) -> T:
        return _checked(await self.receive(), kind)

    async def wait_for(self, kind: type[T], within_s: float | None = BUSY_WITHIN_S) -> T:
        """The next reply but heartbeats."""
        try:
            async with asyncio.timeout(within_s):
                return _checked(await self._next(REPLY_WITHIN_S), kind)
        except TimeoutError:
            raise GuestError(f"the sandbox's agent did not finish within {within_s} s") from None

    async def gather(self, kind: type[T], most: int) -> list[T]:
        """Replies of one kind, up to an Ok. They are all held at once, and the guest picks their sizes."""
        gathered: list[T] = []
        reply, limit = await self.wait_for(object), self._received_bytes + _MAX_GATHERED_BYTES
        try:
            async with asyncio.timeout(REPLY_WITHIN_S):
                while not isinstance(reply, Ok):
                    if not isinstance(reply, kind) or len(gathered) == most:
                        raise out_of_turn()
                    if self._received_bytes > limit:
                        raise GuestError(f"the list exceeds {_MAX_GATHERED_BYTES} bytes")
                    gathered.append(reply)
                    reply = await self.receive()
        except TimeoutError:
            raise GuestError("the sandbox's agent did not finish its list") from None
        return gathered

    async def send(self, *parts: bytes | memoryview) -> None:
        try:
            if self.writer.is_closing():
                raise ConnectionResetError
            self.writer.writelines(parts)
            async with asyncio.timeout(REPLY_WITHIN_S):
                await self.writer.drain()
        except OSError:
            raise self.failure or GuestError("the sandbox's agent takes no input") from None

    async def upload(self, parts: AsyncIterable[bytes], kind: type[T]) -> T:
        """At the sender's pace, however slow. If `parts` fails, the guest never hears of an end."""
        answer = asyncio.ensure_future(self._next(None))
        try:
            async for part in parts:
                if answer.done():
                    break
                for start in range(0, len(part), MAX_DATA_BYTES):
                    data = memoryview(part)[start : start + MAX_DATA_BYTES]
                    await self.send(HEADER.pack(Kind.DATA, len(data)), data)
            else:
                await self.send(HEADER.pack(Kind.DATA, 0))
            async with self._listening(BUSY_WITHIN_S):
                return _checked(await answer, kind)
        finally:
            answer.cancel()
            await asyncio.gather(answer, return_exceptions=True)

    async def download(self) -> AsyncIterator[bytes]:
        """At the reader's pace, however slow. It ends only where the guest says that that was all."""
        while True:
            async with self._listening(REPLY_WITHIN_S):
                kind, left = await protocol.read_header(self.reader, MAX_REPLY_BYTES, MAX_DATA_BYTES)
                if kind is not Kind.DATA or not left:
                    _checked(_accepted(parse_reply(kind, await self.reader.readexactly(left))), Ok)
                    return
            while left:
                async with self._listening(REPLY_WITHIN_S):
                    if not (part := await self.reader.read(left)):
                        raise EOFError
                left -= len(part)
                yield part
            await asyncio.sleep(0)  # Reading what is buffered never yields to other requests.

    def abort(self, failure: SpaceError | None = None) -> None:
        self.failure = failure
        self.writer.transport.abort()

    async def _next(self, silence_s: float | None) -> Message | Output:
        while isinstance(reply := await self._receive(silence_s), Heartbeat):  # noqa: ASYNC110
            await asyncio.sleep(0.01)  # Rare from an honest agent.
        return reply

    async def _receive(self, within_s: float | None) -> Message | Output:
        async with self._listening(within_s):
            kind, payload = await protocol.read_frame(self.reader, MAX_REPLY_BYTES)
            reply = parse_reply(kind, payload)
        self._received_bytes += len(payload)
        return _accepted(reply)

    @asynccontextmanager
    async def _listening(self, within_s: float | None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(within_s):
                yield
        except TimeoutError:
            raise GuestError(f"the sandbox's agent said nothing for {within_s} s") from None
        except (EOFError, OSError):
            raise self.failure or GuestError("the sandbox's agent hung up") from None
        except protocol.ProtocolError as error:
            raise GuestError(f"the sandbox's agent broke the protocol: {error}") from None


def out_of_turn() -> GuestError:
    return GuestError("the sandbox's agent broke the protocol: a reply came out of turn")


def _accepted(reply: Message | Output) -> Message | Output:
    if not isinstance(reply, Refused):
        return reply
    if reply.code == "unsupported":
        raise AgentTooOld(
            "the sandbox was saved by an earlier release, whose agent cannot do this; "
            "suspend it and `space start` it, which keeps its files and ends its processes",
            reason="agent_too_old",
        )
    details: dict[str, str] = {"field": reply.field} if reply.field else {}
    if reply.reason:
        details |= {"reason": reply.reason, "resource": "port" if reply.reason == "ECONNREFUSED" else "path"}
    raise _REFUSALS.get(reply.code, GuestError)(printable(reply.message), **details)


def _checked(reply: object, kind: type[T]) -> T:
    if not isinstance(reply, kind):
        raise out_of_turn()
    return reply
