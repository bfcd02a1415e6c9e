"""The SDK's ports."""

import asyncio
import builtins
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

from space.client.blocking import Blocking, blocking
from space.client.forwarding import Forward, OnError, forwarding
from space.client.http import Http
from space.client.sandboxes import path_of
from space.tasks import in_background


@dataclass(frozen=True)
class Port:
    port: int
    url: str
    is_public: bool
    token: str | None = field(repr=False)
    """Set only in what `open` returns."""

    @property
    def headers(self) -> dict[str, str]:
        """The headers that a request to a private port needs."""
        return {"X-Space-Token": self.token} if self.token else {}

    @property
    def link(self) -> str:
        """A URL for a browser. Unless the port is public, it holds the token."""
        return self.url if self.is_public or not self.token else f"{self.url}/?space_token={self.token}"

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        return cls(body["port"], body["url"], body["visibility"] == "public", body["token"])


class AsyncPorts:
    def __init__(self, http: Http, sandbox_id: str) -> None:
        self._http = http
        self._sandbox_id = sandbox_id
        self._path = f"{path_of(sandbox_id)}/ports"

    async def open(self, port: int, *, public: bool = False) -> Port:
        """Gives a port a URL for HTTP and WebSockets, and one more token."""
        body = {"visibility": "public" if public else "private"}
        return Port.from_json(
            (await self._http.call("POST", f"{self._path}/{port:d}:open", body))["exposure"]
        )

    async def close(self, port: int) -> None:
        """Revokes a port's tokens and cuts its connections."""
        await self._http.call("POST", f"{self._path}/{port:d}:close")

    async def list(self) -> builtins.list[Port]:
        return [Port.from_json(each) for each in (await self._http.call("GET", self._path))["exposures"]]

    def forward(
        self, port: int, *, local_port: int = 0, host: str = "127.0.0.1", on_error: OnError | None = None
    ) -> AbstractAsyncContextManager[Forward]:
        return forwarding(self._http, self._sandbox_id, port, (host, local_port), on_error)


class Ports(Blocking[AsyncPorts]):
    """Reaches a server in the sandbox, even one that listens only on its localhost."""

    open = blocking(AsyncPorts.open)
    close = blocking(AsyncPorts.close)
    list = blocking(AsyncPorts.list)

    @contextmanager
    def forward(
        self, port: int, *, local_port: int = 0, host: str = "127.0.0.1", on_error: OnError | None = None
    ) -> Iterator[Forward]:
        """Listens on this machine, and carries each TCP connection there. It needs no `open`."""
        from space.client.httpx_transports import AsyncTransport

        listening: Future[tuple[Forward, Callable[[], object]]] = Future()

        async def serve() -> None:
            address = self._twin._http.address
            transport, loop, done = AsyncTransport(address), asyncio.get_running_loop(), asyncio.Event()
            try:
                ports = AsyncPorts(Http(address, transport), self._twin._sandbox_id)
                async with ports.forward(
                    port, local_port=local_port, host=host, on_error=on_error
                ) as forward:
                    listening.set_result((forward, lambda: loop.call_soon_threadsafe(done.set)))
                    await done.wait()
            except Exception as error:
                if listening.done():
                    raise
                listening.set_exception(error)
            finally:
                await transport.close()

        serving = in_background(lambda: asyncio.run(serve()))
        forward, stop = listening.result()
        try:
            yield forward
        finally:
            stop()
            serving.result()
