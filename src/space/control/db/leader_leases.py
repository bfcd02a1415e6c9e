"""The query that elects one api to run a background task."""

from datetime import timedelta
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection


async def acquire(connection: Connection, name: str, holder: UUID, duration: timedelta) -> bool:
    """Takes or renews the lease. Returns False if another holder has it."""
    query = """
        INSERT INTO duties VALUES ($name, $holder, now() + $duration)
        ON CONFLICT (name) DO UPDATE SET holder = $holder, expires_at = excluded.expires_at
        WHERE duties.holder = $holder OR duties.expires_at < now() RETURNING true
    """
    return await sql.fetch_bool(connection, query, name=name, holder=holder, duration=duration)
