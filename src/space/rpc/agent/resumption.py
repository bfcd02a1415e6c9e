"""A file call that continues on a new connection after a save. See `space.guest.fs.resumption`."""

import asyncio
import secrets
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Self

from space.guest.protocol import MAX_DATA_BYTES, FrameKind, Message, ProtocolError, encode_empty
from space.guest.replay import WINDOW_BYTES, Replay, decode_count, frame_cost
from space.model.errors import GuestError, SpaceError
from space.rpc.agent.calls import (
    BUSY_TIMEOUT_S,
    REPLY_TIMEOUT_S,
    CallConnection,
    CallStream,
    Disconnected,
    Interrupted,
    Refused,
    protocol_error,
    timeout_error,
)
from space.rpc.agent.timeouts import GuestTimeouts

# More than an agent that minds the window can have sent.
_MAX_UNREAD_BYTES = WINDOW_BYTES + frame_cost(MAX_DATA_BYTES)
# A save may be announced after it cuts the connection. More cuts than this are real hang-ups.
_MAX_UNEXPLAINED_CUTS = 8


class ResumableCall(CallStream):
    """Reads the connection in its own task, so that it resumes at once however slow its caller is."""

    def __init__(
        self,
        request: Message,
        send_request: Callable[[Message], AbstractAsyncContextManager[CallConnection]],
        is_running: Callable[[], Awaitable[bool]],
        timeouts: GuestTimeouts | None = None,
    ) -> None:
        self._request = request | {"call_id": secrets.token_hex(8)}
        self._send_request = send_request
        self._is_running = is_running
        self._timeouts = timeouts or GuestTimeouts()
        self._replay = Replay()
        self._can_resume = False
        """Whether the agent has acknowledged anything. One of version 1 never does."""
        self._connection: CallConnection | None = None
        self._unread: deque[tuple[FrameKind, bytes]] = deque()
        self._unread_bytes = 0
        self._changed = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._reading = asyncio.ensure_future(self._read())
        self._reading.add_done_callback(lambda _: self._notify())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._reading.cancel()
        await asyncio.gather(self._reading, return_exceptions=True)

    async def read_frame(self, timeout_s: float | None) -> tuple[FrameKind, bytes]:
        await self._wait(lambda: bool(self._unread), timeout_s)
        kind, payload = self._unread.popleft()
        self._unread_bytes -= frame_cost(len(payload))
        if self._replay.take(len(payload)) and self._can_resume:
            self._write(self._replay.acknowledgement())
        self._notify()
        return kind, payload

    async def send(self, frame: bytes) -> None:
        if not self._can_resume and self._connection:
            await self._connection.send(frame)
            return
        await self._wait(lambda: self._can_resume and self._replay.has_room, REPLY_TIMEOUT_S)
        self._replay.keep(frame)
        self._write(frame)

    async def _read(self) -> None:
        cut: SpaceError | None = None
        unexplained_cuts = 0
        while True:
            try:
                await self._read_connection(cut)
                return
            except Refused:
                pass
            except ProtocolError as error:
                raise protocol_error(error) from None
            except _CannotResume:
                assert cut
                raise cut from None
            except Interrupted as error:
                if not await self._is_running():
                    raise
                cut = error
            except Disconnected as error:
                if not self._can_resume or (unexplained_cuts := unexplained_cuts + 1) > _MAX_UNEXPLAINED_CUTS:
                    raise
                cut = error

    async def _read_connection(self, cut: SpaceError | None) -> None:
        taken = self._replay.taken
        # The agent may start an unknown call only if it cannot have run: a save came before any reply.
        resume = {"version": 2, "taken": taken, "may_begin": not (self._can_resume or taken or self._unread)}
        async with self._send_request(self._request | resume if cut else self._request) as connection:
            try:
                if cut:
                    await self._resume(connection)
                else:
                    self._connection = connection
                self._notify()
                await self._read_frames(connection, taken)
            finally:
                self._connection = None
                self._notify()

    async def _resume(self, connection: CallConnection) -> None:
        kind, payload = await connection.read_frame(BUSY_TIMEOUT_S)  # The guest's helper may be busy.
        if kind is not FrameKind.ACK:
            raise _CannotResume
        self._replay.forget(decode_count(payload))
        self._can_resume, self._connection = True, connection
        for frame in (self._replay.acknowledgement(), *self._replay.unacknowledged):
            self._write(frame)

    async def _read_frames(self, connection: CallConnection, number: int) -> None:
        """The agent resends the frames after `number`, so the first few may be duplicates."""
        while True:
            kind, payload = await connection.read_frame(None, MAX_DATA_BYTES)
            if kind is FrameKind.ACK:
                before = len(self._replay.unacknowledged)
                self._replay.forget(decode_count(payload))
                if self._can_resume and len(self._replay.unacknowledged) == before:
                    raise ProtocolError("an acknowledgement says nothing new")
                self._can_resume = True
            elif (number := number + 1) > self._replay.taken + len(self._unread):
                while self._unread_bytes > _MAX_UNREAD_BYTES:
                    await self._changed.wait()
                self._unread.append((kind, payload))
                self._unread_bytes += frame_cost(len(payload))
            self._notify()
            if kind is FrameKind.LAST:
                self._write(encode_empty(FrameKind.LAST))
                return

    async def _wait(self, is_ready: Callable[[], bool], timeout_s: float | None) -> None:
        """The timeout does not run between two connections."""
        while not is_ready():
            if self._reading.done():
                raise self._reading.exception() or GuestError("the call has ended")
            with suppress(TimeoutError):
                async with self._timeouts.after(timeout_s if self._connection else None):
                    await self._changed.wait()
                    continue
            raise timeout_error(timeout_s)

    def _write(self, frame: bytes | bytearray) -> None:
        """The window bounds what piles up. What is lost is sent again over the next connection."""
        if self._connection and not self._connection.writer.is_closing():
            self._connection.writer.write(frame)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()


class _CannotResume(Exception):
    """The agent cannot resume the call: it is too old, or the call has ended there."""
