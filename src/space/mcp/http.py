"""Streamable HTTP, for whoever has the token."""

import hmac
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import uvicorn
from mcp.server import Server
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

MAX_IMAGE_BYTES = 600_000
"""The official client refuses an event of over 1 MiB, and base64 adds a third."""


@dataclass(frozen=True)
class HttpEndpoint:
    listener: socket.socket
    token: str = field(repr=False)
    names: Sequence[str]
    """Host names that clients may use, besides its address and loopback's names."""

    @property
    def host(self) -> str:
        address = self.listener.getsockname()[0]
        return f"[{address}]" if ":" in address else str(address)

    @property
    def port(self) -> int:
        return int(self.listener.getsockname()[1])


class _Uvicorn(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Installs no handlers: uvicorn's would end the process before the sandboxes are deleted."""
        yield


async def serve(server: Server[Any], endpoint: HttpEndpoint) -> None:
    own = ["localhost", "127.0.0.1", "[::1]", endpoint.host]
    security = TransportSecuritySettings(
        # With any port, since a tunnel or a proxy has its own.
        allowed_hosts=[name + port for name in (*own, *endpoint.names) for port in ("", ":*")],
        # Not with any port: other pages on this machine, a sandbox's among them, are foreign too.
        allowed_origins=[f"http://{name}:{endpoint.port}" for name in own],
    )
    config = uvicorn.Config(
        _require_token(server.streamable_http_app(transport_security=security), endpoint.token),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        # Longer than clients keep a connection, so that they do not send on one that is closing.
        timeout_keep_alive=75,
    )
    async with server.session_manager.run():
        await _Uvicorn(config).serve([endpoint.listener])


def _require_token(app: ASGIApp, token: str) -> ASGIApp:
    async def authenticated(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), token.encode()):
            await app(scope, receive, send)
        else:
            response = PlainTextResponse(
                "Send the token as a Bearer token.\n", 401, {"WWW-Authenticate": "Bearer"}
            )
            await response(scope, receive, send)

    return authenticated
