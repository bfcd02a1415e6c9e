"""Squares the database with what really runs, and drops what has expired."""

import asyncio
import logging
import time
from contextlib import suppress
from datetime import timedelta

from space.control import sandboxes
from space.control.database import Database
from space.control.egress import audit
from space.control.egress.gateways import Gateways
from space.control.substrates.interface import Substrate
from space.model.errors import ServiceUnavailable, SpaceError

_EVERY_S = 30
_PRUNE_EVERY_S = 300
_EXPIRED = (
    "DELETE FROM idempotency_keys WHERE expires_at < now()",
    "DELETE FROM attachment_tokens WHERE expires_at < now()",
    "DELETE FROM sessions WHERE expires_at < now()",
    "DELETE FROM sandboxes WHERE state = 'deleted' AND updated_at < now() - interval '7 days'",
)

logger = logging.getLogger(__name__)


class Observer:
    def __init__(
        self, database: Database, substrate: Substrate, gateways: Gateways, events_kept: timedelta
    ) -> None:
        self._gateways = gateways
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
            running = await sandboxes.running(connection)
        actual = {status.sandbox_id: status for status in await self._substrate.statuses()}
        async with self._database.connection() as connection:
            for sandbox_id, generation in running.items():
                if why := actual[sandbox_id].ended if sandbox_id in actual else "its machine is gone":
                    await sandboxes.mark_failed(connection, sandbox_id, generation, why)
            orphans = await sandboxes.unwanted(connection, list(actual))
        for sandbox_id in orphans:
            with suppress(SpaceError):  # It will still be an orphan next time.
                await self._substrate.remove(sandbox_id, actual[sandbox_id].generation)
        await self._gateways.drop_ended()

    async def prune(self) -> None:
        async with self._database.connection() as connection:
            for statement in _EXPIRED:
                await connection.execute(statement)
            await audit.prune(connection, self._events_kept)
