"""Requests, retries and errors."""

import json
import os
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import fields
from datetime import datetime
from typing import Any, TypeVar

from space.client.address import ServerAddress
from space.client.sockets import Socket
from space.client.transport import ConnectionFailed, NeverSent, Reply, Request, Transport
from space.client.urls import quoted
from space.model.errors import (
    QUEUED,
    GuestError,
    NotFound,
    NotReady,
    RateLimited,
    ServiceUnavailable,
    SpaceError,
)

T = TypeVar("T")

_RETRY_AFTER_S = (0.1, 0.5, 1.5)

MAX_OUTAGE_S = 60


class Http:
    def __init__(self, address: ServerAddress, transport: Transport) -> None:
        self.address = address
        self.transport = transport

    async def call(
        self,
        method: str,
        path: str,
        body: object = None,
        headers: dict[str, str] | None = None,
        *,
        retry: bool = True,
    ) -> Any:
        reply = await self.open(method, self.address.url + path, body, headers, retry=retry)
        return await read_json(reply)

    async def delete(
        self, path: str, means_not_found: Callable[[SpaceError], bool] = lambda _: False
    ) -> None:
        """For routes with no idempotency key. `means_not_found` recognizes their other NotFound errors."""
        may_be_done = False

        async def attempt() -> None:
            nonlocal may_be_done
            try:
                await self.call("DELETE", path, retry=False)
            except ServiceUnavailable as error:
                # A 503 counts too: it may come from a proxy, or after the commit.
                may_be_done |= not isinstance(error.__cause__, NeverSent)
                raise
            except SpaceError as error:
                if not (may_be_done and (isinstance(error, NotFound) or means_not_found(error))):
                    raise

        await self._with_retries(attempt, retry=True)

    async def open(
        self,
        method: str,
        url: str,
        body: object = None,
        headers: dict[str, str] | None = None,
        *,
        retry: bool = True,
    ) -> Reply:
        """Returns a successful reply, whose body the caller reads and closes."""
        headers = dict(headers or {})
        if body is not None:
            headers["Content-Type"] = "application/json"
        content = None if body is None else json.dumps(body).encode()
        return await self._with_retries(lambda: self._attempt(method, url, headers, lambda: content), retry)

    async def send(
        self, method: str, url: str, body: Callable[[], bytes | Iterable[bytes]], *, retry: bool = True
    ) -> Any:
        """Sends bytes, or streams parts. `body` makes them anew for each attempt, if `retry`."""
        headers = {"Content-Type": "application/octet-stream"}
        reply = await self._with_retries(
            lambda: self._attempt(method, url, headers, body, can_repeat_parts=retry), retry
        )
        return await read_json(reply)

    async def events(self, attach: dict[str, Any], headers: dict[str, str] | None = None) -> Reply:
        headers = {"Authorization": f"Bearer {attach['token']}", **(headers or {})}
        return await self.open("GET", self._on_data_plane(attach["events_url"]), headers=headers)

    async def socket(self, attach: dict[str, Any], query: str = "") -> Socket:
        url = self._on_data_plane(attach["url"]).replace("http", "ws", 1)
        return await self.transport.connect(url + query, attach["token"])

    def _unreachable(self, error: ConnectionFailed) -> ServiceUnavailable:
        return ServiceUnavailable(f"cannot reach Space at {self.address.url}: {error}")

    def _on_data_plane(self, url: str) -> str:
        return self.address.data_plane_url + url if url.startswith("/") else url

    async def _with_retries(self, attempt: Callable[[], Awaitable[T]], retry: bool) -> T:
        for pause_s in _RETRY_AFTER_S if retry else ():
            try:
                return await attempt()
            except ServiceUnavailable:
                await self.transport.sleep(pause_s)
            except RateLimited as error:
                if "retry_after" not in error.details:  # Waiting may not help, and some work may be done.
                    raise
                import random  # Here, since few programs meet a rate limit.

                await self.transport.sleep(int(error.details["retry_after"]) + pause_s * random.random())
        return await attempt()

    async def _attempt(
        self,
        method: str,
        url: str,
        headers: dict[str, str],
        body: Callable[[], bytes | Iterable[bytes] | None],
        *,
        can_repeat_parts: bool = False,
    ) -> Reply:
        """Asks again while the sandbox waits for room: the call did nothing, and that wait is limited."""
        while True:
            content = body()
            try:
                return await self._exchange(method, url, headers, content)
            except ServiceUnavailable as error:
                can_repeat = can_repeat_parts or isinstance(content, bytes | None)
                if error.details.get("reason") != QUEUED or not can_repeat:
                    raise

    async def _exchange(
        self, method: str, url: str, headers: dict[str, str], content: bytes | Iterable[bytes] | None
    ) -> Reply:
        headers = {"Authorization": f"Bearer {self.address.api_key}", **headers}
        try:
            received = await self.transport.send(Request(method, url, headers, content))
        except ConnectionFailed as failure:
            raise self._unreachable(failure) from failure

        async def read() -> bytes:
            try:
                return await received.read()
            except ConnectionFailed as failure:
                raise self._unreachable(failure) from failure

        reply = Reply(received.status, read, received.close, received.headers)
        if 200 <= reply.status < 300:
            return reply
        try:
            body = await read_json(reply)
            error = error_from(body.get("error", body))
        except (ValueError, LookupError, TypeError, AttributeError):
            kind = ServiceUnavailable if reply.status in (502, 503, 504) else SpaceError
            error = kind(f"{self.address.url} answered {reply.status}, and not in Space's words")
        raise error


async def read_json(reply: Reply) -> Any:
    body = bytearray()
    try:
        while part := await reply.read():
            body += part
    finally:
        await reply.close()
    return json.loads(body)


def error_from(body: dict[str, Any]) -> SpaceError:
    """Builds the error in a response's envelope or in an error frame."""
    error = SpaceError.from_json(body | {"code": body.get("cause", body["code"])})
    # The management routes report both as this, so that callers have one kind to catch.
    return (
        ServiceUnavailable(error.message, **error.details)
        if isinstance(error, GuestError | NotReady)
        else error
    )


def segment(name: str) -> str:
    """Quotes a name for a path. A slash or a dot segment would reach another route, not be refused."""
    return quoted(name.replace("/", " ") if name.strip(".") else "-")


def once() -> dict[str, str]:
    """Returns headers that make a request safe to retry."""
    return {"Idempotency-Key": os.urandom(16).hex()}


def fields_of(kind: type[Any], body: dict[str, Any], *times: str) -> dict[str, Any]:
    """Picks a dataclass's fields from a response. `times` names the timestamps to parse, unless null."""
    parsed = {name: body[name] and datetime.fromisoformat(body[name]) for name in times}
    return {each.name: body[each.name] for each in fields(kind)} | parsed
