"""Periodically deletes the rows that have expired."""

import asyncio
from datetime import timedelta

from space.control.db import build_cache, egress_events, events, expiry
from space.control.db.database import Database
from space.control.loops import logging_failure
from space.settings import Settings

_EVERY_S = 300


async def run(database: Database, settings: Settings) -> None:
    while True:
        with logging_failure("cannot drop what has expired"):
            await prune(database, settings)
        await asyncio.sleep(_EVERY_S)


async def prune(database: Database, settings: Settings) -> int:
    """Returns how many rows it deleted, apart from the build cache's and the egress log's."""
    async with database.connection() as connection:
        await events.assign_sequences(connection)
        deleted = await expiry.delete_expired(connection, timedelta(days=settings.audit_log_days))
        await build_cache.delete(connection, None)
        await egress_events.prune(connection, timedelta(days=settings.egress_log_days))
    return deleted
