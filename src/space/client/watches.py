"""The SDK's watches on files."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, Self

from space.client.http import MAX_OUTAGE_S, Http, error_from, once
from space.client.sandboxes import path_of
from space.client.sse import Events
from space.client.streams import AsyncStream, Stream
from space.model.errors import ServiceUnavailable


@dataclass(frozen=True)
class FileEvent:
    kind: Literal["created", "modified", "removed", "renamed", "chmod", "missed"]
    """`renamed` has the old name, and `created` then the new. After `missed`, look at the files anew."""
    path: str


class AsyncWatch(AsyncStream[FileEvent]):
    def __init__(self, http: Http, sandbox_id: str, request: dict[str, Any]) -> None:
        self._http = http
        self._path = f"{path_of(sandbox_id)}/file-watch-sessions"
        self._request = request

    async def open(self) -> Self:
        attach = (await self._http.call("POST", self._path, self._request, once()))["attach"]
        self._events = Events(await self._http.events(attach))
        return self

    async def next(self) -> FileEvent | None:
        """Returns the next event, or None once the watch is closed or its path has been removed."""
        missed = FileEvent("missed", self._request["path"])
        while self._events:
            event = None
            with suppress(ServiceUnavailable):
                event = await self._events.next()
            if event and event["type"] == "file_event":
                return FileEvent(event["kind"], event["path"])
            if event and event["type"] == "resync_required":
                return missed
            if not event and self._events:
                await self._reopen()
                return missed
            if event and event["type"] in ("error", "closed"):
                await self.close()
                if event["type"] == "error":
                    raise error_from(event)
        return None

    async def _reopen(self) -> None:
        await self.close()
        deadline = time.monotonic() + MAX_OUTAGE_S
        while not self._events:
            try:
                await self.open()
            except ServiceUnavailable:
                if time.monotonic() > deadline:
                    raise


class Watch(Stream[FileEvent]):
    """Changes to files. As a context manager, it hangs up on the way out."""
