"""Creates, resizes and deletes volumes. A volume has at most one writer."""

from collections.abc import Sequence
from dataclasses import dataclass

from space.control.db import idempotency, quotas, volumes
from space.control.db.database import Connection
from space.control.notifications import Notifications
from space.control.records.callers import Caller, IdempotencyKey
from space.control.records.sandboxes import MountRecord
from space.control.records.volumes import VolumeRecord
from space.control.services.base import Service, query
from space.model.errors import Conflict, InvalidRequest, NotFound
from space.model.ids import IdKind
from space.model.tenancy import Quota
from space.model.volumes import MountRequest

_DEFAULT_MIB = 10_240


@dataclass
class VolumeService(Service):
    _notifications: Notifications

    get = query(volumes.get)
    list_page = query(volumes.list_page)

    async def create(
        self, caller: Caller, name: str, size_mib: int | None = None, key: IdempotencyKey | None = None
    ) -> VolumeRecord:
        if name.lower().startswith(f"{IdKind.VOLUME}_"):
            raise InvalidRequest(f"name must not begin with {IdKind.VOLUME}_", field="name")
        volume_id = IdKind.VOLUME.new()
        async with self._database.transaction() as connection:
            if earlier_id := await idempotency.claim(connection, key, volume_id):
                return await volumes.get(connection, caller, earlier_id)
            volume = await volumes.insert(connection, caller, volume_id, name, size_mib or _DEFAULT_MIB)
            await quotas.enforce(connection, caller.organization_id, Quota.STORAGE)
        return volume

    async def resize(self, caller: Caller, id_or_name: str, size_mib: int) -> VolumeRecord:
        async with self._database.transaction() as connection:
            volume = await volumes.get(connection, caller, id_or_name, lock=True)
            if size_mib < volume.size_mib:
                raise InvalidRequest(
                    f"a volume cannot shrink, and this has {volume.size_mib} MiB", field="size_mib"
                )
            _require_no_writer(volume)
            await volumes.update_size(connection, volume.id, size_mib)
            await quotas.enforce(connection, caller.organization_id, Quota.STORAGE)
            return await volumes.get(connection, caller, volume.id)

    async def release(self, caller: Caller, id_or_name: str, writer_id: str | None) -> VolumeRecord:
        """Given `writer_id`, it refuses to discard the changes of any other sandbox."""
        async with self._database.transaction() as connection:
            volume = await volumes.get(connection, caller, id_or_name)
            if writer_id and volume.writer_id not in (writer_id, None):
                raise Conflict(
                    f"another sandbox, {volume.writer_id}, writes to volume {volume.name} now",
                    reason="volume_in_use",
                    sandbox_id=volume.writer_id,
                )
            await volumes.detach_writer(connection, volume)
            return await volumes.get(connection, caller, volume.id)

    async def delete(self, caller: Caller, id_or_name: str) -> None:
        async with self._database.transaction() as connection:
            volume = await volumes.get(connection, caller, id_or_name, lock=True)
            _require_no_writer(volume)
            await volumes.delete(connection, volume.id)
        self._notifications.publish()


async def lock_for_mounts(
    connection: Connection, caller: Caller, requests: Sequence[MountRequest]
) -> list[MountRecord]:
    """Returns a new sandbox's mounts. The volumes stay locked for `set_writer`, in the same transaction."""
    try:
        ids = [(await volumes.get(connection, caller, request.volume)).id for request in requests]
        # In the order of the ids, so that two creates cannot deadlock.
        locked = {each: await volumes.get(connection, caller, each, lock=True) for each in sorted(ids)}
    except NotFound as error:
        raise InvalidRequest(error.message, field="volume_mounts") from None
    if len(locked) < len(ids):
        raise InvalidRequest("volume_mounts: a volume is mounted twice", field="volume_mounts")
    mounts = []
    for request, volume in zip(requests, (locked[each] for each in ids), strict=True):
        if not request.is_read_only:
            _require_no_writer(volume)
        mounts.append(
            MountRecord(volume.id, volume.name, volume.size_mib, request.path, request.is_read_only)
        )
    return mounts


def _require_no_writer(volume: VolumeRecord) -> None:
    if volume.writer_id:
        raise Conflict(
            f"{volume.writer_id} writes to volume {volume.name}; deleting that sandbox saves and releases it",
            reason="volume_in_use",
            sandbox_id=volume.writer_id,
        )
