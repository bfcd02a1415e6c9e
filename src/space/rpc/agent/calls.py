"""One call to a guest's agent. Every length has a cap, and every silence a deadline."""

import asyncio
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable
from typing import Self, SupportsIndex, TypeVar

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
from space.rpc.agent.replies import (
    DetailedEntry,
    ErrorReply,
    FileEntry,
    KeepAlive,
    Message,
    Ok,
    OutputEvent,
    parse_reply,
)
from space.rpc.agent.timeouts import GuestTimeouts
from space.rpc.cluster.tunnel import TunnelledConnection

T = TypeVar("T")

REPLY_TIMEOUT_S = 60
BUSY_TIMEOUT_S = 3600
_MAX_GATHERED_BYTES = 32 * 1024 * 1024
_HEARTBEAT = protocol.encode_message({"type": "heartbeat"})

# Only these codes pass: a guest must not be able to tell a caller that, say, its API key is wrong.
REPLY_ERRORS = (InvalidRequest, NotFound, Conflict, RateLimited, Forbidden, FailedPrecondition)
_ERRORS: dict[str, type[SpaceError]] = {kind.code: kind for kind in REPLY_ERRORS}


class Interrupted(ServiceUnavailable):
    """The sandbox was paused, saved or rolled back. Its processes can be attached to again once it runs."""


class Disconnected(GuestError):
    """The connection closed for no known reason."""


class Refused(Exception):
    """The agent serves no more calls on a kept connection, and has done none of this one."""


class AgentTooOld(FailedPrecondition):
    """The agent does not support the call, and has done none of it."""


class CallStream(ABC):
    """A call's replies and data, over whatever carries its frames."""

    _timeouts: GuestTimeouts
    _received_bytes = 0

    @abstractmethod
    async def read_frame(self, timeout_s: float | None) -> tuple[FrameKind, bytes]: ...

    @abstractmethod
    async def send(self, frame: bytes) -> None: ...

    async def receive(self, timeout_s: float | None = REPLY_TIMEOUT_S) -> Message | OutputEvent:
        kind, payload = await self.read_frame(timeout_s)
        self._received_bytes += len(payload)
        return _parse_or_raise(kind, payload)

    async def expect(self, kind: type[T]) -> T:
        return _require_type(await self.receive(), kind)

    async def wait_for(self, kind: type[T], timeout_s: float | None = BUSY_TIMEOUT_S) -> T:
        """Returns the next reply that is not a heartbeat."""
        try:
            async with asyncio.timeout(timeout_s):
                return _require_type(await self._skip_heartbeats(REPLY_TIMEOUT_S), kind)
        except TimeoutError:
            raise GuestError(f"timed out: the sandbox's agent did not finish within {timeout_s} s") from None

    async def gather(self, kind: type[T], max_count: int) -> list[T]:
        """Collects replies of one type until an Ok. Their total size is capped, since the guest picks it."""
        gathered: list[T] = []
        reply, limit = await self.wait_for(object), self._received_bytes + _MAX_GATHERED_BYTES
        try:
            async with self._timeouts.after(REPLY_TIMEOUT_S):
                while not isinstance(reply, Ok):
                    if not isinstance(reply, kind) or len(gathered) == max_count:
                        raise unexpected_reply()
                    if self._received_bytes > limit:
                        raise GuestError(f"the list exceeds {_MAX_GATHERED_BYTES} bytes")
                    gathered.append(reply)
                    reply = await self.receive()
        except TimeoutError:
            raise GuestError("timed out: the sandbox's agent did not finish its list") from None
        return gathered

    async def upload(self, parts: AsyncIterable[bytes], kind: type[T]) -> T:
        """Uploads at the sender's pace, however slow. If `parts` raises, the guest never gets an EOF."""
        reply = asyncio.ensure_future(self._skip_heartbeats(None))
        try:
            async for part in parts:
                if reply.done():
                    break
                for start in range(0, len(part), MAX_DATA_BYTES):
                    data = memoryview(part)[start : start + MAX_DATA_BYTES]
                    await self.send(HEADER.pack(FrameKind.DATA, len(data)) + data)
            else:
                await self.send(HEADER.pack(FrameKind.DATA, 0))
            if not (await asyncio.wait([reply], timeout=BUSY_TIMEOUT_S))[0]:
                raise timeout_error(BUSY_TIMEOUT_S)
            return _require_type(reply.result(), kind)
        finally:
            reply.cancel()
            await asyncio.gather(reply, return_exceptions=True)

    async def download(self) -> AsyncIterator[bytes]:
        """Downloads at the reader's pace, however slow. It ends only with the guest's Ok."""
        while True:
            kind, payload = await self.read_frame(REPLY_TIMEOUT_S)
            if kind is not FrameKind.DATA or not payload:
                _require_type(_parse_or_raise(kind, payload), Ok)
                return
            yield payload
            await asyncio.sleep(0)  # Reading what is buffered never yields to other requests.

    async def _skip_heartbeats(self, timeout_s: float | None) -> Message | OutputEvent:
        while isinstance(reply := await self.receive(timeout_s), KeepAlive):  # noqa: ASYNC110
            await asyncio.sleep(0.01)  # Rare from an honest agent.
        return reply


