"""What a transport does: the only work that differs between the blocking SDK and the asyncio one."""

from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

from space.client.sockets import Socket

T = TypeVar("T")

CONNECT_TIMEOUT_S = 10
# The server sends a keep-alive every 15 s, and waits at most a minute for a guest.
SILENCE_TIMEOUT_S = 100
# Only idle connections are limited: each stream holds one, and must not block the calls that end it.
MAX_IDLE_CONNECTIONS = 64
MAX_IDLE_S = 30


class ConnectionFailed(Exception):
    """The connection broke or fell silent, or what came over it was not HTTP."""


class NeverSent(ConnectionFailed):
    """No connection could be made, so the server has seen nothing of the request."""


class Request(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str]
    body: bytes | Iterable[bytes] | None
    """Producing a part may block."""


class Reply(NamedTuple):
    status: int
    read: Callable[[], Awaitable[bytes]]
    """Returns the next part of the body, or b"" at its end."""
    close: Callable[[], Awaitable[None]]
    headers: Mapping[str, str]
    """By name in lower case."""


class Transport(Protocol):
    async def send(self, request: Request) -> Reply:
        """It and the reply's `read` raise ConnectionFailed."""

    async def connect(self, url: str, token: str) -> Socket: ...

    def spawn(self, work: Coroutine[Any, Any, None]) -> Callable[[], Awaitable[None]]:
        """Runs `work` concurrently, and returns a function that waits for it."""

    def shield(self) -> AbstractContextManager[object]:
        """Surrounds the clean-up after a cancellation, which one of anyio's scopes would cancel too."""

    async def acquire(self, work: Coroutine[Any, Any, T], release: Callable[[T], Awaitable[None]]) -> T:
        """Returns the result of `work`. If the caller is cancelled first, `release` gets that result."""

    def lock(self) -> AbstractAsyncContextManager[object]: ...

    async def sleep(self, seconds: float) -> None: ...

    async def close(self) -> None: ...


def finish(work: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that never suspends, in any thread, even inside another event loop."""
    try:
        work.send(None)
    except StopIteration as done:
        result: T = done.value
        return result
    work.close()
    raise RuntimeError("a coroutine suspended on a blocking transport")
