"""Prepares each saved version of a volume once on this node, for all the sandboxes that only read it."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from weakref import WeakValueDictionary

from space.images import volumes
from space.installation import is_rootless
from space.linux import hardware
from space.model.errors import CapacityUnavailable
from space.model.shape import Shape
from space.model.volumes import copy_timeout_s
from space.rpc.worker import calls
from space.rpc.worker.messages import VolumeAttachment
from space.worker.node.fair_semaphore import FairSemaphore
from space.worker.storage import object_keys, pins, volume_images
from space.worker.storage.disk_buffer import DiskBuffer
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.volume_images import VolumeImage


@dataclass
class SharedVolumes:
    _storage: ObjectStorage
    _buffer: DiskBuffer

    def __post_init__(self) -> None:
        self._store = self._buffer.store
        self._unpackers = FairSemaphore(2 + hardware.cores() // 4)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def use(self, mounts: Sequence[VolumeAttachment], shape: Shape) -> AsyncIterator[list[VolumeImage]]:
        """Yields the image of each mount's last save. Without root there is none, and each agent unpacks."""
        with ExitStack() as held:
            images = []
            for mount in () if is_rootless() else mounts:
                directory = await self._find_or_prepare(mount, shape.volumes_mib[mount.index])
                opened = volume_images.opened(directory, shape.offset_mib(mount.index))
                images.append(held.enter_context(opened))
            yield images

    async def delete(self, call: calls.DeleteVolumeImages) -> None:
        async with self._lock(call.volume_id):
            await self._remove_images(call.volume_id)

    async def _find_or_prepare(self, mount: VolumeAttachment, size_mib: int) -> Path:
        """The caller must open the image before it next waits, or a later save could replace it."""
        directory, save = await self._locate(mount, size_mib)
        if directory.exists():
            return directory
        async with self._lock(mount.volume_id):
            if not directory.exists():  # The wait may have been for a later save's image.
                directory, save = await self._locate(mount, size_mib)
            if not directory.exists():
                await self._remove_images(mount.volume_id)
                await self._prepare(mount, size_mib, save, directory)
        return directory

    async def _locate(self, mount: VolumeAttachment, size_mib: int) -> tuple[Path, int]:
        """Asks the object store, as a writer's mount does, since the database can lag behind it."""
        save = await self._storage.find_volume_save(mount.volume_id, mount.last_save)
        name = f"{mount.volume_id}.{object_keys.required().owner}.{save}.{size_mib}"
        pins.take(directory := self._store.volumes_dir / name)
        return directory, save

    async def _prepare(self, mount: VolumeAttachment, size_mib: int, save: int, directory: Path) -> None:
        def require_room() -> None:
            """A small tar can take much room, as with a million empty directories."""
            if self._buffer.free_bytes() < 0:
                raise CapacityUnavailable(
                    f"the host's disk has no room for volume {mount.name}", resource="disk"
                )

        async with self._store.scratch() as scratch:
            tar = await self._storage.fetch_volume(mount.volume_id, save, scratch, is_copied=True)
            fill = partial(
                volumes.unpack, mount.name, tar, timeout_s=copy_timeout_s(size_mib), check=require_room
            )
            async with self._unpackers.hold(object_keys.required().owner):
                await volume_images.make(directory, size_mib, fill, scratch)

    async def _remove_images(self, volume_id: str) -> None:
        """Sandboxes that were started with them keep their own clones."""
        if images := list(self._store.volumes_dir.glob(f"{volume_id}.*")):
            async with self._store.scratch() as trash:
                for image in images:
                    with suppress(FileNotFoundError):  # The collector has just removed it.
                        image.rename(trash / image.name)

    def _lock(self, volume_id: str) -> asyncio.Lock:
        return self._locks.setdefault(volume_id, asyncio.Lock())
