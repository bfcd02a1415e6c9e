"""Queries for the objects in the store that await re-encryption, and for the passes that list them."""

from collections.abc import Collection
from datetime import datetime, timedelta

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.sql import RowMapper
from space.control.records.encryption import EVERYONE, ReencryptionTask
from space.model.lifecycle import OperationKind

_TASK = RowMapper(ReencryptionTask, "reencryptions", pass_number="pass")


async def begin_first_pass(connection: Connection, key_id: str, *, has_other_keys: bool) -> None:
    """Lists every object for re-encryption, unless the key has been seen before. Needs a transaction."""
    query = """
        INSERT INTO seen_keys VALUES ($key_id, CASE WHEN $has_other_keys THEN now() END)
        ON CONFLICT DO NOTHING RETURNING true
    """
    if await sql.fetch_bool(connection, query, key_id=key_id, has_other_keys=has_other_keys):
        await _insert_all(connection, key_id)


async def postpone_later_passes(connection: Connection, keys_in_use: Collection[str]) -> None:
    """Postpones the later pass of every key that is not the only one in use."""
    query = "UPDATE seen_keys SET other_key_used_at = now() WHERE key_id <> ANY ($keys)"
    await sql.execute(connection, query, keys=list(keys_in_use))


async def find_due_later_pass(connection: Connection, key_id: str, quiet_for: timedelta) -> datetime | None:
    """Returns when another key was last used, if nothing can be encrypting under one any more."""
    query = """
        SELECT other_key_used_at FROM seen_keys
        WHERE key_id = $key_id AND other_key_used_at + $quiet < now() AND NOT EXISTS (
            SELECT FROM operations WHERE completed_at IS NULL AND started_at < other_key_used_at + $quiet
        ) AND NOT EXISTS (
            SELECT FROM builds WHERE completed_at IS NULL AND created_at < other_key_used_at + $quiet
        )
    """
    used_at: datetime | None = await sql.fetch_value(connection, query, key_id=key_id, quiet=quiet_for)
    return used_at


async def begin_later_pass(connection: Connection, key_id: str, other_key_used_at: datetime) -> None:
    """Lists every object again, unless another key has been used since. Needs a transaction."""
    query = """
        UPDATE seen_keys SET other_key_used_at = NULL WHERE (key_id, other_key_used_at) = ($key_id, $used_at)
        RETURNING true
    """
    if await sql.fetch_bool(connection, query, key_id=key_id, used_at=other_key_used_at):
        await _insert_all(connection, key_id)


async def is_unfinished(connection: Connection, key_id: str) -> bool:
    query = """
        SELECT EXISTS (SELECT FROM reencryptions)
            OR EXISTS (SELECT FROM seen_keys WHERE key_id = $key_id AND other_key_used_at IS NOT NULL)
    """
    return await sql.fetch_bool(connection, query, key_id=key_id)


async def claim_next(connection: Connection, key_id: str, retry_after: timedelta) -> ReencryptionTask | None:
    """Volumes come first, since a create that mounts one has to wait for it."""
    query = f"""
        UPDATE reencryptions SET due_at = now() + $delay WHERE name = (
            SELECT name FROM reencryptions WHERE due_at <= now() AND (key_id = $key_id OR is_plaintext)
            ORDER BY due_at, name DESC LIMIT 1 FOR UPDATE SKIP LOCKED
        ) RETURNING {_TASK.columns}
    """
    return await _TASK.fetch_optional(connection, query, key_id=key_id, delay=retry_after)


async def list_plaintext(connection: Connection, names: list[str]) -> list[ReencryptionTask]:
    query = f"SELECT {_TASK.columns} FROM reencryptions WHERE name = ANY ($names) AND is_plaintext"
    return await _TASK.fetch_all(connection, query, names=names)


async def postpone(connection: Connection, task: ReencryptionTask, delay: timedelta) -> None:
    query = "UPDATE reencryptions SET due_at = now() + $delay WHERE name = $name"
    await sql.execute(connection, query, name=task.name, delay=delay)


async def finish(connection: Connection, task: ReencryptionTask, key_id: str) -> None:
    """The row stays if it has been listed again meanwhile, or for another key. Needs a transaction."""
    query = "UPDATE reencryptions SET is_plaintext = false WHERE name = $name"
    await sql.execute(connection, query, name=task.name)
    query = (
        "DELETE FROM reencryptions WHERE name = $name AND coalesce(key_id = $key_id, true) AND pass = $number"
    )
    await sql.execute(connection, query, name=task.name, key_id=key_id, number=task.pass_number)


async def _insert_all(connection: Connection, key_id: str) -> None:
    query = f"""
        INSERT INTO reencryptions AS old (name, key_id)
        SELECT name, $key_id FROM (
            SELECT id FROM snapshots WHERE made_by <> '{OperationKind.FORK}'
            UNION ALL SELECT id FROM volumes
            UNION ALL SELECT digest COLLATE "C" FROM templates WHERE is_held
              AND digest NOT IN (SELECT digest FROM template_names WHERE organization_id = '{EVERYONE}')
        ) AS stored (name)
        ON CONFLICT (name) DO UPDATE SET key_id = $key_id, due_at = now(), pass = old.pass + 1
    """
    await sql.execute(connection, query, key_id=key_id)
