"""Requests through httpx: all of the asyncio SDK's, and the blocking SDK's if a proxy is set."""

import asyncio
import os
import socket
import weakref
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager, suppress
from typing import Any, TypeVar

import anyio
import httpx

from space.client.address import ServerAddress
from space.client.sockets import AsyncSocket, Socket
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
from space.model.errors import InvalidRequest, SpaceError
from space.model.text import is_unicode

T = TypeVar("T")

_ACQUIRE_GRACE_S = 30
"""How long a cancelled call waits to learn what it has started."""
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_TIMEOUT = httpx.Timeout(SILENCE_TIMEOUT_S, connect=CONNECT_TIMEOUT_S).as_dict()
_NEVER_SENT = (httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout)


class HttpxPool:
    def __init__(self, address: ServerAddress) -> None:
        self._client = httpx.Client(**_options(address))
        self._hung_up: deque[tuple[httpx.Response, Iterator[bytes]]] = deque()

    def send(self, request: Request) -> Reply:
        self._release()
        with _translate_errors():
            response = self._client.send(_converted(request, iter), stream=True)
        parts = response.iter_bytes()

        async def read() -> bytes:
            with _translate_errors():
                return next(parts, b"")

        hang_up = weakref.finalize(read, self._hang_up, response, parts)

        async def close() -> None:
            hang_up()

        return Reply(response.status_code, read, close, response.headers)

    def close(self) -> None:
        self._release()
        self._client.close()

    def _hang_up(self, response: httpx.Response, parts: Iterator[bytes]) -> None:
        """The garbage collector may get here while this thread holds the lock of httpx's pool.

        Closing the response takes that lock, and so does dropping its iterator, so both wait for `_release`.
        """
        if not response.is_closed:
            # Closed too: a server that waits for room in its buffer would not notice a shutdown.
            with (
                suppress(OSError, KeyError),
                response.extensions["network_stream"].get_extra_info("socket") as connection,
            ):
                connection.shutdown(socket.SHUT_RDWR)
            self._hung_up.append((response, parts))

    def _release(self) -> None:
        with suppress(IndexError):
            while True:
                self._hung_up.popleft()[0].close()


class AsyncTransport:
    def __init__(self, address: ServerAddress) -> None:
        self._options = _options(address)
        self._client = httpx.AsyncClient(**self._options)

    async def send(self, request: Request) -> Reply:
        if self._client.is_closed:  # A deleted sandbox must still be able to say that it is gone.
            self._client = httpx.AsyncClient(**self._options)
        with _translate_errors():
            response = await self._client.send(_converted(request, _in_threads), stream=True)
        parts = response.aiter_bytes()

        async def read() -> bytes:
            with _translate_errors():
                return await anext(parts, b"")

        return Reply(response.status_code, read, response.aclose, response.headers)

    async def connect(self, url: str, token: str) -> Socket:
        return await AsyncSocket.open(url, token, self._options["trust_env"], self._options["verify"] or None)

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], Awaitable[None]]:
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Its caller may have left.
        return lambda: task

    def shield(self) -> AbstractContextManager[object]:
        return anyio.CancelScope(shield=True)

    async def acquire(self, work: Coroutine[Any, Any, T], release: Callable[[T], Awaitable[None]]) -> T:
        task = asyncio.ensure_future(work)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            with self.shield(), suppress(SpaceError, TimeoutError):
                await release(await asyncio.wait_for(task, _ACQUIRE_GRACE_S))
            raise

    def lock(self) -> AbstractAsyncContextManager[object]:
        return asyncio.Lock()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self._client.aclose()


def _converted(
    request: Request, adapt: Callable[[Iterable[bytes]], Iterable[bytes] | AsyncIterable[bytes]]
) -> httpx.Request:
    method, url, headers, body = request
    content = body if body is None or isinstance(body, bytes) else adapt(body)
    return httpx.Request(method, url, headers=headers, content=content, extensions={"timeout": _TIMEOUT})


async def _in_threads(parts: Iterable[bytes]) -> AsyncIterator[bytes]:
    remaining = iter(parts)
    while (part := await asyncio.to_thread(next, remaining, None)) is not None:
        yield part


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        kind = NeverSent if isinstance(error, _NEVER_SENT) else ConnectionFailed
        raise kind(str(error) or type(error).__name__) from error


def _options(address: ServerAddress) -> dict[str, Any]:
    for name, value in os.environ.items() if address.may_use_proxy() else ():
        if name.lower() in _PROXY_VARIABLES and not is_unicode(value):
            raise InvalidRequest(f"{name} is not UTF-8 text")
    return {
        "verify": address.tls_context() or False,
        "trust_env": address.may_use_proxy(),
        "limits": httpx.Limits(
            max_connections=None, max_keepalive_connections=MAX_IDLE_CONNECTIONS, keepalive_expiry=MAX_IDLE_S
        ),
    }
