"""Blocking HTTP/1.1 over kept connections, straight to the server. httptools parses the replies.

Nothing here takes a lock, because the garbage collector can close an abandoned reply at any moment.
"""

import select
import socket
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import SplitResult, quote, urlsplit

import httptools

from space.client.transport import (
    CONNECT_TIMEOUT_S,
    MAX_IDLE_CONNECTIONS,
    MAX_IDLE_S,
    SILENCE_TIMEOUT_S,
    ConnectionFailed,
    NeverSent,
    Reply,
    Request,
)
from space.model.limits import MAX_HEAD_BYTES

if TYPE_CHECKING:
    from ssl import SSLContext

_READ_BYTES = 256 * 1024
# Up to this size, copying a body behind its head costs less than another packet.
_JOINED_BYTES = 64 * 1024
_SAFE_IN_TARGET = "!$%&'()*+,/:;=?@[]"


class ConnectionPool:
    """Threads may share it."""

    def __init__(self, tls: "SSLContext | None") -> None:
        self._tls = tls
        self._idle: dict[tuple[str, str], deque[_Connection]] = {}
        self._all: weakref.WeakSet[_Connection] = weakref.WeakSet()
        self._is_closed = False

    def send(self, request: Request) -> Reply:
        if self._is_closed:
            raise RuntimeError("the client has been closed")
        url = urlsplit(request.url)
        head = _head(request, url)
        idle = self._idle.setdefault((url.scheme, url.netloc), deque())
        exchange = _Exchange(_take(idle) or self._connect(url), partial(_keep, idle))
        try:
            exchange.start(head, request.body)
        except BaseException:
            exchange.close()
            raise

        async def read() -> bytes:
            return exchange.read()

        hang_up = weakref.finalize(read, exchange.close)

        async def close() -> None:
            hang_up()

        return Reply(exchange.status, read, close, exchange.headers)

    def close(self) -> None:
        """Also ends the replies that are being read."""
        self._is_closed = True
        with suppress(KeyError):
            while True:
                self._all.pop().close()

    def _connect(self, url: SplitResult) -> "_Connection":
        has_tls = url.scheme == "https"
        if has_tls and not self._tls:
            raise NeverSent(f"{url.netloc} needs TLS, and the server's URL is plain HTTP")
        try:
            opened = socket.create_connection(
                (url.hostname, url.port or (443 if has_tls else 80)), CONNECT_TIMEOUT_S
            )
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if has_tls and self._tls:
                opened = self._tls.wrap_socket(opened, server_hostname=url.hostname)
        except (OSError, UnicodeError) as error:  # The second is for a host name with an empty label.
            raise NeverSent(str(error)) from error
        opened.settimeout(SILENCE_TIMEOUT_S)
        self._all.add(connection := _Connection(opened))
        return connection


class _Connection:
    def __init__(self, opened: socket.socket) -> None:
        self.idle_since = 0.0
        self._socket = opened
        self._buffer = memoryview(bytearray(_READ_BYTES))
        self._is_closed = False

    def is_usable(self) -> bool:
        """An idle connection has something to read only if the server has hung up."""
        if self._is_closed or time.monotonic() - self.idle_since > MAX_IDLE_S:
            return False
        if not hasattr(select, "poll"):  # Windows. Elsewhere, `select` fails on descriptors above 1023.
            return not select.select([self._socket], [], [], 0)[0]
        (poller := select.poll()).register(self._socket, select.POLLIN)
        return not poller.poll(0)

    def send(self, data: bytes) -> bool:
        """Returns False if the server has hung up. It may have said why, so its reply is still read."""
        rest = memoryview(data).cast("B")
        try:
            while rest:  # Not `sendall`, whose timeout is for all of the data.
                rest = rest[self._socket.send(rest) :]
        except TimeoutError as error:
            raise ConnectionFailed("the server takes no more of the request") from error
        except OSError:
            return False
        return True

    def receive(self) -> memoryview:
        try:
            size = self._socket.recv_into(self._buffer)
        except OSError as error:
            raise ConnectionFailed(str(error)) from error
        if self._is_closed:  # By another thread. After that, a TLS socket no longer decrypts.
            raise ConnectionFailed("the connection was closed")
        return self._buffer[:size]

    def close(self) -> None:
        self._is_closed = True
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # Which wakes a thread that is reading.
        self._socket.close()


