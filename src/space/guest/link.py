"""The guest channel for a process that may block: an errand's."""

import io
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from space.guest.protocol import HEADER, HEARTBEAT_S, MAX_DATA_BYTES, Kind, Message, encode_message

_FLUSH_AT_BYTES = 256 * 1024


class Link(io.RawIOBase):
    """Reading gives the host's data. A connection that is cut before its end is an error, never an end."""

    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._unsent = bytearray()
        self._left_in_frame = 0
        self._has_ended = False

    def fileno(self) -> int:
        return self._socket.fileno()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._left_in_frame and not self._has_ended:
            header = b""
            while len(header) < HEADER.size:
                if not (part := self._socket.recv(HEADER.size - len(header))):
                    raise ConnectionAbortedError
                header += part
            self._left_in_frame = HEADER.unpack(header)[1]
            self._has_ended = not self._left_in_frame
        if self._has_ended:
            return 0
        if not (size := self._socket.recv_into(buffer, min(len(buffer), self._left_in_frame))):
            raise ConnectionAbortedError
        self._left_in_frame -= size
        return size

    def tell_host(self, *messages: Message) -> None:
        self._send_unsent()
        self._socket.sendall(b"".join(map(encode_message, messages)))

    def send(self, data: bytes | memoryview) -> None:
        self._unsent += data
        if len(self._unsent) >= _FLUSH_AT_BYTES:
            self._send_unsent()

    def send_file(self, fd: int, offset: int, length: int) -> None:
        """Raises EOFError if the file has shrunk."""
        end = offset + length
        # One buffer for all of it, since fresh pages cost a guest more than the copy does.
        frame = memoryview(bytearray(HEADER.size + min(length, MAX_DATA_BYTES)))
        while offset < end:
            if not (size := os.preadv(fd, [frame[HEADER.size :][: end - offset]], offset)):
                raise EOFError
            offset += size
            if size < _FLUSH_AT_BYTES:
                self.send(frame[HEADER.size :][:size])
            else:
                self._send_unsent()
                HEADER.pack_into(frame, 0, Kind.DATA, size)
                self._socket.sendall(frame[: HEADER.size + size])

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Sends heartbeats through work that has nothing to say."""
        done = threading.Event()

        def beat() -> None:
            with suppress(OSError):
                while not done.wait(HEARTBEAT_S):
                    self.tell_host({"type": "heartbeat"})

        (beating := threading.Thread(target=beat)).start()
        try:
            yield
        finally:
            done.set()
            beating.join()

    def wait_hang_up(self) -> None:
        """Closing with input unread would reset the connection, and the host might lose the last reply."""
        while self._socket.recv(MAX_DATA_BYTES):
            pass

    def _send_unsent(self) -> None:
        for start in range(0, len(self._unsent), MAX_DATA_BYTES):
            part = self._unsent[start : start + MAX_DATA_BYTES]
            self._socket.sendall(HEADER.pack(Kind.DATA, len(part)) + part)
        self._unsent.clear()
