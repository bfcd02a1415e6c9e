"""The only code that differs between the synchronous SDK and the asynchronous one.

All logic is written once, as coroutines. Over a BlockingTransport they never suspend, so `finish`
runs them without an event loop, in any thread, even inside another loop.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar
from urllib.parse import urlsplit

import httpx

from space.client.address import Address

T = TypeVar("T")


@dataclass(frozen=True)
class Reply:
    status: int
    read: Callable[[], Awaitable[bytes]]
    """The next part of the body, or nothing at its end."""
    close: Callable[[], Awaitable[None]]
    headers: Mapping[str, str] = field(default_factory=dict)


class Transport(Protocol):
    async def send(self, request: httpx.Request) -> Reply: ...

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...


class BlockingTransport:
    def __init__(self, address: Address) -> None:
        self._client = httpx.Client(**_options(address))

    async def send(self, request: httpx.Request) -> Reply:
        response = self._client.send(request, stream=True)
        parts = response.iter_bytes()

        async def read() -> bytes:
            return next(parts, b"")

        async def close() -> None:
            response.close()

        return Reply(response.status_code, read, close, response.headers)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def close(self) -> None:
        self._client.close()


class AsyncTransport:
    def __init__(self, address: Address) -> None:
        self._options = _options(address)
        self._client = httpx.AsyncClient(**self._options)

    async def send(self, request: httpx.Request) -> Reply:
        if self._client.is_closed:  # A deleted sandbox must still be able to say that it is gone.
            self._client = httpx.AsyncClient(**self._options)
        response = await self._client.send(request, stream=True)
        parts = response.aiter_bytes()
        return Reply(response.status_code, lambda: anext(parts, b""), response.aclose, response.headers)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def close(self) -> None:
        await self._client.aclose()


def finish(work: Coroutine[Any, Any, T]) -> T:
    try:
        work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    work.close()
    raise RuntimeError("a coroutine suspended on a blocking transport")


def _options(address: Address) -> dict[str, Any]:
    urls = [urlsplit(url) for url in (address.url, address.data_plane_url)]
    return {
        # Loading certificates takes longer than creating a sandbox, and plain HTTP has none to verify.
        "verify": any(url.scheme == "https" for url in urls),
        # A proxy must not be handed the key of a server on this machine.
        "trust_env": urls[0].hostname not in ("127.0.0.1", "localhost", "::1"),
        # Each stream holds a connection, so any limit would let streams block the calls that end them.
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=64, keepalive_expiry=30),
    }
