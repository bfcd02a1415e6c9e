"""Queries for the copy of a sandbox's history that serves while its guest does not run."""

from base64 import b64decode, b64encode
from datetime import UTC, datetime

from asyncpg import Record

from space.control.db import sql
from space.control.db.database import Connection, keyring_of
from space.control.keyring import Keyring
from space.control.records.commands import CommandRecord
from space.control.records.encryption import COMMAND_OUTPUT, HISTORY
from space.control.records.sandboxes import SandboxRecord
from space.model import limits
from space.rpc.agent.history import CommandReport, HistoryQuery, OutputPiece
from space.rpc.agent.replies import CommandEntry


async def last_saved_at(connection: Connection, sandbox_id: str) -> datetime | None:
    query = "SELECT max(saved_at) FROM saved_commands WHERE sandbox_id = $id"
    saved_at: datetime | None = await sql.fetch_value(connection, query, id=sandbox_id)
    return saved_at


async def may_save(connection: Connection, sandbox: SandboxRecord) -> bool:
    """Whether the sandbox is still at this generation. A later operation may have deleted it."""
    query = "SELECT generation = $sandbox.generation FROM sandboxes WHERE id = $sandbox.id"
    return await sql.fetch_bool(connection, query, sandbox=sandbox)


async def close_all(connection: Connection, sandbox_id: str) -> None:
    """Notes that none of the saved commands can go on."""
    query = "UPDATE saved_commands SET is_open = false WHERE sandbox_id = $id AND is_open"
    await sql.execute(connection, query, id=sandbox_id)


async def save(
    connection: Connection, sandbox: SandboxRecord, reports: list[CommandReport], saved_at: datetime
) -> None:
    """Adds or replaces these commands, and drops the oldest beyond the limits. Needs a transaction."""
    keyring, owner = keyring_of(connection), sandbox.organization_id
    query = """
        INSERT INTO saved_commands (sandbox_id, process_id, saved_at, ended_at, is_open, entry, output)
        VALUES ($sandbox_id, $process_id, $saved_at, $ended_at, $is_open, $entry, $output)
        ON CONFLICT (sandbox_id, process_id) DO UPDATE SET (saved_at, ended_at, is_open, entry, output) =
            (excluded.saved_at, excluded.ended_at, excluded.is_open, excluded.entry, excluded.output)
    """
    rows = (
        {
            "sandbox_id": sandbox.id,
            "process_id": entry.process_id,
            "saved_at": saved_at,
            "ended_at": entry.exit and datetime.fromtimestamp(entry.exit.ended_at, UTC),
            "is_open": not entry.is_output_complete,
            "entry": HISTORY.encrypt(keyring, owner, entry.model_dump()),
            "output": COMMAND_OUTPUT.encrypt(
                keyring,
                owner,
                [(stream, offset, b64encode(data).decode()) for stream, offset, data in output],
            ),
        }
        for entry, output in reports
    )
    await sql.execute_many(connection, query, rows)
    query = """
        DELETE FROM saved_commands WHERE sandbox_id = $id AND process_id IN (
            SELECT process_id FROM (
                SELECT process_id, row_number() OVER kept AS place,
                    sum(pg_column_size(entry) + pg_column_size(output)) OVER kept AS size
                FROM saved_commands WHERE sandbox_id = $id
                WINDOW kept AS (ORDER BY is_open DESC, process_id DESC)
            ) AS ranked WHERE place > $max_count OR size > $max_bytes
        )
    """
    await sql.execute(
        connection,
        query,
        id=sandbox.id,
        max_count=limits.MAX_SAVED_COMMANDS,
        max_bytes=limits.MAX_SAVED_HISTORY_BYTES,
    )


async def list_page(
    connection: Connection, sandbox: SandboxRecord, wanted: HistoryQuery, *, are_frozen: bool
) -> list[CommandRecord]:
    """Returns commands newest first, without output. `are_frozen`: those that were running can go on."""
    query = """
        SELECT entry, saved_at, is_open AND $are_frozen AS is_open FROM saved_commands
        WHERE sandbox_id = $id AND coalesce(process_id < $wanted.before, true)
          AND (NOT $wanted.only_running OR is_open AND $are_frozen AND ended_at IS NULL)
          AND coalesce(
              is_open AND $are_frozen OR coalesce(ended_at, saved_at) >= to_timestamp($wanted.since), true
          )
        ORDER BY process_id DESC LIMIT $wanted.limit
    """
    rows = await sql.fetch_rows(connection, query, id=sandbox.id, wanted=wanted, are_frozen=are_frozen)
    keyring = keyring_of(connection)
    return [_decode(keyring, sandbox, row, []) for row in rows]


async def find(
    connection: Connection, sandbox: SandboxRecord, process_id: str, *, are_frozen: bool
) -> CommandRecord | None:
    """Returns the command with all of its saved output."""
    query = """
        SELECT entry, saved_at, is_open AND $are_frozen AS is_open, output FROM saved_commands
        WHERE sandbox_id = $id AND process_id = $process_id
    """
    row = await sql.fetch_row(connection, query, id=sandbox.id, process_id=process_id, are_frozen=are_frozen)
    if not row:
        return None
    keyring = keyring_of(connection)
    pieces = COMMAND_OUTPUT.decrypt(keyring, sandbox.organization_id, row["output"])
    return _decode(
        keyring, sandbox, row, [OutputPiece(name, at, b64decode(data)) for name, at, data in pieces]
    )


def _decode(
    keyring: Keyring, sandbox: SandboxRecord, row: Record, output: list[OutputPiece]
) -> CommandRecord:
    entry = CommandEntry.model_validate(HISTORY.decrypt(keyring, sandbox.organization_id, row["entry"]))
    return CommandRecord(entry, row["saved_at"], not row["is_open"], output)
