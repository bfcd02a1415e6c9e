"""A blocking connection to the host, for the helper that serves a file call."""

import io
import os
import socket
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from space.guest.protocol import HEADER, HEARTBEAT_S, MAX_DATA_BYTES, OK, FrameKind, Message, encode_message
from space.guest.replay import Frame, Replay, decode_count

_FLUSH_AT_BYTES = 256 * 1024
# Several fit in the window, so that the host takes one while the next is read.
_FILE_FRAME_BYTES = 512 * 1024
_MAX_NOTICE_BYTES = 32


class HostConnection(io.RawIOBase):
    """Reads return the host's data. A connection that is cut early raises, and never looks like EOF.

    With `control`, a socket to the agent, it can reconnect: see `space.guest.fs.resumption`. `content` is
    the host's data, if that came with the request.
    """

    def __init__(
        self, connection: socket.socket, control: socket.socket | None = None, content: bytes | None = None
    ) -> None:
        self._socket = connection
        self._control = control
        self._replay = Replay()
        # The first acknowledgement tells the host that this agent can resume a call.
        self._queued: list[Frame] = [self._replay.acknowledgement()] if control else []
        # It keeps its pages, as `_buffer` does, so only its first `_unsent_bytes` count.
        self._unsent, self._unsent_bytes = bytearray(), 0
        self._buffer = self._unread = memoryview(bytearray())
        self._content = content
        self._has_asked = self._has_ended = False
        self._is_kept = False

    def fileno(self) -> int:
        return self._socket.fileno()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._unread = self._unread or self._next_part()
        size = min(len(buffer), len(self._unread))
        buffer[:size], self._unread = self._unread[:size], self._unread[size:]
        return size

    def parts(self) -> Iterator[memoryview]:
        """Asks the host for its data. Each part is valid until the next."""
        if self._content is not None:
            yield memoryview(self._content)
            return
        self._has_asked = True
        self.reply(OK)
        while part := self._next_part():
            yield part

    def receive(self) -> memoryview | None:
        """Returns one frame's data, if any. Raises ConnectionError once the host has hung up for good."""
        try:
            kind, size = HEADER.unpack(self._read(HEADER.size))
            payload = self._read(size)
        except OSError:
            self._reconnect()
            return None
        if kind == FrameKind.ACK:
            self._replay.forget(decode_count(payload))
            return None
        if kind == FrameKind.LAST:
            self._is_kept = True
            return None
        if self._control and self._replay.take(size):
            self._queued.append(self._replay.acknowledgement())
            self._flush()
        return payload

    def reply(self, *messages: Message) -> None:
        self.queue(*messages)
        self._flush()

    def queue(self, *messages: Message) -> None:
        """Sends the messages with whatever follows, so that a small call's replies are one packet."""
        self._queue_unsent()
        self._queue(map(encode_message, messages))

    def reply_last(self, message: Message, keeps_connection: bool) -> None:
        """The connection is not kept while data may still be on its way."""
        is_uploading = self._has_asked and not self._has_ended
        self._queue_unsent()
        self._queue([encode_message(message, is_last=keeps_connection and not is_uploading)])
        self._flush()

    def send(self, data: bytes | memoryview) -> None:
        start, self._unsent_bytes = self._unsent_bytes, self._unsent_bytes + len(data)
        self._unsent[start : self._unsent_bytes] = data
        if self._unsent_bytes >= _FLUSH_AT_BYTES:
            self._queue_unsent()
            self._flush()

    def send_file(self, fd: int, offset: int, length: int) -> None:
        """Raises EOFError if the file has shrunk."""
        end = offset + length
        while offset < end:
            frame = bytearray(HEADER.size + min(end - offset, _FILE_FRAME_BYTES))
            if not (size := os.preadv(fd, [memoryview(frame)[HEADER.size :]], offset)):
                raise EOFError
            offset += size
            if size < _FLUSH_AT_BYTES:
                self.send(memoryview(frame)[HEADER.size :][:size])
            else:
                self._queue_unsent()
                self._flush()
                HEADER.pack_into(frame, 0, FrameKind.DATA, size)
                del frame[HEADER.size + size :]
                self._queue([frame])
                self._flush()

    @contextmanager
    def heartbeats(self) -> Iterator[None]:
        """Sends heartbeats during slow work, which must not use the connection itself."""
        done = threading.Event()

        def beat() -> None:
            with suppress(OSError):
                while not done.wait(HEARTBEAT_S):
                    self.reply({"type": "heartbeat"})

        (thread := threading.Thread(target=beat)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    def wait_end(self) -> bool:
        """Returns whether the host keeps the connection. Until it says, it may ask for replies again."""
        with suppress(ConnectionError):
            while not self._is_kept:
                self.receive()
        return self._is_kept

    def _next_part(self) -> memoryview:
        while not self._has_ended:
            if part := self.receive():
                return part
            self._has_ended = part is not None
        return self._buffer[:0]

    def _read(self, size: int) -> memoryview:
        # One buffer for all frames, since fresh pages cost a guest more than a copy does.
        if len(self._buffer) < size:
            self._buffer = memoryview(bytearray(size))
        rest = self._buffer[:size]
        while rest:
            if not (received := self._socket.recv_into(rest)):
                raise ConnectionAbortedError
            rest = rest[received:]
        return self._buffer[:size]

    def _queue_unsent(self) -> None:
        if end := self._unsent_bytes:
            starts = range(0, end, MAX_DATA_BYTES)
            parts = (self._unsent[start : min(start + MAX_DATA_BYTES, end)] for start in starts)
            self._queue(HEADER.pack(FrameKind.DATA, len(part)) + part for part in parts)
            self._unsent_bytes = 0

    def _queue(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            if self._control:
                if not self._replay.has_room:
                    self._flush()
                while not self._replay.has_room:
                    self.receive()  # No call sends this much while the host has data for it.
                self._replay.keep(frame)
            self._queued.append(frame)

    def _flush(self) -> None:
        queued, self._queued = self._queued, []
        try:
            if queued:
                self._socket.sendall(queued[0] if len(queued) == 1 else b"".join(queued))
        except OSError:
            self._reconnect()

    def _reconnect(self) -> None:
        while True:
            connection, count = self._wait_connection()
            os.dup2(connection, self.fileno(), inheritable=False)  # A watch polls that number.
            os.close(connection)
            self._socket.setblocking(True)
            self._replay.forget(count)
            with suppress(OSError):
                for frame in (self._replay.acknowledgement(), *self._replay.unacknowledged):
                    self._socket.sendall(frame)
                return

    def _wait_connection(self) -> tuple[int, int]:
        """Returns a new connection and the host's frame count. Waits only if a save has been announced."""
        is_announced = False
        with suppress(OSError):
            while self._control:
                self._control.setblocking(is_announced)
                notice, fds, _, _ = socket.recv_fds(self._control, _MAX_NOTICE_BYTES, 1)
                if fds:
                    return fds[0], int(notice)
                if not (is_announced := bool(notice)):
                    break
        raise ConnectionAbortedError
