"""PostgreSQL's NOTIFY channels. A notification can be lost, so it is only ever a hint."""

from space.control.db import sql
from space.control.db.database import Connection

OPERATION_ENDED = "operation_ended"
"""Its payload is two topics, with a space between them."""
OPERATION_WANTED = "operation_wanted"
"""Its payload is the id of a sandbox that has an operation to run."""
NODES_CHANGED = "nodes_changed"
CERTIFICATES_CHANGED = "certificates_changed"


async def send(connection: Connection, channel: str, payload: str = "") -> None:
    """Listeners receive it when the transaction commits."""
    await sql.execute(connection, "SELECT pg_notify($channel, $payload)", channel=channel, payload=payload)
