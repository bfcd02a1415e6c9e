"""What operations do for a sandbox's volumes."""

from space.control.db import snapshots, templates, volumes
from space.control.db.database import Database
from space.control.db.leases import OperationLease
from space.control.db.sandboxes import SandboxRecord
from space.control.db.snapshots import SnapshotRecord
from space.control.fleet import ConnectedNode
from space.control.scheduler.placer import Placer
from space.model.errors import Conflict, ServiceUnavailable, SpaceError
from space.model.lifecycle import State
from space.rpc.worker.messages import SavedVolume


class VolumeMounts:
    def __init__(self, database: Database, placement: Placer) -> None:
        self._database = database
        self._placement = placement

    async def mount(
        self, held: OperationLease, node: ConnectedNode, gone_back_to: SnapshotRecord | None = None
    ) -> None:
        """Those that the machine lacks. After a crash, a later save replaces the copy in its snapshot."""
        if held.sandbox.mounts:
            async with self._database.connection() as connection:
                mounts = await volumes.mounts_of(
                    connection, held.sandbox, copied_at=gone_back_to.created_at if gone_back_to else None
                )
                manifest = await templates.manifest_of(connection, held.sandbox.template_digest)
            await node.worker.mount_volumes(held.turn, mounts, manifest.user)

    async def release(self, held: OperationLease) -> None:
        """Saves the volumes that it writes to, before it is deleted."""
        if not held.sandbox.mounts:
            return
        async with self._database.connection() as connection:
            last = await snapshots.find(connection, held.sandbox.snapshot_id)
            copied_at = last.created_at if last and held.from_state != State.SUSPENDED else None
            written = await volumes.mounts_of(
                connection, held.sandbox, only_written=True, copied_at=copied_at
            )
        if not written:
            return
        is_outdated = any(mount.is_outdated for mount in written)
        fallback = last.saved if last and last.state == "ready" and not is_outdated else None
        node, cause = await self._placement.home(held), held.operation.arguments.get("cause")
        lost = SavedVolume(None, f"its writer's node, {held.place.node}, was lost")
        try:
            if node or not held.place.node:
                node = node or self._placement.any_node(last.nodes if last else [])
                saved = await node.worker.save_volumes(held.turn, written, fallback, cause)
            elif cause:
                saved = [lost for _ in written]
            else:
                raise Conflict(f"its node, {held.place.node}, is lost")
        except ServiceUnavailable:
            raise
        except SpaceError as error:
            raise volumes.Unsaved(
                f"the sandbox was not deleted, since a volume could not be saved: {error.message}. "
                "To give up its changes, release the volume first",
                reason="volume_unsaved",
            ) from None
        async with self._database.transaction() as connection:
            for mount, outcome in zip(written, saved, strict=True):
                await volumes.release(connection, held.sandbox.id, mount.volume_id, outcome)


def copies_of(sandbox: SandboxRecord) -> str | None:
    """A warning for whoever forks it, or creates a sandbox from its snapshot."""
    if names := [mount["name"] for mount in sandbox.mounts if not mount["is_read_only"]]:
        return f"a new sandbox has only a copy of volume {', '.join(names)}: its writes there are never saved"
    return None
