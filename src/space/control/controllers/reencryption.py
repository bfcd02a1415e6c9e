"""Brings stored data under the current key: an earlier release's plaintext, and an earlier key's data.

An object leaves the table `reencryptions` only once a worker has done it, and that is safe to repeat.
A save that began with other keys can land after that, so every object is listed again once none is left.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta

from space.control.db import encryption, idempotency, secrets, snapshots
from space.control.db.database import Database
from space.control.db.templates import EVERYONE
from space.control.egress.keyring import Keyring
from space.control.scheduler.placer import Placer
from space.model.errors import CapacityUnavailable, ServiceUnavailable, SpaceError
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind
from space.rpc.worker.client import WorkerCalls

_LOOK_EVERY_S = 5
# For rows that a request wrote with the key that it had read just before a rotation.
_ROWS_EVERY_S = 3600
# Long enough for every api to have said that it still uses another key.
_QUIET_FOR = timedelta(seconds=3 * _LOOK_EVERY_S)
_RETRY_AFTER = timedelta(seconds=30)
_RETRY_DAMAGED_AFTER = timedelta(minutes=10)

_ADD_ALL = f"""
    INSERT INTO reencryptions AS old (name, key_id)
    SELECT name, $1 FROM (
        SELECT id FROM snapshots WHERE made_by <> '{OperationKind.FORK}'
        UNION ALL SELECT id FROM volumes
        UNION ALL SELECT digest COLLATE "C" FROM templates WHERE is_held
          AND digest NOT IN (SELECT digest FROM template_names WHERE organization_id = '{EVERYONE}')
    ) AS stored (name)
    ON CONFLICT (name) DO UPDATE SET key_id = $1, due_at = now(), pass = old.pass + 1
"""
_BEGIN_FIRST_PASS = """
    INSERT INTO seen_keys VALUES ($1, CASE WHEN $2 THEN now() END) ON CONFLICT DO NOTHING RETURNING true
"""
_IS_LATER_PASS_DUE = """
    key_id = $1 AND other_key_used_at + $2 < now() AND NOT EXISTS (
        SELECT FROM operations WHERE completed_at IS NULL AND started_at < other_key_used_at + $2
    ) AND NOT EXISTS (SELECT FROM builds WHERE completed_at IS NULL AND created_at < other_key_used_at + $2)
"""
_IS_UNFINISHED = """
    SELECT EXISTS (SELECT FROM reencryptions)
        OR EXISTS (SELECT FROM seen_keys WHERE key_id = $1 AND other_key_used_at IS NOT NULL)
"""
# Volumes first, since a create that mounts one has to wait for it.
_TAKE = """
    UPDATE reencryptions SET due_at = now() + $2 WHERE name = (
        SELECT name FROM reencryptions WHERE due_at <= now() AND (key_id = $1 OR is_plaintext)
        ORDER BY due_at, name DESC LIMIT 1 FOR UPDATE SKIP LOCKED
    ) RETURNING name, is_plaintext, pass
"""
_USERS_OF_TEMPLATE = """
    SELECT organization_id FROM template_names WHERE digest = $1
    UNION SELECT organization_id FROM build_cache WHERE digest = $1
    UNION SELECT organization_id FROM builds WHERE digest = $1
    UNION SELECT organization_id FROM snapshots WHERE template_digest = $1
    UNION SELECT organization_id FROM sandboxes WHERE template_digest = $1 AND state <> 'deleted'
