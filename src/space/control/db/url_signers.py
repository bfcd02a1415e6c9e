"""Queries for the API keys that have been given a sandbox's E2B tokens.

Each pair is stored, since a signed URL names neither, and the address of a port names no API key.
"""

from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.filters import KEY_IS_VALID
from space.control.records.callers import Caller


async def insert(connection: Connection, sandbox_id: str, caller: Caller) -> None:
    query = """
        INSERT INTO url_signers SELECT sandboxes.id, api_keys.id FROM sandboxes, api_keys
        WHERE sandboxes.id = $sandbox_id AND api_keys.id = $key_id FOR KEY SHARE OF api_keys
        ON CONFLICT DO NOTHING
    """
    await sql.execute(connection, query, sandbox_id=sandbox_id, key_id=caller.key_id)


async def list_valid(connection: Connection, sandbox_id: str | None) -> list[tuple[str, UUID]]:
    """Returns sandbox and key ids, newest first: for one sandbox, or for all that are not deleted."""
    query = f"""
        SELECT sandbox_id, key_id FROM url_signers
        JOIN sandboxes ON sandboxes.id = sandbox_id JOIN api_keys ON api_keys.id = key_id
        WHERE {KEY_IS_VALID} AND {"state <> 'deleted'" if sandbox_id is None else "sandbox_id = $sandbox_id"}
        ORDER BY sandbox_id DESC
    """
    return [(row[0], row[1]) for row in await sql.fetch_rows(connection, query, sandbox_id=sandbox_id)]
