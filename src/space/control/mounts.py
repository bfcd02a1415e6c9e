"""What operations do for a sandbox's volumes."""

from space.control import snapshots, templates, volumes
from space.control.database import Database
from space.control.fleet import Node
from space.control.leases import Claim
from space.control.placement import Placement
from space.model.errors import Conflict, ServiceUnavailable, SpaceError
from space.rpc.messages import SavedVolume


class Mounts:
    def __init__(self, database: Database, placement: Placement) -> None:
        self._database = database
        self._placement = placement

    async def mount(self, held: Claim, node: Node) -> None:
        """For a machine that did not come from a snapshot of the sandbox, which has them already."""
        if held.sandbox.mounts:
            async with self._database.connection() as connection:
                mounts = await volumes.mounts_of(connection, held.sandbox)
                manifest = await templates.manifest_of(connection, held.sandbox.template_digest)
            await node.worker.mount_volumes(held.turn, mounts, manifest.user)

    async def release(self, held: Claim) -> None:
        """Saves the volumes that it writes to, before it is deleted."""
        if not held.sandbox.mounts:
            return
        async with self._database.connection() as connection:
            written = await volumes.mounts_of(connection, held.sandbox, only_written=True)
            last = await snapshots.find(connection, held.sandbox.snapshot_id)
        if not written:
            return
        fallback = last.saved if last and last.state == "ready" else None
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
