"""Fails the builds of an api that has gone, and cleans up after them.

A build lives in one api's memory, with logins that are never stored, so no other api can take it over.
Each api holds an advisory lock, which PostgreSQL releases as soon as the process ends.
"""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime

from space.control.db import builds
from space.control.db.database import Connection, Database
from space.control.records.builds import BuildRecord
from space.control.services.lifecycle import LifecycleService
from space.model.errors import ServiceUnavailable

_SWEEP_EVERY_S = 2
# A lost connection also releases the lock. A living api then takes it again, or moves `alive_at` on.
_RELOCKS_WITHIN_S = 3
# After an outage of the database, the other apis may still be waiting on a server that has fallen silent.
_RECONNECTS_WITHIN_S = 30

logger = logging.getLogger(__name__)


class BuildRecovery:
    def __init__(self, database: Database, lifecycle: LifecycleService, drive: Callable[[str], None]) -> None:
        self.runner = secrets.randbits(63)
        """Names this api in its builds' rows, and is its lock's key."""
        self._database = database
        self._lifecycle = lifecycle
        self._drive = drive

    async def fail_predecessors(self) -> None:
        """Fails orphaned builds at once. Only a host's single api may: no other can take its lock again."""
        async with self._database.connection() as connection:
            unlocked = await builds.list_orphaned(connection, self.runner)
            await builds.fail_abandoned(connection, [build_id for build_id, _ in unlocked])

    async def fail_own(self) -> None:
        async with self._database.connection() as connection:
            await builds.fail_abandoned(connection, await builds.list_ids_for_runner(connection, self.runner))

    async def run(self) -> None:
        grace_s = 0.0
        while True:
            try:
                async with self._database.connection() as connection:
                    await builds.lock_runner(connection, self.runner)
                    await self._keep_sweeping(connection, time.monotonic() + grace_s)
            except ServiceUnavailable:
                grace_s = _RECONNECTS_WITHIN_S
            except Exception:
                logger.exception("cannot look for abandoned builds")
            await asyncio.sleep(_SWEEP_EVERY_S / 2)

    async def _keep_sweeping(self, connection: Connection, fails_from: float) -> None:
        """Runs on the lock's own connection, so that the loss of the lock raises here."""
        first_seen: dict[tuple[str, datetime], float] = {}
        while True:
            unlocked, now = await builds.list_orphaned(connection, self.runner), time.monotonic()
            first_seen = {build: first_seen.get(build, now) for build in unlocked}
            abandoned = [
                build_id for (build_id, _), at in first_seen.items() if now - at >= _RELOCKS_WITHIN_S
            ]
            if now >= fails_from:
                await builds.fail_abandoned(connection, abandoned)
            for build in await builds.list_needing_cleanup(connection):
                with suppress(ServiceUnavailable):
                    await self._clean_up(connection, build)
            await asyncio.sleep(_SWEEP_EVERY_S / 2 if first_seen else _SWEEP_EVERY_S)

    async def _clean_up(self, connection: Connection, build: BuildRecord) -> None:
        if build.error:
            for sandbox_id in await builds.release_waiting_sandboxes(connection, build.id):
                self._drive(sandbox_id)
        await self._lifecycle.delete_helpers(build.id)
        await builds.mark_cleaned_up(connection, build.id)
