"""The only code that differs between the blocking SDK and the asyncio one."""

import asyncio
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from typing import Any, Protocol, TypeVar
from urllib.parse import urlsplit

import httpx

from space.client.address import ServerAddress
from space.client.sockets import AsyncSocket, BlockingSocket, Socket
from space.tasks import in_background

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    status: int
    read: Callable[[], Awaitable[bytes]]
    """Returns the next part of the body, or b"" at its end."""
    close: Callable[[], Awaitable[None]]
    headers: Mapping[str, str]


class Transport(Protocol):
    async def send(self, request: httpx.Request) -> Reply: ...

    async def connect(self, url: str, token: str) -> Socket: ...

    def body(self, parts: Iterable[bytes]) -> Iterable[bytes] | AsyncIterable[bytes]:
        """Adapts `parts` to a request's body. Producing a part may block."""

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], Awaitable[None]]:
        """Runs `work` concurrently, and returns a function that waits for it."""

    def lock(self) -> AbstractAsyncContextManager[object]: ...

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...


class BlockingTransport:
    def __init__(self, address: ServerAddress) -> None:
        self._options = _options(address)
        self._client = httpx.Client(**self._options)
        self._hung_up: deque[tuple[httpx.Response, Iterator[bytes]]] = deque()

    async def send(self, request: httpx.Request) -> Reply:
        self._release()
        response = self._client.send(request, stream=True)
        parts = response.iter_bytes()

        async def read() -> bytes:
            return next(parts, b"")

        hang_up = weakref.finalize(read, self._hang_up, response, parts)

        async def close() -> None:
            hang_up()

        return Reply(response.status_code, read, close, response.headers)

    async def connect(self, url: str, token: str) -> Socket:
        return BlockingSocket(url, token, self._options["trust_env"])

    def body(self, parts: Iterable[bytes]) -> Iterable[bytes]:
        return iter(parts)

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], Awaitable[None]]:
        done = in_background(lambda: finish(work))

        async def wait() -> None:
            done.result()

        return wait

    def lock(self) -> AbstractAsyncContextManager[object]:
        return _ThreadLock()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def close(self) -> None:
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

    async def send(self, request: httpx.Request) -> Reply:
        if self._client.is_closed:  # A deleted sandbox must still be able to say that it is gone.
            self._client = httpx.AsyncClient(**self._options)
        response = await self._client.send(request, stream=True)
        parts = response.aiter_bytes()
        return Reply(response.status_code, lambda: anext(parts, b""), response.aclose, response.headers)

    async def connect(self, url: str, token: str) -> Socket:
        return await AsyncSocket.open(url, token, self._options["trust_env"])

    async def body(self, parts: Iterable[bytes]) -> AsyncIterator[bytes]:
        remaining = iter(parts)
        while (part := await asyncio.to_thread(next, remaining, None)) is not None:
            yield part

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], Awaitable[None]]:
        task = asyncio.ensure_future(work)
        task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Its caller may have left.
        return lambda: task

    def lock(self) -> AbstractAsyncContextManager[object]:
        return asyncio.Lock()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self._client.aclose()


class _ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


def finish(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends, in any thread, even inside another event loop."""
    try:
        work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    work.close()
    raise RuntimeError("a coroutine suspended on a blocking transport")


def _options(address: ServerAddress) -> dict[str, Any]:
    urls = [urlsplit(url) for url in (address.url, address.data_plane_url)]
    return {
        # Loading certificates takes longer than creating a sandbox, and plain HTTP has none to verify.
        "verify": any(url.scheme == "https" for url in urls) and httpx.create_ssl_context(),
        # A proxy must not be handed the key of a server on this machine.
        "trust_env": not _is_this_machine(urls[0].hostname or ""),
        # Each stream holds a connection, so any limit would let streams block the calls that end them.
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=30),
    }


def _is_this_machine(host: str) -> bool:
    try:
        family = socket.AF_INET if ip_address(host).version == 4 else socket.AF_INET6
        with socket.socket(family) as probe:
            probe.bind((host, 0))
    except (ValueError, OSError):
        return f".{host}".endswith(".localhost")
    return True
