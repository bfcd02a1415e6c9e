"""Records a request's span and metrics. They name its route's template, and never its path or query."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from starlette.datastructures import Headers
from starlette.types import Message, Scope, Send

from space.api.routes.monitoring import PATHS as UNTRACED
from space.telemetry import metrics, tracing

_METHODS = ("GET", "POST", "PUT", "PATCH", "DELETE", "HEAD", "OPTIONS")
_STATUS_OF = {"websocket.accept": 101, "websocket.close": 403}
_TO_A_PORT = "(port)"
_NO_ROUTE = "(none)"


@contextmanager
def measure_request(
    scope: Scope, send: Send, request_id: str | None, *, is_proxied: bool = False
) -> Iterator[Send]:
    """Yields the `send` that the response must go through."""
    began, is_answered = time.perf_counter(), False
    method = requested if (requested := scope.get("method", "GET")) in _METHODS else "_OTHER"
    # Two would be joined, and are then not valid.
    carrier = {"request_id": request_id, "traceparent": ",".join(Headers(scope=scope).getlist("traceparent"))}

    def describe(status: int | None) -> str:
        route = _TO_A_PORT if is_proxied else _template(scope, status)
        span.name = f"{method} {route}"
        span.attributes |= {"http.request.method": method, "http.route": route, "url.scheme": scope["scheme"]}
        return route

    async def measured_send(message: Message) -> None:
        nonlocal is_answered
        if not is_answered and (status := message.get("status") or _STATUS_OF.get(message["type"])):
            is_answered, route = True, describe(status)
            span.attributes["http.response.status_code"] = status
            span.failure = str(status) if status >= 500 else None
            # A guest picks its own statuses.
            metrics.REQUESTS.labels(method, route, f"{status // 100}xx" if is_proxied else status).inc()
            metrics.REQUEST_TIME.labels(method, route).observe(time.perf_counter() - began)
        await send(message)

    with (
        tracing.resumed(carrier)
        if not is_proxied and scope["path"] in UNTRACED
        else tracing.entered(method, "server", carrier, may_be_root=True)
    ) as span:
        try:
            yield measured_send
        finally:
            if not is_answered:
                describe(None)


def _template(scope: Scope, status: int | None) -> str:
    """Returns the route's label. Anyone can try each method on each route, so a 405 has none."""
    return _NO_ROUTE if status == 405 else getattr(scope.get("route"), "path", _NO_ROUTE)
