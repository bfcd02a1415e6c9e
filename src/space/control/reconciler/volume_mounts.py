"""What operations do for a sandbox's volumes."""

import asyncio
from datetime import timedelta
from typing import cast

from space.control.db import snapshots, templates, volumes
from space.control.db.database import Database
from space.control.fleet import ConnectedNode
from space.control.records.leases import OperationLease
from space.control.records.sandboxes import SandboxRecord
from space.control.records.snapshots import SnapshotRecord
from space.control.records.volumes import VolumeUnsaved
from space.control.scheduler.placer import Placer
from space.model.errors import Conflict, ServiceUnavailable, SpaceError
from space.rpc.worker import calls
from space.rpc.worker.messages import Cause, SavedVolume, VolumeAttachment

_RETRY_BACKUP_EVERY_S = 0.25


class VolumeMounts:
    def __init__(self, database: Database, placer: Placer) -> None:
        self._database = database
        self._placer = placer

    async def list_shared(self, sandbox: SandboxRecord) -> tuple[VolumeAttachment, ...]:
        """Returns the saved volumes that the sandbox only reads, which a worker fills before it starts."""
        if not any(mount.is_read_only for mount in sandbox.mounts):
            return ()
        mounts = await self._database.run(volumes.list_attachments, sandbox)
        return tuple(mount for mount in mounts if mount.is_read_only and mount.is_saved)

    async def mount(
        self, lease: OperationLease, node: ConnectedNode, gone_back_to: SnapshotRecord | None = None
    ) -> str | None:
        """Mounts the volumes that the machine lacks, and returns any warning.

        After a crash, a later save replaces the copy in its snapshot.
        """
        if not lease.sandbox.mounts:
            return None
        async with self._database.connection() as connection:
            mounts = await volumes.list_attachments(
                connection, lease.sandbox, copied_at=gone_back_to.created_at if gone_back_to else None
            )
            manifest = await templates.get_manifest(connection, lease.sandbox.template_digest)
        return await node.worker.call(calls.MountVolumes(lease.fencing_token, mounts, manifest.user))

    async def back_up(self, lease: OperationLease, snapshot: SnapshotRecord) -> str | None:
        """Saves the volumes that the sandbox writes to from its stored snapshot, and returns any warning."""
        assert lease.keys
        sandbox = lease.sandbox
        while sandbox.writable_mounts:
            written = await self._database.run(volumes.list_attachments, sandbox, only_written=True)
            if not (unsaved := [mount for mount in written if mount.mark != snapshot.id]):
                break
            node, began_at = self._placer.any_node(snapshot.nodes), await self._database.now()
            await self._placer.record_copy(snapshot, node)
            outcomes = await node.worker.call(
                calls.BackUpVolumes(sandbox.id, unsaved, snapshot.ref, lease.keys)
            )
            for volume_id, outcome in outcomes.items():
                record = (sandbox.id, volume_id, outcome, began_at, timedelta())
                if not await self._database.run(volumes.update_after_backup, *record):
                    await node.worker.call(calls.DeleteVolume(volume_id))  # It was deleted meanwhile.
            if outcomes:
                return next(
                    (f"a volume is not saved: {o.failure}" for o in outcomes.values() if o.failure), None
                )
            await asyncio.sleep(_RETRY_BACKUP_EVERY_S)  # A periodic save is still under way.
        return None

    async def release(self, lease: OperationLease) -> None:
        """Saves the volumes that the sandbox writes to, before it is deleted."""
        if not lease.sandbox.mounts:
            return
        async with self._database.connection() as connection:
            last = await snapshots.find(connection, lease.sandbox.snapshot_id)
            copied_at = last.created_at if last and not lease.was_stored else None
            written = await volumes.list_attachments(
                connection, lease.sandbox, only_written=True, copied_at=copied_at
            )
        if not written:
            return
        is_outdated = any(mount.is_outdated for mount in written)
        fallback = last.ref if last and last.is_ready and not is_outdated else None
        node, cause = await self._placer.current_node(lease), lease.cause
        lost = SavedVolume(None, f"its writer's node, {lease.location.node}, was lost")
        try:
            if node or not lease.location.node:
                node = node or self._placer.any_node(last.nodes if last else [])
                saved = await node.worker.call(
                    calls.SaveVolumes(lease.fencing_token, written, fallback, cast(Cause, cause))
                )
            elif cause:
                saved = [lost for _ in written]
            else:
                raise Conflict(f"its node, {lease.location.node}, is lost")
        except ServiceUnavailable:
            raise
        except SpaceError as error:
            raise VolumeUnsaved(
                f"the sandbox was not deleted, since a volume could not be saved: {error.message}. "
                "To give up its changes, release the volume first",
                reason="volume_unsaved",
            ) from None
        async with self._database.transaction() as connection:
            for mount, outcome in zip(written, saved, strict=True):
                await volumes.release_writer(connection, lease.sandbox.id, mount.volume_id, outcome)


def copy_warning(sandbox: SandboxRecord) -> str | None:
    """Returns the warning for a fork of the sandbox, or a create from its snapshot."""
    if names := [mount.name for mount in sandbox.writable_mounts]:
        return f"a new sandbox has only a copy of volume {', '.join(names)}: its writes there are never saved"
    return None
