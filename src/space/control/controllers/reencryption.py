"""Brings stored data under the current key: an earlier release's plaintext, and an earlier key's data.

An object leaves the table `reencryptions` only once a worker has done it, and that is safe to repeat.
A save that began with other keys can land after that, so every object is listed again once none is left.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta

from space.control.db import encryption, idempotency, reencryptions, secrets, snapshots, templates, volumes
from space.control.db.database import Database
from space.control.keyring import Keyring
from space.control.records.encryption import EVERYONE, ReencryptionTask
from space.control.scheduler.placer import Placer
from space.model.errors import CapacityUnavailable, ServiceUnavailable, SpaceError
from space.model.ids import IdKind
from space.rpc.worker import calls
from space.rpc.worker.client import BaseWorkerClient

_CHECK_EVERY_S = 5
# For rows that a request wrote with the key that it had read just before a rotation.
_ROWS_EVERY_S = 3600
# Long enough for every api to have said that it still uses another key.
_QUIET_FOR = timedelta(seconds=3 * _CHECK_EVERY_S)
_RETRY_AFTER = timedelta(seconds=30)
_RETRY_DAMAGED_AFTER = timedelta(minutes=10)


logger = logging.getLogger(__name__)


class Reencryption:
    def __init__(self, database: Database, placer: Placer) -> None:
        self._database = database
        self._placer = placer
        self._key_id: str | None = None
        self._rows_due_at = 0.0
        self._is_unfinished = False

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for step in (self.report_keys, self.catch_up):
                group.create_task(_repeat(step), name=f"re-encryption's {step.__name__}")

    async def report_keys(self) -> None:
        """Postpones the later pass of every key but the one that this api encrypts everything with."""
        in_use = {self._database.keyring().current, *self._database.keys_in_use}
        await self._database.run(reencryptions.postpone_later_passes, in_use)

    async def catch_up(self) -> None:
        """Re-encrypts all that is due."""
        keyring = self._database.keyring()
        if keyring.current != self._key_id or time.monotonic() > self._rows_due_at:
            await self._reencrypt_rows()
            async with self._database.transaction() as connection:
                await reencryptions.begin_first_pass(
                    connection, keyring.current, has_other_keys=len(keyring.keys) > 1
                )
            self._key_id, self._rows_due_at = keyring.current, time.monotonic() + _ROWS_EVERY_S
        if not await self._has_work(keyring.current):
            return
        await self._begin_later_pass(keyring)
        while await self._reencrypt_next():
            pass
        await self._has_work(keyring.current)

    async def _has_work(self, key_id: str) -> bool:
        is_unfinished = await self._database.run(reencryptions.is_unfinished, key_id)
        if self._is_unfinished and not is_unfinished:
            logger.info("every stored object is now encrypted under key %s", key_id)
        self._is_unfinished = is_unfinished
        return is_unfinished

    async def _reencrypt_rows(self) -> None:
        if failures := await encryption.reencrypt_rows(self._database):
            logger.error("%d values in the database open with no key of the keyring", failures)
        await self._database.run(idempotency.sign_plain_digests)

    async def _begin_later_pass(self, keyring: Keyring) -> None:
        """Lists every object again, if nothing can be encrypting under another key any more."""
        used_at = await self._database.run(reencryptions.find_due_later_pass, keyring.current, _QUIET_FOR)
        if not used_at:
            return
        await self._reencrypt_rows()
        async with self._database.transaction() as connection:
            if failures := (await secrets.reencrypt(connection, keyring))[1]:
                logger.error("%d secrets open with no key of the keyring", failures)
            await reencryptions.begin_later_pass(connection, keyring.current, used_at)

    async def encrypt_volumes(self, volume_ids: list[str]) -> None:
        """Encrypts volumes before they are mounted, since a worker mounts no plaintext."""
        tasks = await self._database.run(reencryptions.list_plaintext, volume_ids)
        for task in tasks:
            await self._reencrypt(self._placer.any_node([]).worker, task)

    async def _reencrypt_next(self) -> bool:
        """Returns False if no object is due."""
        worker, key_id = self._placer.any_node([]).worker, self._database.keyring().current
        if not (task := await self._database.run(reencryptions.claim_next, key_id, _RETRY_AFTER)):
            return False
        try:
            await self._reencrypt(worker, task)
        except SpaceError as error:
            logger.warning("cannot re-encrypt %s yet: %s", task.name, error.message)
            if error.details.get("reason") not in ("store_damaged", "key_missing", "template_claimed"):
                return False
            await self._database.run(reencryptions.postpone, task, _RETRY_DAMAGED_AFTER)
        return True

    async def _reencrypt(self, worker: BaseWorkerClient, task: ReencryptionTask) -> None:
        """The garbage collector may delete the object meanwhile, so each kind then checks for a leftover
        copy.
        """
        keyring, name = self._database.keyring(), task.name
        if name.startswith(IdKind.VOLUME):
            await self._reencrypt_volume(worker, keyring, name, task.is_plaintext)
        elif not name.startswith(IdKind.SNAPSHOT):
            await self._reencrypt_template(worker, keyring, name)
        elif not await self._reencrypt_snapshot(worker, keyring, name):
            return
        async with self._database.transaction() as connection:
            await reencryptions.finish(connection, task, keyring.current)

    async def _reencrypt_snapshot(self, worker: BaseWorkerClient, keyring: Keyring, snapshot_id: str) -> bool:
        """Returns False if the snapshot is being created or deleted."""
        before = await self._database.run(snapshots.find, snapshot_id)
        if before and not before.is_ready:
            return False
        if before and before.digest:
            keys = keyring.object_keys(before.organization_id)
            await worker.call(calls.ReencryptSnapshot(snapshot_id, before.digest, keys))
        after = await self._database.run(snapshots.find, snapshot_id)
        if not after:
            await worker.call(calls.DeleteSnapshot(snapshot_id, True))
        return not after or after.is_ready

    async def _reencrypt_volume(
        self, worker: BaseWorkerClient, keyring: Keyring, volume_id: str, is_plaintext: bool
    ) -> None:
        if before := await self._database.run(volumes.find, volume_id):
            keys = keyring.object_keys(before.organization_id)
            await worker.call(calls.ReencryptVolume(volume_id, keys, is_plaintext, bool(before.saved_at)))
        if not await self._database.run(volumes.find, volume_id):
            await worker.call(calls.DeleteVolume(volume_id))

    async def _reencrypt_template(self, worker: BaseWorkerClient, keyring: Keyring, digest: str) -> None:
        users = await self._database.run(templates.list_users, digest)
        if EVERYONE not in users:
            await worker.call(calls.ReencryptTemplate(digest, [keyring.object_keys(user) for user in users]))
        await self._database.run(templates.mark_has_files, digest)


async def _repeat(step: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await step()
        except (ServiceUnavailable, CapacityUnavailable):
            pass
        except Exception:
            logger.exception("cannot re-encrypt stored data")
        await asyncio.sleep(_CHECK_EVERY_S)
