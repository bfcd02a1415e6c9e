"""Imports a list of images, several at once."""

import time
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from space.client.http import MAX_OUTAGE_S, Http, error_from, once
from space.model import limits
from space.model.errors import (
    Forbidden,
    InvalidRequest,
    RateLimited,
    ServiceUnavailable,
    SpaceError,
    Unauthorized,
)

DEFAULT_PARALLEL = 8

_ROUTE = "/v1/templates:import"
_POLL_EVERY_S = 0.25


@dataclass(frozen=True)
class ImageImport:
    image: str
    """As it was given."""
    state: Literal["waiting", "importing", "imported", "present", "failed"] = "waiting"
    """`present` means that it had been imported before."""
    digest: str | None = None
    """The template's digest."""
    build_id: str | None = None
    error: str | None = None
    template: str | None = None
    """The image's full name, for `templates.get`."""


OnImport = Callable[[ImageImport], object]
"""Is called when an import starts, and when it ends."""


class ImportList:
    """It polls instead of following each log, so the blocking SDK needs no threads and can be interrupted."""

    def __init__(self, http: Http, images: Iterable[str], body: dict[str, Any], on_change: OnImport) -> None:
        if isinstance(images, str):
            raise InvalidRequest("images must be a list of names, not one string")
        self._imports = {image: ImageImport(image) for image in images}
        if len(self._imports) > limits.MAX_IMPORT_LIST:
            raise InvalidRequest(f"a list can have at most {limits.MAX_IMPORT_LIST} images")
        self._http = http
        self._body = body
        self._on_change = on_change
        self._waiting = deque(self._imports)
        self._running: dict[str, dict[str, Any]] = {}
        self._unanswered: dict[str, dict[str, str]] = {}
        """By image, the idempotency key of a request that may have started a build."""

    async def run(self, parallel: int) -> list[ImageImport]:
        if not 1 <= parallel <= limits.MAX_IMPORTS_UNDER_WAY:
            raise InvalidRequest(f"parallel must be from 1 to {limits.MAX_IMPORTS_UNDER_WAY}")
        deadline = 0.0
        try:
            while True:
                try:
                    await self._advance(parallel)
                    deadline = time.monotonic() + MAX_OUTAGE_S
                except ServiceUnavailable:
                    if time.monotonic() > deadline:
                        raise
                if not self._waiting and not self._running:
                    return list(self._imports.values())
                await self._http.transport.sleep(_POLL_EVERY_S)
        except BaseException:
            with self._http.transport.shield():
                await self._cancel()
            raise

    async def _advance(self, parallel: int) -> None:
        with suppress(RateLimited):  # The organization's other imports or requests go first.
            for image in list(self._running):
                await self._poll(image)
            while self._waiting and len(self._running) < parallel:
                await self._start(self._waiting[0])
                self._waiting.popleft()

    async def _start(self, image: str) -> None:
        try:
            accepted = await self._request(image)
        except (Forbidden, RateLimited, ServiceUnavailable, Unauthorized):
            raise
        except SpaceError as error:
            del self._unanswered[image]
            self._update(image, state="failed", error=error.message)
            return
        if accepted["digest"]:
            self._update(image, state="present", digest=accepted["digest"], template=accepted["template"])
        else:
            self._update(
                image, state="importing", build_id=accepted["build_id"], template=accepted["template"]
            )

    async def _request(self, image: str, *, retry: bool = True) -> dict[str, Any]:
        key = self._unanswered.setdefault(image, once())
        body = self._body | {"image": image}
        accepted: dict[str, Any] = await self._http.call("POST", _ROUTE, body, key, retry=retry)
        if accepted["build_id"]:
            self._running[image] = accepted
        del self._unanswered[image]
        return accepted

    async def _poll(self, image: str) -> None:
        build = await self._http.call("GET", f"/v1/template-builds/{self._running[image]['build_id']}")
        if build["completed_at"]:
            del self._running[image]
            if build["error"]:
                self._update(image, state="failed", error=error_from(build["error"]).message)
            else:
                self._update(image, state="imported", digest=build["digest"])

    async def _cancel(self) -> None:
        """Cancels the imports that this list started, and not those that it joined."""
        for image in list(self._unanswered):
            with suppress(SpaceError):  # Only a replay can tell which build is ours.
                await self._request(image, retry=False)
        for accepted in self._running.values():
            if not accepted["is_shared"]:
                with suppress(SpaceError):
                    path = f"/v1/template-builds/{accepted['build_id']}:cancel"
                    await self._http.call("POST", path, retry=False)

    def _update(self, image: str, **changes: Any) -> None:
        self._imports[image] = replace(self._imports[image], **changes)
        self._on_change(self._imports[image])
