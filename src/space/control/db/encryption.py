"""Columns that may hold users' variables. Each is jsonb, and an encrypted value is a string there.

Any other JSON is plaintext: an empty `env`, a template that comes with the server, or a row from before
encryption that `reencrypt_rows` has yet to reach.
"""

import base64
import json
from dataclasses import dataclass
from typing import Any, TypeAlias
from uuid import UUID

from space.control.db.database import Connection, Database, keyring_of
from space.control.egress.keyring import Keyring
from space.model.errors import KeyMissing

EVERYONE = UUID(int=0)
"""In place of an organization, for what belongs to none."""

Encrypted: TypeAlias = str | dict[str, Any]

_ROWS_AT_A_TIME = 100


@dataclass(frozen=True)
class Column:
    purpose: str
    """A value opens only for the purpose and the organization that it was encrypted for."""
    table: str
    name: str
    primary_key: str
    owner: str
    """The SQL for a row's organization."""
    only_where: str = "true"

    def encrypt(self, keyring: Keyring, owner: UUID, value: object) -> str:
        sealed = keyring.derive("database", owner).seal(json.dumps(value), self.purpose)
        return f"{keyring.current}:{base64.b64encode(sealed).decode()}"

    def decrypt(self, keyring: Keyring, owner: UUID, stored: object) -> Any:
        if not isinstance(stored, str):
            return stored
        key_id, _, sealed = stored.rpartition(":")
        if key_id not in keyring.keys:
            raise KeyMissing.of(f"the stored {self.purpose}", key_id)
        opened = keyring.derive("database", owner).open(key_id, base64.b64decode(sealed), self.purpose)
        if opened is None:
            raise KeyMissing.wrong(f"the stored {self.purpose}", key_id)
        return json.loads(opened)


ENV = Column("env", "sandboxes", "env", "id", "organization_id", "env <> '{}'")
COMMAND = Column(
    "command", "sessions", "command", "id", "(SELECT organization_id FROM sandboxes WHERE id = sandbox_id)"
)
BUILD_LOG = Column(
    "build log",
    "build_logs",
    "text",
    "build_id, sequence",
    "(SELECT organization_id FROM builds WHERE id = build_id)",
)
# Organizations that have the same template share its row.
MANIFEST = Column(
    "template manifest",
    "templates",
    "manifest",
    "digest",
    f"'{EVERYONE}'::uuid",
    f"digest NOT IN (SELECT digest FROM template_names WHERE organization_id = '{EVERYONE}')",
)
# A snapshot's env is copied from its sandbox's as it is.
_COLUMNS = (
    ENV,
    Column("env", "snapshots", "env", "id", ENV.owner, ENV.only_where),
    COMMAND,
    BUILD_LOG,
    MANIFEST,
)


async def reencrypt_rows(database: Database) -> int:
    """Puts every value under the current key. Returns how many did not open."""
    unopened = 0
    for column in _COLUMNS:
        after: tuple[object, ...] | None = ()
        while after is not None:
            async with database.transaction() as connection:
                after, failures = await _reencrypt_page(connection, column, after)
            unopened += failures
    return unopened


async def _reencrypt_page(
    connection: Connection, column: Column, after: tuple[object, ...]
) -> tuple[tuple[object, ...] | None, int]:
    """The primary key to go on from, if any, and how many did not open."""
    keyring, name, key = keyring_of(connection), column.name, column.primary_key
    given_key = ", ".join(f"${number + 2}" for number in range(key.count(",") + 1))
    rows = await connection.fetch(
        f"""
        SELECT {name}, {column.owner}, {key} FROM {column.table}
        WHERE NOT starts_with({name} #>> '{{}}', $1) AND {column.only_where}
          AND {f"({key}) > ({given_key})" if after else "true"}
        ORDER BY {key} LIMIT {_ROWS_AT_A_TIME} FOR NO KEY UPDATE
        """,
        f"{keyring.current}:",
        *after,
    )
    changes = []
    for stored, owner, *row_key in rows:
        try:
            changes.append((column.encrypt(keyring, owner, column.decrypt(keyring, owner, stored)), *row_key))
        except KeyMissing:
            continue
    await connection.executemany(
        f"UPDATE {column.table} SET {name} = $1 WHERE ({key}) = ({given_key})", changes
    )
    return (tuple(rows[-1])[2:] if rows else None), len(rows) - len(changes)
