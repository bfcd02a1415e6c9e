"""WebSockets for the two transports. The library is imported on first use, since most programs need none."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Protocol

from space.model.errors import ServiceUnavailable
from space.model.limits import MAX_SOCKET_MESSAGE_BYTES

if TYPE_CHECKING:
    from ssl import SSLContext


class Unsent(ServiceUnavailable):
    """The connection had ended before the message, so it can be sent again."""


class Socket(Protocol):
    async def send(self, message: str | bytes) -> None: ...

    async def receive(self) -> str | bytes: ...

    async def close(self) -> None: ...


class BlockingSocket:
    def __init__(self, url: str, token: str, may_use_proxy: bool, tls: "SSLContext | None") -> None:
        from websockets.sync.client import connect

        from space.client.blocking_websocket import Connection

        self._stack = ExitStack()
        with _translate_errors():
            self._connection = self._stack.enter_context(
                connect(url, create_connection=Connection, **_options(url, token, may_use_proxy, tls))
            )

    async def send(self, message: str | bytes) -> None:
        _require_open(self._connection)
        with _translate_errors():
            self._connection.send(message)

    async def receive(self) -> str | bytes:
        with _translate_errors():
            message: str | bytes = self._connection.recv()
        return message

    async def close(self) -> None:
        self._stack.close()


class AsyncSocket:
    def __init__(self, connection: Any) -> None:
        self._connection = connection

    @classmethod
    async def open(cls, url: str, token: str, may_use_proxy: bool, tls: "SSLContext | None") -> "AsyncSocket":
        from websockets.asyncio.client import connect

        with _translate_errors():
            return cls(await connect(url, **_options(url, token, may_use_proxy, tls)))

    async def send(self, message: str | bytes) -> None:
        _require_open(self._connection)
        with _translate_errors():
            await self._connection.send(message)

    async def receive(self) -> str | bytes:
        with _translate_errors():
            message: str | bytes = await self._connection.recv()
        return message

    async def close(self) -> None:
        await self._connection.close()


def _options(url: str, token: str, may_use_proxy: bool, tls: "SSLContext | None") -> dict[str, Any]:
    return {
        # The authorities that requests trust. Python's own default has none on some systems, such as macOS.
        **({"ssl": tls} if tls and url.startswith("wss:") else {}),
        "additional_headers": {"Authorization": f"Bearer {token}"},
        "proxy": may_use_proxy or None,
        "compression": None,
        "max_size": MAX_SOCKET_MESSAGE_BYTES,
        # A server whose guest is not reading answers no ping, and is not gone.
        "ping_timeout": None,
        "open_timeout": 60,
        "close_timeout": 1,
    }


def _require_open(connection: Any) -> None:
    if connection.state.name != "OPEN":
        raise Unsent("the connection to Space has ended")


@contextmanager
def _translate_errors() -> Iterator[None]:
    from websockets.exceptions import WebSocketException

    try:
        yield
    except (OSError, WebSocketException) as error:
        raise ServiceUnavailable(
            f"the WebSocket to Space broke: {str(error) or type(error).__name__}"
        ) from error
