"""Squares the database with what really runs, and drops what has expired."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import timedelta

from space.control import builds, events, sandboxes
from space.control.database import Database
from space.control.egress import audit
from space.control.egress.gateways import Gateways
from space.control.news import News
from space.control.substrates.interface import Substrate
from space.model.errors import ServiceUnavailable, SpaceError
from space.model.lifecycle import State
from space.rpc.messages import Status, Turn

_EVERY_S = 30
_PRUNE_EVERY_S = 300
_EXPIRED = (
    "DELETE FROM build_drafts WHERE created_at < now() - interval '7 days'",
    "DELETE FROM build_uploads WHERE asked_at < now() - interval '7 days'",
    "DELETE FROM idempotency_keys WHERE expires_at < now()",
    "DELETE FROM attachment_tokens WHERE expires_at < now()",
    "DELETE FROM sessions WHERE expires_at < now()",
    "DELETE FROM sandboxes WHERE state = 'deleted' AND updated_at < now() - interval '7 days'",
    "DELETE FROM operations WHERE completed_at < now() - interval '7 days'",
    "DELETE FROM builds WHERE completed_at < now() - interval '7 days'",
    "DELETE FROM ports USING sandboxes WHERE id = sandbox_id AND state = 'deleted'",
    "DELETE FROM lifecycle_events WHERE created_at < now() - interval '7 days'",
)

logger = logging.getLogger(__name__)


class Observer:
    def __init__(
        self, database: Database, substrate: Substrate, gateways: Gateways, news: News, events_kept: timedelta
    ) -> None:
        self._gateways = gateways
        self._news = news
        self._events_kept = events_kept
        self._database = database
        self._substrate = substrate

    async def run(self) -> None:
        pruned_at = 0.0
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_EVERY_S):
                    await self._substrate.changed.wait()
            self._substrate.changed.clear()
            try:
                await self.observe()
                if time.monotonic() > pruned_at + _PRUNE_EVERY_S:
                    pruned_at = time.monotonic()
                    await self.prune()
            except ServiceUnavailable:
                await asyncio.sleep(1)
                self._substrate.changed.set()
            except Exception:
                logger.exception("cannot observe the sandboxes")
            await asyncio.sleep(0.2)  # One pass then covers a burst of endings.

    async def observe(self) -> None:
        # Read first: whatever is running by then was started before the worker makes its list.
        async with self._database.connection() as connection:
            expected = await sandboxes.at_rest(connection)
        actual = {status.sandbox_id: status for status in await self._substrate.statuses()}
        for sandbox_id, (generation, state) in expected.items():
            status = actual.get(sandbox_id) or Status(
                sandbox_id, 0, "its host has lost its machine, and its memory is gone", was_stopped=True
            )
            if status.ended:
                await self._report_end(status, generation)
            elif status.is_paused != (state == State.PAUSED) and status.generation <= generation:
                # An operation has failed half way. A later one has a later generation, and overrules this.
                mend = self._substrate.resume if status.is_paused else self._substrate.pause
                with suppress(SpaceError):
                    await mend(Turn(sandbox_id, generation))
        async with self._database.connection() as connection:
            orphans = await sandboxes.unwanted(connection, list(actual))
        for sandbox_id in orphans:
            with suppress(SpaceError):  # It will still be an orphan next time.
                await self._substrate.remove(sandbox_id, actual[sandbox_id].generation)
        await self._gateways.drop_ended()

    async def _report_end(self, status: Status, generation: int) -> None:
        state, why = State.FAILED, str(status.ended)
        if status.was_stopped:
            files = (
                "its disk is kept" if status.has_disk else "so are the files written since its last snapshot"
            )
            state, why = State.STOPPED, f"{why}; {files}"
        async with self._database.connection() as connection:
            await sandboxes.mark_ended(connection, status.sandbox_id, generation, state, why)
        self._news.tell(status.sandbox_id)

    async def prune(self) -> None:
        async with self._database.connection() as connection:
            await events.number(connection)
            for statement in _EXPIRED:
                await connection.execute(statement)
            await builds.drop_cache(connection, None)
            await audit.prune(connection, self._events_kept)