class _Exchange:
    """One request and its reply. The methods named `on_` are the parser's callbacks."""

    def __init__(self, connection: _Connection, keep: Callable[[_Connection], None]) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self._connection = connection
        self._owned = [connection]
        """Whoever pops it keeps it or closes it, so that two threads cannot do one each."""
        self._keep = keep
        self._parts: deque[bytes] = deque()
        self._is_complete = False
        self._is_reusable = False
        self.on_body = self._parts.append
        self._parser = httptools.HttpResponseParser(self)

    def start(self, head: bytes, body: bytes | Iterable[bytes] | None) -> None:
        """Sends the request, and waits for the head of the reply."""
        self._is_reusable = all(map(self._connection.send, _packets(head, body)))
        received_bytes = 0
        while not self.status:
            if received_bytes > MAX_HEAD_BYTES:
                raise ConnectionFailed(f"the reply's headers exceed {MAX_HEAD_BYTES} bytes")
            received_bytes += self._receive()

    def read(self) -> bytes:
        while not self._parts and not self._is_complete:
            self._receive()
        return self._parts.popleft() if self._parts else b""

    def close(self) -> None:
        with suppress(IndexError):
            self._owned.pop().close()

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise ConnectionFailed("the server sent two replies to one request")
        self.headers.clear()  # Those of an interim reply.

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1").rstrip(" \t")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
            self._is_reusable &= self._parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self._is_complete = bool(self.status)

    def _receive(self) -> int:
        if data := self._connection.receive():
            self._parse(data)
        elif self.status and self.headers.keys().isdisjoint(("content-length", "transfer-encoding")):
            self._is_complete = True  # Such a body ends with its connection.
        else:
            raise ConnectionFailed("the server hung up before the end of its reply")
        if self._is_complete and self._is_reusable:
            with suppress(IndexError):
                self._keep(self._owned.pop())
        elif self._is_complete:
            self.close()
        return len(data)

    def _parse(self, data: memoryview) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserCallbackError as error:
            raise error.__context__ or error from None  # Which may be a KeyboardInterrupt.
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise ConnectionFailed(f"the reply is not HTTP: {error}") from None


def _take(idle: deque[_Connection]) -> _Connection | None:
    with suppress(IndexError):
        while not (connection := idle.pop()).is_usable():
            connection.close()
        return connection
    return None


def _keep(idle: deque[_Connection], connection: _Connection) -> None:
    connection.idle_since = now = time.monotonic()
    idle.append(connection)
    with suppress(IndexError):
        while len(idle) > MAX_IDLE_CONNECTIONS or now - idle[0].idle_since > MAX_IDLE_S:
            idle.popleft().close()


def _head(request: Request, url: SplitResult) -> bytes:
    target = quote(f"{url.path or '/'}?{url.query}".removesuffix("?"), _SAFE_IN_TARGET)
    lines = [f"{request.method} {target} HTTP/1.1", f"Host: {url.netloc.rpartition('@')[2]}"]
    lines += (f"{name}: {value}" for name, value in request.headers.items())
    if not isinstance(request.body, bytes | None):
        lines.append("Transfer-Encoding: chunked")
    elif request.body is not None or request.method in ("POST", "PUT", "PATCH"):
        lines.append(f"Content-Length: {len(request.body or b'')}")
    if not ((text := "".join(lines)).isascii() and text.isprintable()):
        raise NeverSent("a header holds characters that HTTP does not allow")
    return "\r\n".join([*lines, "", ""]).encode()


def _packets(head: bytes, body: bytes | Iterable[bytes] | None) -> Iterable[bytes]:
    if body is None or isinstance(body, bytes):
        yield from _joined(head, body or b"", b"")
        return
    yield head
    for part in body:
        if size := memoryview(part).nbytes:  # An empty chunk would end the body.
            yield from _joined(b"%x\r\n" % size, part, b"\r\n")
    yield b"0\r\n\r\n"


def _joined(before: bytes, data: bytes, after: bytes) -> list[bytes]:
    return [before + data + after] if len(data) <= _JOINED_BYTES else [before, data, after]
