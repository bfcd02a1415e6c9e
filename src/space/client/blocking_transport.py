"""The transport of the blocking SDK. None of its coroutines ever suspends."""

import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, TypeVar

from space.client.address import ServerAddress
from space.client.connections import ConnectionPool
from space.client.sockets import BlockingSocket, Socket
from space.client.transport import Reply, Request, finish

if TYPE_CHECKING:
    from space.client.httpx_transports import HttpxPool

T = TypeVar("T")


class BlockingTransport:
    def __init__(self, address: ServerAddress) -> None:
        self._may_use_proxy = address.may_use_proxy()
        self._tls = address.tls_context()
        self._pool: ConnectionPool | HttpxPool
        # httpx takes longer to import than a command takes to run, so it only does what the other cannot.
        if (self._may_use_proxy and _has_proxy()) or not (address.url + address.data_plane_url).isascii():
            from space.client import httpx_transports

            self._pool = httpx_transports.HttpxPool(address)
        else:
            self._pool = ConnectionPool(self._tls)

    async def send(self, request: Request) -> Reply:
        return self._pool.send(request)

    async def connect(self, url: str, token: str) -> Socket:
        return BlockingSocket(url, token, self._may_use_proxy, self._tls)

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], Awaitable[None]]:
        from space.tasks import in_background  # Here, since it imports asyncio.

        done = in_background(lambda: finish(work))

        async def wait() -> None:
            done.result()

        return wait

    def shield(self) -> AbstractContextManager[object]:
        return nullcontext()

    async def acquire(self, work: Coroutine[Any, Any, T], release: Callable[[T], Awaitable[None]]) -> T:
        return await work

    def lock(self) -> AbstractAsyncContextManager[object]:
        return _ThreadLock()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def close(self) -> None:
        self._pool.close()


class _ThreadLock:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    async def __aenter__(self) -> None:
        self._lock.acquire()

    async def __aexit__(self, *_: object) -> None:
        self._lock.release()


def _has_proxy() -> bool:
    """Looks where httpx does: in the environment, and on macOS and Windows in the system's settings."""
    from urllib.request import getproxies

    return not getproxies().keys().isdisjoint(("http", "https", "all"))
