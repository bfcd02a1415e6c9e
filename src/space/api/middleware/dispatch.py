"""Sends each request to the native API, E2B's API or a port proxy, after giving it an id and a body limit."""

import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from space.api.e2b.app import E2b
from space.api.middleware.body_limits import limit_body
from space.api.middleware.metrics import measure_request
from space.api.middleware.revocation import ActiveRequests
from space.dataplane.ports import PortsApp
from space.model import limits
from space.model.ids import uuid7
from space.model.limits import MAX_BODY_BYTES

_VERB_AFTER_SLASH = re.compile(
    r"(/v1/sandboxes/[^/]+(?:/(?:background-)?processes/[^/]+|/ports/[^/]+|/files)?"
    r"|/v1/(?:volumes|template-builds|nodes)/[^/]+)"
    r"/(attach|kill|signal|pause|suspend|wake|resume|restore|stop|start|fork|checkpoint|rollback|set_timeout"
    r"|read_lines|glob|grep|edit"
    r"|open|close|release|cancel|stat|list|read|write|write_batch|mkdir|remove|rename|move|cordon|uncordon|drain)"
)
_STREAMED = re.compile(r"/v1/sandboxes/[^/]+/files(/archive|/sync)?|/v1/template-uploads")
# Base64 makes four bytes of three.
_LARGER_LIMITS = {
    ":write": MAX_BODY_BYTES + limits.MAX_INLINE_FILE_BYTES * 4 // 3,
    ":write_batch": MAX_BODY_BYTES + limits.MAX_BATCH_FILE_BYTES * 4 // 3,
}


class Dispatcher:
    def __init__(self, app: ASGIApp, ports: PortsApp, e2b: E2b, active_requests: ActiveRequests) -> None:
        self.active_requests = active_requests
        self._app = app
        self._e2b = e2b
        self._proxies = (ports, e2b.traffic)

    def is_proxied(self, scope: Scope) -> bool:
        return any(proxy.handles(scope) for proxy in self._proxies)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            with measure_request(scope, send, _request_id(Headers(scope=scope))) as measured_send:
                await self._app(scope, receive, measured_send)
            return
        with self.active_requests.tracking(scope):
            await self._route(scope, receive, send)

    async def _route(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._e2b.addresses.take_key_from_path(scope)
        for proxy in self._proxies:
            if proxy.handles(scope):
                with measure_request(scope, send, None, is_proxied=True) as measured_send:
                    await proxy(scope, receive, measured_send)
                return
        headers = Headers(scope=scope)
        request_id = _request_id(headers)
        scope.setdefault("state", {})["request_id"] = request_id
        scope["path"] = _canonical_path(scope["path"])

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                added = [(b"x-request-id", request_id.encode()), (b"x-content-type-options", b"nosniff")]
                message["headers"] = [*message.get("headers", ()), *added]
            await send(message)

        e2b_app = self._e2b.app_for(scope)
        if max_bytes := (self._e2b.max_body_bytes if e2b_app else _max_body_bytes)(scope["path"]):
            declared_bytes = int(headers.get("content-length", 0))
            # The values in a Connect stream are counted as each message is unwrapped.
            counts_values = not self._e2b.is_connect_stream(scope["path"], headers)
            receive = limit_body(receive, declared_bytes, max_bytes, counts_values=counts_values)
        with measure_request(scope, send_with_id, request_id) as measured_send:
            await (e2b_app or self._app)(scope, receive, measured_send)


def _request_id(headers: Headers) -> str:
    offered = headers.get("x-request-id") or headers.get("x-correlation-id") or ""
    return offered if re.fullmatch("[ -~]{1,256}", offered) else str(uuid7())


def _max_body_bytes(path: str) -> int | None:
    return None if _STREAMED.fullmatch(path) else _LARGER_LIMITS.get(path[path.rfind(":") :], MAX_BODY_BYTES)


def _canonical_path(path: str) -> str:
    if path.startswith("/api/v1/"):
        path = path.removeprefix("/api")
    match = _VERB_AFTER_SLASH.fullmatch(path)
    return f"{match[1]}:{match[2]}" if match else path