class CountingReader(asyncio.StreamReader):
    """Tells whether anything has arrived beyond the frames that were read."""

    received_bytes = 0
    on_input: Callable[[], None] | None = None
    """Called when data arrives, or the connection ends."""

    def feed_data(self, data: Iterable[SupportsIndex]) -> None:
        assert isinstance(data, bytes)
        self.received_bytes += len(data)
        super().feed_data(data)
        self._report()

    def feed_eof(self) -> None:
        super().feed_eof()
        self._report()

    def set_exception(self, exc: Exception) -> None:
        super().set_exception(exc)
        self._report()

    def _report(self) -> None:
        if self.on_input:
            self.on_input()


class CallConnection(CallStream):
    """A call over one connection, which may then take another."""

    def __init__(self, reader: CountingReader, writer: asyncio.StreamWriter, timeouts: GuestTimeouts) -> None:
        self.reader = reader
        self.writer = writer
        self._timeouts = timeouts
        self.failure: SpaceError | None = None
        """Why the call was aborted, if it was."""
        self.may_be_kept = False
        self.takes_heartbeats = False
        """Whether a heartbeat may come between any two of the call's remaining replies."""
        self._on_close: Callable[[], None] = lambda: None
        self._read_bytes = 0
        self._last_kind: FrameKind | None = None
        self._may_be_refused = False
        self._first_frame: tuple[FrameKind, bytes] | None = None

    @classmethod
    async def over(cls, connected: socket.socket, timeouts: GuestTimeouts | None = None) -> Self:
        """Does what `asyncio.open_connection` does, with another reader."""
        loop, reader = asyncio.get_running_loop(), CountingReader(MAX_DATA_BYTES // 2)
        tunnel = connected if isinstance(connected, TunnelledConnection) else None
        try:
            transport, stream = await loop.create_connection(
                lambda: asyncio.StreamReaderProtocol(reader), sock=connected
            )
        except BaseException:
            if tunnel is not None:
                tunnel.is_released.set()
            raise
        call = cls(reader, asyncio.StreamWriter(transport, stream, reader, loop), timeouts or GuestTimeouts())
        if tunnel is not None:
            tunnel.on_broken, call._on_close = call.abort, tunnel.is_released.set
        return call

    @property
    def is_reusable(self) -> bool:
        """Whether the agent has ended the call, and sent nothing since."""
        return (
            self.may_be_kept
            and self._last_kind is FrameKind.LAST
            and self._read_bytes == self.reader.received_bytes
            and not (self.writer.is_closing() or self.reader.at_eof())
        )

    def begin_next_call(self) -> None:
        self._last_kind, self._may_be_refused, self.takes_heartbeats = None, True, False

    def add_heartbeat(self) -> None:
        """Stands in for a frozen guest, so that a client who follows the call does not give up."""
        is_between_frames = self._read_bytes == self.reader.received_bytes
        if self.takes_heartbeats and is_between_frames and not self.reader.at_eof():
            self.reader.feed_data(_HEARTBEAT)

    async def wait_accepted(self) -> None:
        """Raises Refused now, if it is to be raised at all."""
        if self._may_be_refused:
            self._first_frame = await self.read_frame(REPLY_TIMEOUT_S)

    async def read_frame(self, timeout_s: float | None, max_data_bytes: int = 0) -> tuple[FrameKind, bytes]:
        if frame := self._first_frame:
            self._first_frame = None
            return frame
        try:
            async with self._timeouts.after(timeout_s):
                kind, size = await protocol.read_header(self.reader, MAX_REPLY_BYTES, max_data_bytes)
                payload = await self.reader.readexactly(size)
        except TimeoutError:
            raise timeout_error(timeout_s) from None
        except (EOFError, OSError):
            raise self.failure or Disconnected("the sandbox's agent hung up") from None
        except protocol.ProtocolError as error:
            raise protocol_error(error) from None
        if kind is FrameKind.REFUSAL and self._may_be_refused:
            raise Refused
        self._read_bytes += HEADER.size + size
        self._last_kind, self._may_be_refused = kind, False
        return kind, payload

    async def send(self, frame: bytes) -> None:
        self.may_be_kept = False  # The agent may end the call without having read this.
        try:
            if self.writer.is_closing():
                raise ConnectionResetError
            self.writer.write(frame)
            async with self._timeouts.after(REPLY_TIMEOUT_S):
                await self.writer.drain()
        except OSError:
            raise self.failure or GuestError("the sandbox's agent takes no input") from None

    def abort(self, failure: SpaceError | None = None) -> None:
        self.failure = failure
        self.writer.transport.abort()

    def close(self) -> None:
        self.abort()
        self._on_close()


def timeout_error(timeout_s: float | None) -> GuestError:
    return GuestError(f"timed out: the sandbox's agent said nothing for {timeout_s} s")


def protocol_error(how: object) -> GuestError:
    return GuestError(f"the sandbox's agent broke the protocol: {how}")


def unexpected_reply() -> GuestError:
    return protocol_error("a reply came out of turn")


def _parse_or_raise(kind: FrameKind, payload: bytes) -> Message | OutputEvent:
    """Parses a frame, and raises an error reply as the matching exception."""
    try:
        reply = parse_reply(kind, payload)
    except protocol.ProtocolError as error:
        raise protocol_error(error) from None
    if not isinstance(reply, ErrorReply):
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
    raise _ERRORS.get(reply.code, GuestError)(printable(reply.message), **details)


def require_details(entry: FileEntry | None) -> DetailedEntry:
    """Checks the reply to a file call that was made `with_details`."""
    return _require_type(entry, DetailedEntry)


def _require_type(reply: object, kind: type[T]) -> T:
    if not isinstance(reply, kind):
        raise unexpected_reply()
    return reply