"""

logger = logging.getLogger(__name__)


class Reencryption:
    def __init__(self, database: Database, placement: Placer) -> None:
        self._database = database
        self._placement = placement
        self._key_id: str | None = None
        self._rows_due_at = 0.0
        self._is_unfinished = False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for step in (self.report_keys, self.catch_up):
                group.create_task(_repeat(step), name=f"re-encryption's {step.__name__}")

    async def report_keys(self) -> None:
        """Puts off the later pass of each key but the one that this api encrypts everything with."""
        in_use = {self._database.keyring().current, *self._database.keys_in_use}
        async with self._database.connection() as connection:
            query = "UPDATE seen_keys SET other_key_used_at = now() WHERE key_id <> ANY ($1)"
            await connection.execute(query, list(in_use))

    async def catch_up(self) -> None:
        """Does all that is due."""
        keyring = self._database.keyring()
        if keyring.current != self._key_id or time.monotonic() > self._rows_due_at:
            await self._reencrypt_rows()
            async with self._database.transaction() as connection:
                if await connection.fetchval(_BEGIN_FIRST_PASS, keyring.current, len(keyring.keys) > 1):
                    await connection.execute(_ADD_ALL, keyring.current)
            self._key_id, self._rows_due_at = keyring.current, time.monotonic() + _ROWS_EVERY_S
        if not await self._has_work(keyring.current):
            return
        await self._begin_later_pass(keyring)
        while await self._next():
            pass
        await self._has_work(keyring.current)

    async def _has_work(self, key_id: str) -> bool:
        async with self._database.connection() as connection:
            is_unfinished: bool = await connection.fetchval(_IS_UNFINISHED, key_id)
        if self._is_unfinished and not is_unfinished:
            logger.info("every stored object is now encrypted under key %s", key_id)
        self._is_unfinished = is_unfinished
        return is_unfinished

    async def _reencrypt_rows(self) -> None:
        if unopened := await encryption.reencrypt_rows(self._database):
            logger.error("%d values in the database open with no key of the keyring", unopened)
        async with self._database.connection() as connection:
            await idempotency.sign_plain_digests(connection)

    async def _begin_later_pass(self, keyring: Keyring) -> None:
        """If nothing can be encrypting under another key any more."""
        async with self._database.connection() as connection:
            query = f"SELECT other_key_used_at FROM seen_keys WHERE {_IS_LATER_PASS_DUE}"
            if not (used_at := await connection.fetchval(query, keyring.current, _QUIET_FOR)):
                return
        await self._reencrypt_rows()
        async with self._database.transaction() as connection:
            if unopened := (await secrets.reseal(connection, keyring))[1]:
                logger.error("%d secrets open with no key of the keyring", unopened)
            query = """
                UPDATE seen_keys SET other_key_used_at = NULL WHERE (key_id, other_key_used_at) = ($1, $2)
                RETURNING true
            """
            if await connection.fetchval(query, keyring.current, used_at):
                await connection.execute(_ADD_ALL, keyring.current)

    async def encrypt_volumes(self, volume_ids: list[str]) -> None:
        """Before they are mounted, since a worker mounts no plaintext."""
        async with self._database.connection() as connection:
            query = "SELECT name, pass FROM reencryptions WHERE name = ANY ($1) AND is_plaintext"
            rows = await connection.fetch(query, volume_ids)
        for row in rows:
            await self._object(
                self._placement.any_node([]).worker, row["name"], row["pass"], is_plaintext=True
            )

    async def _next(self) -> bool:
        """False if none is due."""
        worker, key_id = self._placement.any_node([]).worker, self._database.keyring().current
        async with self._database.connection() as connection:
            if not (row := await connection.fetchrow(_TAKE, key_id, _RETRY_AFTER)):
                return False
        try:
            await self._object(worker, row["name"], row["pass"], is_plaintext=row["is_plaintext"])
        except SpaceError as error:
            logger.warning("cannot re-encrypt %s yet: %s", row["name"], error.message)
            if error.details.get("reason") not in ("store_damaged", "key_missing", "template_claimed"):
                return False
            async with self._database.connection() as connection:
                query = "UPDATE reencryptions SET due_at = now() + $2 WHERE name = $1"
                await connection.execute(query, row["name"], _RETRY_DAMAGED_AFTER)
        return True

    async def _object(self, worker: WorkerCalls, name: str, pass_number: int, *, is_plaintext: bool) -> None:
        """The collector may delete it meanwhile, so each kind looks afterwards for a copy left behind."""
        keyring = self._database.keyring()
        if name.startswith(IdKind.VOLUME):
            await self._volume(worker, keyring, name, is_plaintext)
        elif not name.startswith(IdKind.SNAPSHOT):
            await self._template(worker, keyring, name)
        elif not await self._snapshot(worker, keyring, name):
            return
        async with self._database.transaction() as connection:
            await connection.execute("UPDATE reencryptions SET is_plaintext = false WHERE name = $1", name)
            query = "DELETE FROM reencryptions WHERE name = $1 AND coalesce(key_id = $2, true) AND pass = $3"
            await connection.execute(query, name, keyring.current, pass_number)

    async def _snapshot(self, worker: WorkerCalls, keyring: Keyring, snapshot_id: str) -> bool:
        """False if it is being made or deleted."""
        async with self._database.connection() as connection:
            before = await snapshots.find(connection, snapshot_id)
        if before and before.state != "ready":
            return False
        if before and before.digest:
            keys = keyring.object_keys(before.organization_id)
            await worker.reencrypt_snapshot(snapshot_id, before.digest, keys)
        async with self._database.connection() as connection:
            after = await snapshots.find(connection, snapshot_id)
        if not after:
            await worker.forget(snapshot_id, True)
        return not after or after.state == "ready"

    async def _volume(
        self, worker: WorkerCalls, keyring: Keyring, volume_id: str, is_plaintext: bool
    ) -> None:
        query = "SELECT organization_id, saved_at FROM volumes WHERE id = $1 AND name IS NOT NULL"
        async with self._database.connection() as connection:
            before = await connection.fetchrow(query, volume_id)
        if before:
            keys = keyring.object_keys(before["organization_id"])
            await worker.reencrypt_volume(volume_id, keys, is_plaintext, bool(before["saved_at"]))
        async with self._database.connection() as connection:
            after = await connection.fetchrow(query, volume_id)
        if not after:
            await worker.forget_volume(volume_id)

    async def _template(self, worker: WorkerCalls, keyring: Keyring, digest: str) -> None:
        async with self._database.connection() as connection:
            users = [row[0] for row in await connection.fetch(_USERS_OF_TEMPLATE, digest)]
        if EVERYONE not in users:
            await worker.reencrypt_template(digest, [keyring.object_keys(user) for user in users])
        async with self._database.connection() as connection:
            # If nothing needs it, the collector removes it once more.
            await connection.execute("UPDATE templates SET is_held = true WHERE digest = $1", digest)


async def _repeat(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await step()
        except (ServiceUnavailable, CapacityUnavailable):
            pass
        except Exception:
            logger.exception("cannot re-encrypt stored data")
        await asyncio.sleep(_LOOK_EVERY_S)
