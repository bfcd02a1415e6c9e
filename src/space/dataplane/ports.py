"""Authenticates HTTP to a guest's port: at the port's own origin, or through a session on the API's."""

import json
import re
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn
from urllib.parse import unquote_to_bytes, urlsplit

from starlette.requests import ClientDisconnect, HTTPConnection
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from space.control.records.sandboxes import SandboxRecord
from space.control.services.guests import GuestService
from space.control.services.ports import PortService
from space.control.services.sessions import SessionService
from space.dataplane import header_filters, tokens, tunnels
from space.dataplane.disconnect import abort_response
from space.dataplane.proxy import Headers, ProxyExchange
from space.model.credentials import Credential
from space.model.errors import GuestError, InvalidRequest, SpaceError
from space.model.ids import UUID_PATTERN, IdKind, parse_session_id
from space.tasks import first_of

COOKIE = QUERY_KEY = header_filters.COOKIE

_PROXY_PATH = re.compile(rb"(?:/api)?/v1/sessions/([^/]+)/proxy(/.*)?")


@dataclass(frozen=True)
class _ProxyTarget:
    sandbox: SandboxRecord
    port: int
    target: bytes
    headers: Headers
    filter_headers: Callable[[Headers], Headers]
    wait_revoked: Callable[[], Coroutine[Any, Any, NoReturn]]


class PortsApp:
    """An ASGI application of its own. A request that it handles never reaches the API's routes."""

    def __init__(
        self, guests: GuestService, sessions: SessionService, ports: PortService, ports_url: str | None
    ) -> None:
        self._guests = guests
        self._sessions = sessions
        self._ports = ports
        self._base = urlsplit(ports_url) if ports_url else None
        domain = re.escape(self._base.hostname or "" if self._base else "localhost")
        self._host = re.compile(rf"([0-9]{{1,5}})-({UUID_PATTERN})\.{domain}\.?(:[0-9]*)?", re.IGNORECASE)

    def url_of(self, sandbox_id: str, port: int, request: HTTPConnection) -> str:
        label = f"{port}-{sandbox_id.partition('_')[2]}"
        if self._base:
            return f"{self._base.scheme}://{label}.{self._base.netloc}"
        api_port = re.search(r":[0-9]{1,5}$", request.headers.get("host", ""))
        return f"{request.scope['scheme']}://{label}.localhost{api_port[0] if api_port else ''}"

    def handles(self, scope: Scope) -> bool:
        return bool(self._origin(scope) or _PROXY_PATH.fullmatch(scope["raw_path"]))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = ProxyExchange(scope, receive, send)

        async def forward(proxied: _ProxyTarget) -> None:
            async with tunnels.open_tunnel(self._guests, proxied.sandbox, proxied.port) as tunnel:
                await exchange.run(tunnel, proxied.target, proxied.headers, proxied.filter_headers)

        with suppress(ClientDisconnect):
            try:
                request, origin = HTTPConnection(scope), self._origin(scope)
                proxied = await (self._at_origin(request, *origin) if origin else self._by_session(request))
                if isinstance(proxied, Response):
                    await proxied(scope, receive, send)
                else:
                    await first_of(forward(proxied), proxied.wait_revoked())
            except SpaceError as error:
                await (
                    abort_response(scope, receive)
                    if exchange.has_started
                    else _error_response(error)(scope, receive, send)
                )

    def _origin(self, scope: Scope) -> tuple[str, int] | None:
        host = next((value for name, value in scope["headers"] if name == b"host"), b"")
        match = self._host.fullmatch(host.decode("latin-1").strip())
        return (f"{IdKind.SANDBOX}_{match[2].lower()}", int(match[1])) if match else None

    async def _at_origin(
        self, request: HTTPConnection, sandbox_id: str, port: int
    ) -> _ProxyTarget | Response:
        bearer = tokens.bearer(request) or ""
        in_header = request.headers.get("x-space-token") or (
            bearer if Credential.PORT_TOKEN.matches(bearer) else None
        )
        in_url = request.query_params.get(QUERY_KEY)
        token = in_header or in_url or (request.cookies.get(COOKIE) if is_same_origin(request) else None)
        sandbox = await self._ports.authenticate(sandbox_id, port, token)
        target = _target(request.scope["raw_path"], request.scope["query_string"])
        if in_url and Credential.PORT_TOKEN.matches(in_url) and _is_navigation(request):
            # The page's own scripts could read it in the address.
            redirect = Response(
                status_code=303, headers={"location": "/" + target.decode("latin-1").lstrip("/\\")}
            )
            is_secure = (self._base.scheme if self._base else request.scope["scheme"]) == "https"
            redirect.set_cookie(COOKIE, in_url, httponly=True, samesite="lax", secure=is_secure)
            return redirect
        headers = header_filters.without_credentials(request.scope["headers"])
        wait_revoked = partial(self._ports.wait_revoked, sandbox_id, port, token)
        return _ProxyTarget(sandbox, port, target, headers, header_filters.confine_cookies, wait_revoked)

    async def _by_session(self, request: HTTPConnection) -> _ProxyTarget:
        match = _PROXY_PATH.fullmatch(request.scope["raw_path"])
        assert match
        session_id = parse_session_id(match[1].decode("latin-1"))
        session, sandbox, principal = await self._sessions.authenticate(tokens.required(request), session_id)
        if not session.tunnel:
            raise InvalidRequest("only a port's session has a proxy")
        port = session.tunnel.port
        kept = [(name, value) for name, value in request.scope["headers"] if name not in (b"host", b"cookie")]
        return _ProxyTarget(
            sandbox=sandbox,
            port=port,
            target=_target(match[2] or b"/", request.scope["query_string"]),
            headers=[(b"host", b"localhost:%d" % port), *header_filters.without_credentials(kept)],
            filter_headers=header_filters.sandbox_response,
            wait_revoked=partial(self._sessions.wait_revoked, session.id, principal),
        )


def _is_navigation(request: HTTPConnection) -> bool:
    accepts_pages = "text/html" in request.headers.get("accept", "")
    is_page = request.headers.get("sec-fetch-dest", "document" if accepts_pages else "") == "document"
    return request.scope["method"] == "GET" and is_page


def is_same_origin(request: HTTPConnection) -> bool:
    """Refuses requests from another sandbox's page. To a browser, sandboxes share a site, and so cookies."""
    origin, site = request.headers.get("origin"), request.headers.get("sec-fetch-site", "none")
    if origin is not None:
        return origin.partition("://")[2].lower() == request.headers["host"].lower()
    return site in ("none", "same-origin") or _is_navigation(request)


def _target(path: bytes, query: bytes) -> bytes:
    kept = b"&".join(
        part for part in query.split(b"&") if unquote_to_bytes(part.partition(b"=")[0]) != QUERY_KEY.encode()
    )
    return path + b"?" + kept if kept else path


def _error_response(error: SpaceError) -> Response:
    """`X-Space-Error` distinguishes this from a guest's replies, which cannot have that header."""
    is_upstream = isinstance(error, GuestError) or error.details.get("resource") == "port"
    body = {name: value for name, value in error.to_json().items() if value != []}
    body |= {"code": GuestError.code, "retryable": True} if is_upstream else {}
    headers = {
        "x-space-error": body["code"],
        "x-content-type-options": "nosniff",
        "cache-control": "no-store",
    }
    return Response(
        json.dumps({"error": body}), 502 if is_upstream else error.status, headers, "application/json"
    )
