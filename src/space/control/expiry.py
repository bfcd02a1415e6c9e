"""Drops the rows that have expired."""

import asyncio
import logging
from datetime import timedelta

from space.control import builds, events
from space.control.database import Database
from space.control.egress import audit
from space.model.errors import ServiceUnavailable

_EVERY_S = 300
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
    "DELETE FROM egress_batches WHERE written_at < now() - interval '7 days'",
)

logger = logging.getLogger(__name__)


async def keep_pruning(database: Database, events_kept: timedelta) -> None:
    while True:
        try:
            async with database.connection() as connection:
                await events.number(connection)
                for statement in _EXPIRED:
                    await connection.execute(statement)
                await builds.drop_cache(connection, None)
                await audit.prune(connection, events_kept)
        except ServiceUnavailable:
            pass
        except Exception:
            logger.exception("cannot drop what has expired")
        await asyncio.sleep(_EVERY_S)
