"""A pool of `http.client` connections, straight to the server.

Closing never waits for a lock, because the garbage collector can close an abandoned reply at any moment.
"""

import os
import select
import socket
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, IncompleteRead, RemoteDisconnected
from typing import TYPE_CHECKING, Any
from urllib.parse import SplitResult, quote, urlsplit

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

if TYPE_CHECKING:
    from ssl import SSLContext

_READ_BYTES = 256 * 1024
# Up to this size, copying a body behind its head costs less than another packet.
_JOINED_BYTES = 64 * 1024
_SAFE_IN_TARGET = "!$%&'()*+,/:;=?@[]"
_CUT_SHORT = "the server hung up before the end of its reply"


class ConnectionPool:
    """Threads may share it. A forked child opens its own connections, and leaves its parent's alone."""

    def __init__(self, tls: "SSLContext | None") -> None:
        self._tls = tls
        self._idle: dict[tuple[str, str], deque[_Connection]] = {}
        self._all: weakref.WeakSet[_Connection] = weakref.WeakSet()
        self._is_closed = False

    def send(self, request: Request) -> Reply:
        if self._is_closed:
            raise RuntimeError("the client has been closed")
        # Checked here, since the error of `http.client` would quote the value, which may be a key.
        if not ((text := "".join(request.headers.values())).isascii() and text.isprintable()):
            raise NeverSent("a header holds characters that HTTP does not allow")
        url = urlsplit(request.url)
        target = quote(f"{url.path or '/'}?{url.query}".removesuffix("?"), _SAFE_IN_TARGET)
        idle = self._idle.setdefault((url.scheme, url.netloc), deque())
        connection = _take(idle) or self._connect(url)
        response = connection.ask(request, target)
        body = _Body(connection, response, idle)

        async def read() -> bytes:
            return body.read()

        hang_up = weakref.finalize(read, body.close)

        async def close() -> None:
            hang_up()

        headers = {name.lower(): value.rstrip(" \t") for name, value in response.getheaders()}
        return Reply(response.status, read, close, headers)

    def close(self) -> None:
        """Also ends the replies that are being read."""
        self._is_closed = True
        with suppress(KeyError):
            while True:
                self._all.pop().hang_up()

    def _connect(self, url: SplitResult) -> "_Connection":
        has_tls = url.scheme == "https"
        if has_tls and not self._tls:
            raise NeverSent(f"{url.netloc} needs TLS, and the server's URL is plain HTTP")
        try:
            connection = _Connection(url, self._tls if has_tls else None)
        except (OSError, HTTPException, UnicodeError) as error:  # The last two are for a bad host name.
            raise NeverSent(str(error)) from error
        self._all.add(connection)
        return connection


class _SendFailed(Exception):
    """Unlike an OSError, it cannot have come from the file that is being uploaded."""


