"""What operations do for a sandbox's volumes."""

from space.control import snapshots, templates, volumes
from space.control.database import Database
from space.control.leases import Claim
from space.control.substrates.interface import Substrate
from space.model.errors import CapacityUnavailable, HostError, OperationFailed, ServiceUnavailable, SpaceError


class Mounts:
    def __init__(self, database: Database, substrate: Substrate) -> None:
        self._database = database
        self._substrate = substrate

    async def mount(self, held: Claim) -> None:
        """For a machine that did not come from a snapshot of the sandbox, which has them already."""
        if held.sandbox.mounts:
            async with self._database.connection() as connection:
                mounts = await volumes.mounts_of(connection, held.sandbox)
                manifest = await templates.manifest_of(connection, held.sandbox.template_digest)
            await self._substrate.mount_volumes(held.turn, mounts, manifest.user)

    async def release(self, held: Claim) -> None:
        """Saves the volumes that it writes to, before it is deleted."""
        if not held.sandbox.mounts:
            return
        async with self._database.connection() as connection:
            written = await volumes.mounts_of(connection, held.sandbox, only_written=True)
            last = await snapshots.find(connection, held.sandbox.snapshot_id)
        if not written:
            return
        why_not = f"the files of its writer {held.sandbox.id} were gone"
        sizes: list[int | None] = [None for _ in written]
        try:
            fallback = last.saved if last and last.state == "ready" else None
            sizes = await self._substrate.save_volumes(held.turn, written, fallback)
        except ServiceUnavailable:
            raise
        except SpaceError as error:
            # A guest must not be able to outlive its time by refusing. What a person asked can wait.
            is_the_hosts = isinstance(error, OperationFailed | CapacityUnavailable | HostError)
            if "cause" not in held.operation.arguments or is_the_hosts:
                raise volumes.Unsaved(
                    f"the sandbox was not deleted, since a volume could not be saved: {error.message}. "
                    "To give up its changes, release the volume first",
                    reason="volume_unsaved",
                ) from None
            why_not = f"the changes of {held.sandbox.id} could not be saved: {error.message}"
        async with self._database.connection() as connection:
            by_id = {mount.volume_id: size for mount, size in zip(written, sizes, strict=True)}
            await volumes.release(connection, held.sandbox.id, by_id, why_not)
