"""Re-encrypts the encrypted columns under the current key."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from space.control.db import sql
from space.control.db.database import Connection, Database, keyring_of
from space.control.records.encryption import (
    BUILD_LOG,
    COMMAND,
    COMMAND_OUTPUT,
    DOCKERFILE,
    ENV,
    EVERYONE,
    HISTORY,
    MANIFEST,
    FieldCipher,
)
from space.model.errors import KeyMissing

_ROWS_AT_A_TIME = 100
_COMMAND_KEY = ("sandbox_id", "process_id")
_OWNER_OF_SANDBOX = "(SELECT organization_id FROM sandboxes WHERE sandboxes.id = sandbox_id)"


@dataclass(frozen=True)
class _Column:
    cipher: FieldCipher
    table: str
    name: str
    primary_key: tuple[str, ...]
    owner: str
    """The SQL for a row's organization."""
    condition: str = "true"
    """Selects the rows whose value must be encrypted."""
    start: str | None = None
    """A column with the value's first characters, which is much quicker to search."""


_COLUMNS = (
    _Column(ENV, "sandboxes", "env", ("id",), "organization_id", "env <> '{}'"),
    # A snapshot's env is an exact copy of its sandbox's.
    _Column(ENV, "snapshots", "env", ("id",), "organization_id", "env <> '{}'"),
    _Column(COMMAND, "sessions", "command", ("id",), _OWNER_OF_SANDBOX),
    _Column(HISTORY, "saved_commands", "entry", _COMMAND_KEY, _OWNER_OF_SANDBOX, start="entry_start"),
    _Column(
        COMMAND_OUTPUT, "saved_commands", "output", _COMMAND_KEY, _OWNER_OF_SANDBOX, start="output_start"
    ),
    _Column(
        BUILD_LOG,
        "build_logs",
        "text",
        ("build_id", "sequence"),
        "(SELECT organization_id FROM builds WHERE id = build_id)",
    ),
    _Column(DOCKERFILE, "builds", "dockerfile", ("id",), "organization_id", "dockerfile IS NOT NULL"),
    # Organizations that have the same template share its row.
    _Column(
        MANIFEST,
        "templates",
        "manifest",
        ("digest",),
        f"'{EVERYONE}'::uuid",
        f"digest NOT IN (SELECT digest FROM template_names WHERE organization_id = '{EVERYONE}')",
    ),
)


async def reencrypt_rows(database: Database) -> int:
    """Puts every value under the current key. Returns how many could not be decrypted."""
    failures = 0
    for column in _COLUMNS:
        after: dict[str, Any] | None = {}
        while after is not None:
            async with database.transaction() as connection:
                after, page_failures = await _reencrypt_page(connection, column, after)
            failures += page_failures
    return failures


async def _reencrypt_page(
    connection: Connection, column: _Column, after: dict[str, Any]
) -> tuple[dict[str, Any] | None, int]:
    """Returns the primary key to continue after, if any, and how many values could not be decrypted."""
    keyring, cipher = keyring_of(connection), column.cipher
    key, given_key = ", ".join(column.primary_key), ", ".join(f"${name}" for name in column.primary_key)
    text = column.start or f"{column.name} #>> '{{}}'"
    query = f"""
        SELECT {column.name}, {column.owner}, {key} FROM {column.table}
        WHERE NOT starts_with({text}, $prefix) AND {column.condition}
          AND {f"({key}) > ({given_key})" if after else "true"}
        ORDER BY {key} LIMIT {_ROWS_AT_A_TIME} FOR NO KEY UPDATE
    """
    rows = await sql.fetch_rows(connection, query, prefix=f"{keyring.current}:", **after)
    changes, row_key = [], None
    for stored, owner, *key_values in rows:
        row_key = dict(zip(column.primary_key, key_values, strict=True))
        with suppress(KeyMissing):
            value = cipher.decrypt(keyring, owner, stored)
            changes.append(row_key | {"value": cipher.encrypt(keyring, owner, value)})
    query = f"UPDATE {column.table} SET {column.name} = $value WHERE ({key}) = ({given_key})"
    await sql.execute_many(connection, query, changes)
    return row_key, len(rows) - len(changes)
