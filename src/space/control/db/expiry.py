"""Deletes the rows that have expired, in all tables that need only a statement for that."""

from datetime import timedelta

from space.control.db import lineage, sql
from space.control.db.database import Connection

_WEEK_AGO = "now() - interval '7 days'"
_STATEMENTS = (
    f"DELETE FROM build_drafts WHERE created_at < {_WEEK_AGO}",
    f"DELETE FROM build_uploads WHERE asked_at < {_WEEK_AGO}",
    "DELETE FROM idempotency_keys WHERE expires_at < now()",
    "DELETE FROM attachment_tokens WHERE expires_at < now()",
    "DELETE FROM sign_ins WHERE expires_at < now()",
    "DELETE FROM sessions WHERE expires_at < now()",
    f"DELETE FROM sandboxes WHERE state = 'deleted' AND updated_at < {_WEEK_AGO}",
    lineage.PRUNE,
    # The operations that are kept say why a sandbox is suspended, and so whether a use wakes it.
    f"""DELETE FROM operations WHERE completed_at < {_WEEK_AGO} AND NOT (
        kind IN ('suspend_sandbox', 'pause_sandbox')
        AND EXISTS (SELECT FROM sandboxes WHERE id = sandbox_id AND sandboxes.state = 'suspended')
    )""",
    f"DELETE FROM builds WHERE completed_at < {_WEEK_AGO}",
    "DELETE FROM ports USING sandboxes WHERE id = sandbox_id AND state = 'deleted'",
    f"DELETE FROM lifecycle_events WHERE created_at < {_WEEK_AGO}",
    f"DELETE FROM egress_batches WHERE written_at < {_WEEK_AGO}",
    f"DELETE FROM request_rates WHERE empty_at < {_WEEK_AGO}",
    "DELETE FROM audit_events WHERE at < now() - $kept::interval",
    # By way of the organizations, so that it can use the index.
    """DELETE FROM usage_spans WHERE organization_id = ANY (ARRAY(SELECT id FROM organizations))
        AND ended_at < now() - $kept::interval""",
)


async def delete_expired(connection: Connection, audit_log_kept: timedelta) -> int:
    """Returns how many rows it deleted. Usage is kept for as long as the audit log."""
    deleted = 0
    for query in _STATEMENTS:
        tag = await sql.execute(connection, query, kept=audit_log_kept)
        deleted += int(tag.removeprefix("DELETE "))
    return deleted
