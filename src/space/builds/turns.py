"""Makes a build wait while its organization runs as many as it may, on any API server.

A build waits in the API server that accepted it, since its registry logins are never stored.
"""

import asyncio
from collections import Counter
from contextlib import suppress
from uuid import UUID

from space.builds.log import BuildLog
from space.control.loops import logging_failure, wait_set
from space.control.records.builds import BuildRecord
from space.control.services.builds import BuildService
from space.model import limits
from space.model.errors import CapacityUnavailable, Conflict, ServiceUnavailable
from space.tasks import Tasks

_CHECK_EVERY_S = 0.5


class BuildTurns:
    def __init__(self, builds: BuildService, tasks: Tasks) -> None:
        self._builds = builds
        self._tasks = tasks
        self._waiting: dict[UUID, dict[str, asyncio.Queue[int | None]]] = {}
        self._changed: dict[UUID, asyncio.Event] = {}

    async def wait(self, owner: UUID, build_id: str, log: BuildLog) -> None:
        """Returns when the build may run. Raises Conflict if it is canceled first."""
        if owner not in self._waiting:
            self._waiting[owner], self._changed[owner] = {}, asyncio.Event()
            self._tasks.start(self._poll(owner), "waiting builds")
        counts = self._waiting[owner][build_id] = asyncio.Queue()
        self.recheck(owner)
        try:
            async with asyncio.timeout(limits.MAX_BUILD_WAIT_S):
                if ahead := await counts.get():
                    log.note(f"Waiting for {ahead} of the organization's earlier builds to end")
                    with suppress(ServiceUnavailable):
                        await log.write()
                while ahead:
                    ahead = await counts.get()
        except TimeoutError:
            raise CapacityUnavailable(
                f"the build waited {limits.MAX_BUILD_WAIT_S} s for the organization's earlier builds"
            ) from None
        finally:
            del self._waiting[owner][build_id]
        if ahead is None:
            raise Conflict("the build was canceled")

    def recheck(self, owner: UUID) -> None:
        if changed := self._changed.get(owner):
            changed.set()

    async def _poll(self, owner: UUID) -> None:
        """One query serves all of the organization's builds that wait here, and is their heartbeat."""
        waiting, changed = self._waiting[owner], self._changed[owner]
        while asked := dict(waiting):
            changed.clear()
            with logging_failure("cannot read the waiting builds"):
                ahead = _count_ahead(await self._builds.keep_waiting(owner, list(asked)))
                for build_id, counts in asked.items():
                    counts.put_nowait(ahead.get(build_id))
            await wait_set(changed, _CHECK_EVERY_S)
        del self._waiting[owner], self._changed[owner]


def _count_ahead(unfinished: list[BuildRecord]) -> dict[str, int]:
    """Returns, for each build, how many must end before it runs.

    Imports have turns of their own, so that creates do not wait for long builds. A stock template needs none,
    since builds that have theirs may be waiting for it.
    """
    seen: Counter[bool] = Counter()
    ahead = {}
    for build in unfinished:
        seen[build.is_import] += not build.is_stock
        ahead[build.id] = 0 if build.is_stock else max(0, seen[build.is_import] - limits.MAX_BUILDS_AT_ONCE)
    return ahead
