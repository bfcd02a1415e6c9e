"""Queries for builds' logs. A text is stored as a list of one, which tells plaintext from ciphertext."""

from datetime import datetime
from typing import Any
from uuid import UUID

from asyncpg import Record

from space.control.db import sql
from space.control.db.database import Connection, keyring_of
from space.control.records.encryption import BUILD_LOG


async def append(connection: Connection, build_id: str, sequence: int, text: str) -> bool:
    """Also updates the build's heartbeat. Returns False if the build has ended, as by a cancellation."""
    owner = await _find_owner(connection, build_id) if text else None
    encrypted = BUILD_LOG.encrypt(keyring_of(connection), owner, [text]) if owner else None
    query = """
        WITH logged AS (
            INSERT INTO build_logs (build_id, sequence, text, lines)
            SELECT $id, $sequence, $text, $lines WHERE $text::jsonb IS NOT NULL
            ON CONFLICT (build_id, sequence) DO UPDATE SET text = $text, lines = $lines
        )
        UPDATE builds SET alive_at = now() WHERE id = $id RETURNING completed_at IS NULL
    """
    return await sql.fetch_bool(
        connection, query, id=build_id, sequence=sequence, text=encrypted, lines=text.count("\n")
    )


async def list_entries(connection: Connection, build_id: str, after: int) -> list[tuple[int, str]]:
    """Returns the next entries, each with its sequence number."""
    query = """
        SELECT sequence, text FROM build_logs WHERE build_id = $id AND sequence > $after ORDER BY 1 LIMIT 100
    """
    return await _decrypt(
        connection, build_id, await sql.fetch_rows(connection, query, id=build_id, after=after)
    )


async def list_lines(
    connection: Connection, build_id: str, skip: int, limit: int
) -> list[tuple[datetime, str]]:
    query = """
        SELECT created_at, text, through - lines AS before FROM (
            SELECT sequence, created_at, text, lines, sum(lines) OVER (ORDER BY sequence) AS through
            FROM build_logs WHERE build_id = $id
        ) AS counted WHERE through > $skip AND through - lines < $skip + $limit ORDER BY sequence
    """
    rows = await sql.fetch_rows(connection, query, id=build_id, skip=skip, limit=limit)
    entries = await _decrypt(connection, build_id, rows)
    lines = [(at, line) for at, text in entries for line in text.split("\n")[:-1]]
    return lines[skip - rows[0]["before"] :][:limit] if rows else []


async def _decrypt(connection: Connection, build_id: str, rows: list[Record]) -> list[tuple[Any, str]]:
    """Returns each row's first column, and its text."""
    if not rows or not (owner := await _find_owner(connection, build_id)):
        return []
    keyring = keyring_of(connection)
    return [(row[0], BUILD_LOG.decrypt(keyring, owner, row["text"])[0]) for row in rows]


async def _find_owner(connection: Connection, build_id: str) -> UUID | None:
    query = "SELECT organization_id FROM builds WHERE id = $id"
    owner: UUID | None = await sql.fetch_value(connection, query, id=build_id)
    return owner
