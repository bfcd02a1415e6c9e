"""One call to a guest's agent. Every length has a cap, and every silence a deadline."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator
from typing import TypeVar

from space.guest import protocol
from space.guest.protocol import HEADER, MAX_DATA_BYTES, MAX_REPLY_BYTES, FrameKind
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
from space.rpc.agent.replies import KeepAlive, Message, Ok, OutputEvent, RefusalReply, parse_reply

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


class HungUp(GuestError):
    """The connection has ended, and nobody has said why."""


class AgentTooOld(FailedPrecondition):
    """It has done nothing of the call."""


class BaseCall(ABC):
    """A call's replies and data, over whatever carries its frames."""

    _received_bytes = 0

    @abstractmethod
    async def read_frame(self, within_s: float | None) -> tuple[FrameKind, bytes]: ...

    @abstractmethod
    async def send(self, frame: bytes) -> None: ...

    async def receive(self) -> Message | OutputEvent:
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

    async def upload(self, parts: AsyncIterable[bytes], kind: type[T]) -> T:
        """At the sender's pace, however slow. If `parts` fails, the guest never hears of an end."""
        answer = asyncio.ensure_future(self._next(None))
        try:
            async for part in parts:
                if answer.done():
                    break
                for start in range(0, len(part), MAX_DATA_BYTES):
                    data = memoryview(part)[start : start + MAX_DATA_BYTES]
                    await self.send(HEADER.pack(FrameKind.DATA, len(data)) + data)
            else:
                await self.send(HEADER.pack(FrameKind.DATA, 0))
            if not (await asyncio.wait([answer], timeout=BUSY_WITHIN_S))[0]:
                raise silence(BUSY_WITHIN_S)
            return _checked(answer.result(), kind)
        finally:
            answer.cancel()
            await asyncio.gather(answer, return_exceptions=True)

    async def download(self) -> AsyncIterator[bytes]:
        """At the reader's pace, however slow. It ends only where the guest says that that was all."""
        while True:
            kind, payload = await self.read_frame(REPLY_WITHIN_S)
            if kind is not FrameKind.DATA or not payload:
                _checked(accepted(kind, payload), Ok)
                return
            yield payload
            await asyncio.sleep(0)  # Reading what is buffered never yields to other requests.

    async def _next(self, silence_s: float | None) -> Message | OutputEvent:
        while isinstance(reply := await self._receive(silence_s), KeepAlive):  # noqa: ASYNC110
            await asyncio.sleep(0.01)  # Rare from an honest agent.
        return reply

    async def _receive(self, within_s: float | None) -> Message | OutputEvent:
        kind, payload = await self.read_frame(within_s)
        self._received_bytes += len(payload)
        return accepted(kind, payload)


class Call(BaseCall):
    """Over one connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader = reader
        self.writer = writer
        self.failure: SpaceError | None = None
        """Why it was cut, if it was."""

    async def read_frame(self, within_s: float | None, max_data_bytes: int = 0) -> tuple[FrameKind, bytes]:
        try:
            async with asyncio.timeout(within_s):
                kind, size = await protocol.read_header(self.reader, MAX_REPLY_BYTES, max_data_bytes)
                return kind, await self.reader.readexactly(size)
        except TimeoutError:
            raise silence(within_s) from None
        except (EOFError, OSError):
            raise self.failure or HungUp("the sandbox's agent hung up") from None
        except protocol.ProtocolError as error:
            raise broken(error) from None

    async def send(self, frame: bytes) -> None:
        try:
            if self.writer.is_closing():
                raise ConnectionResetError
            self.writer.write(frame)
            async with asyncio.timeout(REPLY_WITHIN_S):
                await self.writer.drain()
        except OSError:
            raise self.failure or GuestError("the sandbox's agent takes no input") from None

    def abort(self, failure: SpaceError | None = None) -> None:
        self.failure = failure
        self.writer.transport.abort()


def silence(lasted_s: float | None) -> GuestError:
    return GuestError(f"the sandbox's agent said nothing for {lasted_s} s")


def broken(how: object) -> GuestError:
    return GuestError(f"the sandbox's agent broke the protocol: {how}")


def out_of_turn() -> GuestError:
    return broken("a reply came out of turn")


def accepted(kind: FrameKind, payload: bytes) -> Message | OutputEvent:
    """Raises a refusal as an error."""
    try:
        reply = parse_reply(kind, payload)
    except protocol.ProtocolError as error:
        raise broken(error) from None
    if not isinstance(reply, RefusalReply):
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
