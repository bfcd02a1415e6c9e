"""Periodically saves each volume that a sandbox writes to, to the object store."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from space.control.db import snapshots, volumes
from space.control.db.database import Database
from space.control.fleet import Fleet
from space.control.loops import logging_failure
from space.control.records.sandboxes import SandboxRecord
from space.control.scheduler.placer import Placer
from space.model.errors import ServiceUnavailable, SpaceError
from space.model.object_keys import ObjectKeys
from space.rpc.worker import calls
from space.rpc.worker.messages import SavedVolume, VolumeAttachment
from space.tasks import Tasks

# A save copies the whole volume, so a large one gets at most a quarter of the time.
_DELAY_PER_SECOND_OF_SAVING = 3

logger = logging.getLogger(__name__)


@dataclass
class VolumeBackupController:
    _database: Database
    _fleet: Fleet
    _placer: Placer
    _tasks: Tasks
    _interval_s: int

    async def run(self) -> None:
        interval = timedelta(seconds=self._interval_s)
        while True:
            await asyncio.sleep(self._interval_s / 10)
            with logging_failure("cannot look for volumes to save"):
                for writer in await self._database.run(volumes.claim_due_writers, interval):
                    self._tasks.start(self._back_up(writer), f"saving the volumes of {writer.id}")

    async def _back_up(self, writer: SandboxRecord) -> None:
        with suppress(ServiceUnavailable):
            mounts = await self._database.run(volumes.list_attachments, writer, only_written=True)
            began_at = await self._database.now()
            try:
                with self._database.saving(writer.organization_id) as keys:
                    outcomes = await self._save(writer, mounts, keys)
            except SpaceError as error:
                logger.warning("cannot save the volumes of %s: %s", writer.id, error.message)
                outcomes = {mount.volume_id: SavedVolume(None, error.message, mount.mark) for mount in mounts}
            for volume_id, outcome in outcomes.items():
                delay = timedelta(seconds=_DELAY_PER_SECOND_OF_SAVING * outcome.took_s)
                exists = await self._database.run(
                    volumes.update_after_backup, writer.id, volume_id, outcome, began_at, delay
                )
                if not exists:  # It was released and deleted meanwhile.
                    await self._placer.any_node([]).worker.call(calls.DeleteVolume(volume_id))

    async def _save(
        self, writer: SandboxRecord, mounts: list[VolumeAttachment], keys: ObjectKeys
    ) -> dict[str, SavedVolume]:
        if not writer.is_stored:
            node = await self._fleet.get(writer.node)
            return await node.worker.call(calls.BackUpVolumes(writer.id, mounts, None, keys))
        snapshot = await self._database.run(snapshots.find, writer.snapshot_id)
        if not snapshot or not (unsaved := [mount for mount in mounts if mount.mark != snapshot.id]):
            return {}
        node = self._placer.any_node(snapshot.nodes)
        await self._placer.record_copy(snapshot, node)
        return await node.worker.call(calls.BackUpVolumes(writer.id, unsaved, snapshot.ref, keys))
