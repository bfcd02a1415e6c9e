"""Removes the data of snapshots, volumes and templates that nothing needs any more."""

import asyncio
import logging
from dataclasses import dataclass, field

from space.control.controllers import expiry
from space.control.db import snapshots, templates, volumes
from space.control.db.database import Database
from space.control.fleet import Fleet
from space.control.notifications import ANYTHING, Notifications
from space.control.scheduler.placer import Placer
from space.control.services.build_steps import BuildStepRouter
from space.model.errors import SpaceError
from space.model.lifecycle import OperationKind
from space.rpc.worker import calls
from space.rpc.worker.messages import DiskUsage
from space.settings import Settings

_AT_MOST_EVERY_S = 1
_RETRY_AFTER_S = 5
_EVERY_S = 30
_ANSWER_WITHIN_S = 10

logger = logging.getLogger(__name__)


@dataclass
class GarbageCollector:
    """Runs apart from the observer, so that an unavailable object store cannot block that."""

    _database: Database
    _fleet: Fleet
    _placer: Placer
    _notifications: Notifications
    _settings: Settings
    _collecting: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def run(self) -> None:
        with self._notifications.subscribe(ANYTHING) as subscription:
            while True:
                await asyncio.sleep(_AT_MOST_EVERY_S)
                try:
                    await self.collect()
                except SpaceError:
                    await subscription.wait(_RETRY_AFTER_S)
                    continue
                except Exception:
                    logger.exception("cannot collect unneeded data")
                await subscription.wait(_EVERY_S)

    async def collect(self) -> dict[str, int]:
        """Returns how many snapshots, volumes and templates it removed."""
        async with self._collecting:
            return {
                "snapshots": await self._snapshots(),
                "volumes": await self._volumes(),
                "templates": await self._templates(),
            }

    async def collect_everything(self, *, empty_caches: bool = False) -> dict[str, int]:
        """For an operator: also removes expired rows, cached files and unreferenced chunks."""
        removed = {"records": await expiry.prune(self._database, self._settings)} | await self.collect()
        # Nodes also do this by themselves.
        by_node = await self._fleet.ask_all(calls.CollectDisk(everything=empty_caches))
        removed["cache_bytes"] = sum(by_node.values())
        return removed | {"chunks": await self._placer.any_node([]).worker.call(calls.CollectGarbage())}

    async def disk_usage(self) -> dict[str, DiskUsage]:
        return await self._fleet.ask_all(calls.GetDiskUsage())

    async def _snapshots(self) -> int:
        unneeded = await self._database.run(snapshots.mark_garbage)
        # The host's copies first: while the store is unavailable, each failed save leaves one.
        for snapshot in unneeded:
            # An unreachable node keeps its copy until its cache needs the room.
            for node in self._fleet.reachable_nodes():
                if node.name in snapshot.nodes or self._fleet.single_node:
                    await node.worker.call(calls.DeleteSnapshot(snapshot.id, False))
        for snapshot in unneeded:
            if snapshot.made_by != OperationKind.FORK:
                await self._placer.any_node(snapshot.nodes).worker.call(
                    calls.DeleteSnapshot(snapshot.id, True)
                )
            await self._database.run(snapshots.purge, snapshot.id)
        return len(unneeded)

    async def _volumes(self) -> int:
        deleted = await self._database.run(volumes.list_deleted_ids)
        for volume_id in deleted:
            await self._placer.any_node([]).worker.call(calls.DeleteVolume(volume_id))
            # A node that is unreachable or late keeps its image until its cache needs the room.
            await self._fleet.ask_all(calls.DeleteVolumeImages(volume_id), _ANSWER_WITHIN_S)
            await self._database.run(volumes.purge, volume_id)
        return len(deleted)

    async def _templates(self) -> int:
        removed = 0
        while True:
            # The row stays locked until the files are gone, so a build that makes them anew comes after.
            async with self._database.transaction() as connection:
                if not (digest := await templates.claim_garbage(connection)):
                    return removed
                await BuildStepRouter(self._database, self._fleet).forget_template(digest)
            removed += 1
