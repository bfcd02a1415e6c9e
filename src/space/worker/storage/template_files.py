"""A template in the forms that runtimes use: a directory for each layer, or a disk image."""

import asyncio
import copy
import fcntl
import logging
import os
import tempfile
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Self
from weakref import WeakValueDictionary

from space.images.ext4 import make_ext4
from space.images.templates import TemplateStore
from space.linux import files
from space.linux.commands import run
from space.model.digests import hex_of
from space.model.errors import HostError
from space.model.shape import Shape
from space.model.template import Manifest, stack_id
from space.rpc.worker.messages import MachineSpec
from space.worker.storage import disk_layers, overlay, pins
from space.worker.storage.local_store import LocalStore
from space.worker.storage.volume_images import VolumeImage

GUEST_IMAGE_SUFFIX = ".erofs"

logger = logging.getLogger(__name__)


class TemplateFiles:
    def __init__(self, templates: TemplateStore, store: LocalStore) -> None:
        self._templates = templates
        self._store = store
        self._disk: Path | None = None
        self._volumes: Sequence[VolumeImage] = ()
        self._locks: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()

    def manifest(self, template: str) -> Manifest:
        return self._templates.manifest(template)

    async def unpack(self, template: str) -> list[Path]:
        """Returns each layer's tree, lowest first. Sandboxes share them, and none may write to them."""
        async with self.leased_layers(template) as (trees, _):
            return trees

    @asynccontextmanager
    async def leased_layers(self, template: str) -> AsyncIterator[tuple[list[Path], tuple[int, ...]]]:
        """Yields the trees, and descriptors that keep them from removal while any process has them open."""
        stack = self.manifest(template).stack
        pins.take(*map(self.tree_path, stack))
        with ExitStack() as held:
            leases = tuple([await self._lease_tree(template, layer, held) for layer in stack])
            yield [self.tree_path(layer) for layer in stack], leases

    def tree_path(self, layer: str) -> Path:
        return self._store.roots_dir / hex_of(layer)

    def image_path(self, stack: Sequence[str], disk_mib: int) -> Path:
        """The image that was made a layer at a time. The images of lower stacks share its blocks."""
        return self._store.disks_dir / f"{stack_id(stack)}-{disk_mib}-layered"

    def guest_image_path(self, stack: Sequence[str], environment: str) -> Path:
        return self._store.disks_dir / f"{stack_id(stack)}-{hex_of(environment)[:32]}{GUEST_IMAGE_SUFFIX}"

    async def guest_image(self, spec: MachineSpec, make: Callable[[list[Path], Path], None]) -> Path:
        """Returns the one read-only image of a template and a system. `make` gets the tars and a target."""

        def build() -> None:
            tars = [self._templates.checked_tar(spec.template, layer) for layer in stack]
            with tempfile.TemporaryDirectory(dir=self._store.scratch_dir) as scratch:
                make(tars, unfinished := Path(scratch, "image"))
                files.sync(unfinished)
                unfinished.rename(image)

        stack = self.manifest(spec.template).stack
        pins.take(image := self.guest_image_path(stack, spec.environment))
        async with self._lock(image):
            if not image.exists():
                await asyncio.to_thread(build)
            os.utime(image)
        return image

    def with_disk(self, disk: Path) -> Self:
        """Returns a copy that clones `disk`, for a machine that boots from a disk of its own."""
        other = copy.copy(self)
        other._disk = disk
        return other

    def with_volumes(self, volumes: Sequence[VolumeImage]) -> Self:
        """Returns a copy whose `clone_saved_disk` and `clone_overlay_disk` put these in the disk."""
        other = copy.copy(self)
        other._volumes = volumes
        return other

    async def clone_saved_disk(self, disk: Path, target: Path) -> None:
        """Clones a snapshot's disk, for a machine that is restored from it."""
        await asyncio.to_thread(files.clone, disk, target)
        await self._add_volumes(target)

    async def clone_disk(self, template: str, shape: Shape, target: Path) -> None:
        """Makes an ext4 image of the template, followed by an empty one for each volume."""
        if not self._disk:
            try:
                await self._clone_stack(template, self.manifest(template).stack, shape.disk_mib, target)
            except (HostError, OSError) as error:  # Lower layers may not fit until upper ones remove files.
                logger.warning(
                    "the disk of template %s shares nothing with other templates: %s", template, error
                )
                async with self._store.scratch() as scratch:
                    await self._add_empty(empty := scratch / overlay.DISK, shape.filesystems_mib)
                    await self._merge_layers(template, shape, empty, target)
            await self._add_empty(target, shape.filesystems_mib[1:])
            return
        await asyncio.to_thread(files.clone, self._disk, target)
        if self._disk.name == overlay.DISK:
            hole = ["fallocate", "--punch-hole", f"--length={shape.disk_mib}MiB"]
            await asyncio.to_thread(run, [*hole, target])
            await self._merge_layers(template, shape, self._disk, target)

    async def clone_overlay_disk(self, shape: Shape, target: Path) -> None:
        if not self._disk:
            await self._add_empty(target, shape.filesystems_mib)
        else:
            assert self._disk.name == overlay.DISK
            await asyncio.to_thread(files.clone, self._disk, target)
        await self._add_volumes(target)

    async def remove_for(self, stack: list[str]) -> None:
        """Removes what was made from a removed template's layers, unless another template uses it."""
        others = (await asyncio.to_thread(self._templates.stacks)).values()
        trees = map(self.tree_path, set(stack).difference(*others))
        images = [
            image
            for lower in (stack[:depth] for depth in range(1, len(stack) + 1))
            if not any(other[: len(lower)] == lower for other in others)
            for image in self._store.disks_dir.glob(f"{stack_id(lower)}-*")
        ]
        for paths in (images, [tree for tree in trees if tree.exists()]):
            await self._discard(paths)

    def _lock(self, path: Path) -> asyncio.Lock:
        return self._locks.setdefault(path, asyncio.Lock())

    async def _lease_tree(self, template: str, layer: str, held: ExitStack) -> int:
        pins.take(tree := self.tree_path(layer))
        async with self._lock(tree):
            if not tree.exists():
                await asyncio.to_thread(self._make_tree, template, layer)
            os.utime(tree)
            held.callback(os.close, lease := os.open(_lease_of(tree), os.O_RDONLY | os.O_CREAT, 0o600))
            fcntl.flock(lease, fcntl.LOCK_SH)
        return lease

    def _make_tree(self, template: str, layer: str) -> None:
        """It works in a directory of its own, since it outlasts a canceled caller, and so the lock."""
        with tempfile.TemporaryDirectory(dir=self._store.scratch_dir) as scratch:
            self._templates.unpack(template, layer, unfinished := Path(scratch, "tree"))
            files.sync_tree(unfinished)
            if not (tree := self.tree_path(layer)).exists():
                unfinished.rename(tree)

    async def _clone_stack(self, template: str, stack: list[str], disk_mib: int, target: Path) -> None:
        """Clones the image of these layers, which is itself a clone of the image below the highest."""
        pins.take(image := self.image_path(stack, disk_mib))
        async with self._lock(image):
            if not image.exists():
                async with self._store.scratch() as scratch:
                    await self._make_image(template, stack, disk_mib, scratch)
                    await asyncio.to_thread(files.sync, scratch / "image")
                    (scratch / "image").rename(image)
            os.utime(image)
            files.clone(image, target)

    async def _make_image(self, template: str, stack: list[str], disk_mib: int, scratch: Path) -> None:
        (*lower, layer), image, tree = stack, scratch / "image", None
        with ExitStack() as held:
            if lower:
                await self._clone_stack(template, lower, disk_mib, image)
                await self._lease_tree(template, layer, held)
                tree = self.tree_path(layer)
            else:
                await self._add_empty(image, [(0, disk_mib)])
            (at := scratch / "mounts").mkdir()
            await disk_layers.add_layer(image, tree, partial(self._templates.unpack, template, layer), at)

    async def _add_empty(self, target: Path, filesystems_mib: list[tuple[int, int]]) -> None:
        for offset_mib, size_mib in filesystems_mib:
            async with self._store.scratch() as empty:
                await asyncio.to_thread(make_ext4, empty, target, size_mib, offset_mib=offset_mib)

    async def _add_volumes(self, disk: Path) -> None:
        for volume in self._volumes:
            await asyncio.to_thread(volume.clone_into, disk)

    async def _merge_layers(self, template: str, shape: Shape, overlay_disk: Path, target: Path) -> None:
        """Writes the template and the changes to it as the first filesystem of `target`."""
        async with self._store.scratch() as scratch, self.leased_layers(template) as (trees, _):
            await asyncio.to_thread(files.clone, overlay_disk, image := scratch / overlay.DISK)
            async with overlay.mounted(trees, image, shape, at := scratch / "mounts", None) as namespace:
                await namespace.call(lambda: make_ext4(at / "root", target, shape.disk_mib))

    async def _discard(self, paths: list[Path]) -> None:
        if unused := [path for path in paths if not self._lock(path).locked()]:
            async with self._store.scratch() as trash:
                for path in unused:
                    with suppress(FileNotFoundError):  # The collector has just removed it.
                        detach_unleased(path, trash / path.name)


def detach_unleased(path: Path, trash: Path) -> bool:
    """Moves a tree or an image away, unless a machine has its lease."""
    with suppress(BlockingIOError), files.locked(_lease_of(path), wait=False):
        _lease_of(path).unlink()
        path.rename(trash)
        return True
    return False


def _lease_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.lease")
