"""Drops the rows that have expired."""

import asyncio
import logging
from datetime import timedelta

from space.control.db import builds, egress_events, events, lineage
from space.control.db.database import Database
from space.model.errors import ServiceUnavailable
from space.settings import Settings

_EVERY_S = 300
_EXPIRED = (
    "DELETE FROM build_drafts WHERE created_at < now() - interval '7 days'",
    "DELETE FROM build_uploads WHERE asked_at < now() - interval '7 days'",
    "DELETE FROM idempotency_keys WHERE expires_at < now()",
    "DELETE FROM attachment_tokens WHERE expires_at < now()",
    "DELETE FROM sign_ins WHERE expires_at < now()",
    "DELETE FROM sessions WHERE expires_at < now()",
    "DELETE FROM sandboxes WHERE state = 'deleted' AND updated_at < now() - interval '7 days'",
    lineage.PRUNE,
    # Those that are kept say why it sleeps, and so whether a use wakes it.
    """DELETE FROM operations WHERE completed_at < now() - interval '7 days' AND NOT (
        kind IN ('suspend_sandbox', 'pause_sandbox')
        AND EXISTS (SELECT FROM sandboxes WHERE id = sandbox_id AND sandboxes.state = 'suspended')
    )""",
    "DELETE FROM builds WHERE completed_at < now() - interval '7 days'",
    "DELETE FROM ports USING sandboxes WHERE id = sandbox_id AND state = 'deleted'",
    "DELETE FROM lifecycle_events WHERE created_at < now() - interval '7 days'",
    "DELETE FROM egress_batches WHERE written_at < now() - interval '7 days'",
)
_RECORDS = (
    "DELETE FROM audit_events WHERE at < now() - $1::interval",
    # By way of the organizations, so that it can use the index.
    """DELETE FROM usage_spans WHERE organization_id = ANY (ARRAY(SELECT id FROM organizations))
        AND ended_at < now() - $1::interval""",
)

logger = logging.getLogger(__name__)


async def keep_pruning(database: Database, settings: Settings) -> None:
    while True:
        try:
            await prune(database, settings)
        except ServiceUnavailable:
            pass
        except Exception:
            logger.exception("cannot drop what has expired")
        await asyncio.sleep(_EVERY_S)


async def prune(database: Database, settings: Settings) -> int:
    """How many rows it dropped, apart from the build cache's and the egress log's."""
    async with database.connection() as connection:
        await events.number(connection)
        replies = [await connection.execute(statement) for statement in _EXPIRED]
        kept = timedelta(days=settings.audit_log_days)
        replies += [await connection.execute(statement, kept) for statement in _RECORDS]
        await builds.drop_cache(connection, None)
        await egress_events.prune(connection, timedelta(days=settings.egress_log_days))
    return sum(int(reply.removeprefix("DELETE ")) for reply in replies)
