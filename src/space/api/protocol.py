"""Bounds on a request's head. uvicorn sets none, and anyone can send one without a key."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from space.model.limits import HEAD_WITHIN_S, MAX_HEAD_BYTES

_STEP_BYTES = 16 * 1024


class BoundedProtocol(HttpToolsProtocol):
    _head_bytes = 0
    _head_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_head()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if not self.cycle or self.cycle.response_complete:
            self._await_head()
        # In steps, since one read may hold a small head and much of a large body.
        for start in range(0, len(data), _STEP_BYTES):
            step = data[start : start + _STEP_BYTES]
            self._head_bytes += len(step)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.send_400_response(f"The request's line and headers exceed {MAX_HEAD_BYTES} bytes.")
            if self.transport.is_closing():
                return
            super().data_received(step)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        self._stop_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def _await_head(self) -> None:
        self._head_timer = self._head_timer or self.loop.call_later(HEAD_WITHIN_S, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
