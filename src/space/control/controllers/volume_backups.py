"""Periodically saves each volume that a sandbox writes to, to the object store."""

import asyncio
import logging
from contextlib import suppress
from datetime import timedelta

from space.control.db import snapshots, volumes
from space.control.db.database import Database
from space.control.fleet import Fleet
from space.control.records.sandboxes import SandboxRecord
from space.control.scheduler.placer import Placer
from space.model.errors import ServiceUnavailable, SpaceError
from space.model.lifecycle import State
from space.model.object_keys import ObjectKeys
from space.rpc.worker import calls
from space.rpc.worker.messages import SavedVolume, VolumeAttachment
from space.tasks import Tasks

# A save copies the whole volume, so a large one gets at most a quarter of the time.
_DELAY_PER_SECOND_OF_SAVING = 3

logger = logging.getLogger(__name__)


class VolumeBackupController:
    def __init__(
        self, database: Database, fleet: Fleet, placer: Placer, tasks: Tasks, interval_s: int
    ) -> None:
        self._database = database
        self._fleet = fleet
        self._placer = placer
        self._tasks = tasks
        self._interval = timedelta(seconds=interval_s)

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._interval.total_seconds() / 10)
            try:
                async with self._database.connection() as connection:
                    for writer in await volumes.claim_due_writers(connection, self._interval):
                        self._tasks.start(self._back_up(writer), f"saving the volumes of {writer.id}")
            except ServiceUnavailable:
                pass
            except Exception:
                logger.exception("cannot look for volumes to save")

    async def _back_up(self, writer: SandboxRecord) -> None:
        with suppress(ServiceUnavailable):
            async with self._database.connection() as connection:
                mounts = await volumes.list_attachments(connection, writer, only_written=True)
            began_at = await self._database.now()
            try:
                with self._database.saving(writer.organization_id) as keys:
                    outcomes = await self._save(writer, mounts, keys)
            except SpaceError as error:
                logger.warning("cannot save the volumes of %s: %s", writer.id, error.message)
                outcomes = {mount.volume_id: SavedVolume(None, error.message, mount.mark) for mount in mounts}
            for volume_id, outcome in outcomes.items():
                delay = timedelta(seconds=_DELAY_PER_SECOND_OF_SAVING * outcome.took_s)
                async with self._database.connection() as connection:
                    exists = await volumes.update_after_backup(
                        connection, writer.id, volume_id, outcome, began_at, delay
                    )
                if not exists:  # It was released and deleted meanwhile.
                    await self._placer.any_node([]).worker.call(calls.DeleteVolume(volume_id))

    async def _save(
        self, writer: SandboxRecord, mounts: list[VolumeAttachment], keys: ObjectKeys
    ) -> dict[str, SavedVolume]:
        if writer.state != State.SUSPENDED:
            node = await self._fleet.get(writer.node)
            return await node.worker.call(calls.BackUpVolumes(writer.id, mounts, None, keys))
        async with self._database.connection() as connection:
            snapshot = await snapshots.find(connection, writer.snapshot_id)
        if not snapshot or not (unsaved := [mount for mount in mounts if mount.mark != snapshot.id]):
            return {}
        node = self._placer.any_node(snapshot.nodes)
        await self._placer.record_copy(snapshot, node)
        return await node.worker.call(calls.BackUpVolumes(writer.id, unsaved, snapshot.ref, keys))