class _Connection(HTTPConnection):
    """Any thread may call `hang_up`. Any failure does so too."""

    def __init__(self, url: SplitResult, tls: "SSLContext | None") -> None:
        self.default_port = 443 if tls else 80
        super().__init__(url.hostname or "", url.port or self.default_port, CONNECT_TIMEOUT_S)
        self.connect()  # Which also turns off Nagle's algorithm.
        if tls:
            self.sock = tls.wrap_socket(self.sock, server_hostname=self.host)
        self.sock.settimeout(SILENCE_TIMEOUT_S)
        self.idle_since = 0.0
        self.is_reusable = True
        self._socket: socket.socket = self.sock  # `sock` is None while a connection's last reply is read.
        self._response: HTTPResponse | None = None
        self._pid = os.getpid()
        self._in_use = threading.Lock()
        self._has_hung_up = False
        self._held: bytes | None = None

    def is_usable(self) -> bool:
        """An idle connection has something to read only if the server has hung up."""
        if self._has_hung_up or self._pid != os.getpid() or time.monotonic() - self.idle_since > MAX_IDLE_S:
            return False
        if sys.platform == "win32":  # It has no `poll`. Elsewhere, `select` fails on descriptors above 1023.
            return not select.select([self._socket], [], [], 0)[0]
        (poller := select.poll()).register(self._socket, select.POLLIN)
        return not poller.poll(0)

    def ask(self, request: Request, target: str) -> HTTPResponse:
        """Sends the request, and waits for the head of the reply."""
        method, _, headers, body = request
        with self._using():
            try:
                if body is None or isinstance(body, bytes):
                    self._held = b"" if body and len(body) <= _JOINED_BYTES else None
                    self.request(method, target, body, headers)
                else:  # As bytes, since a chunk's size is taken from `len`.
                    self.request(method, target, (memoryview(part).cast("B") for part in body), headers)
            except _SendFailed:  # The server has hung up. It may have said why, so its reply is still read.
                self.is_reusable = False
            with _translate_errors():
                self._response = response = self.getresponse()
            # `http.client` skips only a 100. After another interim reply, the real one is still to come.
            self.is_reusable &= response.status >= 200 and not response.will_close
            return response

    def send(self, data: Any) -> None:
        """`request` calls it with the head, and then with each part of the body."""
        if self._held == b"":
            self._held = data
            return
        rest, self._held = memoryview(self._held + data if self._held else data), None
        try:
            while rest:  # Not `sendall`, whose timeout is for all of the data.
                rest = rest[self._socket.send(rest) :]
        except TimeoutError as error:
            raise ConnectionFailed("timed out: the server takes no more of the request") from error
        except OSError as error:
            raise _SendFailed from error

    def receive(self, response: HTTPResponse) -> bytes:
        with self._using(), _translate_errors():
            part = response.read1(_READ_BYTES)
            if not part and response.length:  # `read1` takes this for the end.
                raise ConnectionFailed(_CUT_SHORT)
            if response.length == 0:  # Early releases of Python 3.11 leave it open.
                response.close()
            return part

    def hang_up(self) -> None:
        self._has_hung_up = True
        if self._pid == os.getpid():  # A shutdown would reach the parent's copy too.
            with suppress(OSError):
                # It wakes a thread that is reading. An SSLSocket's own would first turn off encryption.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        # `http.client` is not thread-safe, so a thread that is using it does this on its way out.
        if self._in_use.acquire(blocking=False):
            try:
                self.close()
                if self._response:
                    self._response.close()
            finally:
                self._in_use.release()

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._in_use:
                self._require_open()
                yield
            self._require_open()  # Or a hang-up could pass for the end of a body that has no length.
        except BaseException:
            self.hang_up()
            raise

    def _require_open(self) -> None:
        if self._has_hung_up:
            raise ConnectionFailed("the connection was closed")


class _Body:
    """A reply's body. Its connection goes back to the pool once all of it has been read."""

    def __init__(self, connection: _Connection, response: HTTPResponse, idle: deque[_Connection]) -> None:
        self._connection = connection
        self._response = response
        self._idle = idle
        self._owned = [connection]
        """Whoever pops it keeps it or closes it, so that two threads cannot do one each."""
        self._is_complete = False
        # `http.client` takes a head that was cut short for a whole reply with no length and no body.
        self._needs_data = response.status < 300 and response.length is None and not response.chunked

    def read(self) -> bytes:
        if self._is_complete:
            return b""
        if part := self._connection.receive(self._response):
            self._needs_data = False
        elif self._needs_data:
            raise ConnectionFailed(_CUT_SHORT)
        if not part or self._response.length == 0:  # Not `isclosed`, which a hang-up also makes true.
            self._is_complete = True
            if self._connection.is_reusable:
                with suppress(IndexError):
                    _keep(self._idle, self._owned.pop())
            self.close()
        return part

    def close(self) -> None:
        with suppress(IndexError):
            self._owned.pop().hang_up()


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (RemoteDisconnected, IncompleteRead) as error:
        raise ConnectionFailed(_CUT_SHORT) from error
    except HTTPException as error:
        raise ConnectionFailed(f"the reply is not HTTP: {str(error)[:100]!r}") from error
    except OSError as error:
        raise ConnectionFailed(str(error)) from error


def _take(idle: deque[_Connection]) -> _Connection | None:
    with suppress(IndexError):
        while not (connection := idle.pop()).is_usable():
            connection.hang_up()
        return connection
    return None


def _keep(idle: deque[_Connection], connection: _Connection) -> None:
    connection.idle_since = now = time.monotonic()
    idle.append(connection)
    with suppress(IndexError):
        while len(idle) > MAX_IDLE_CONNECTIONS or now - idle[0].idle_since > MAX_IDLE_S:
            idle.popleft().hang_up()
