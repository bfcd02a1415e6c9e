"""A template in the forms that runtimes use: a directory, or a disk image."""

import asyncio
import copy
import fcntl
import os
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Self

from space.images.ext4 import make_ext4
from space.images.templates import TemplateStore
from space.linux import files
from space.linux.commands import run
from space.model.digests import hex_of
from space.model.shape import Shape
from space.model.template import Manifest
from space.worker.storage import overlay
from space.worker.storage.local_store import LocalStore

_MAX_DISKS = 16
_MAX_ROOTS = 16


class TemplateFiles:
    def __init__(self, templates: TemplateStore, store: LocalStore) -> None:
        self._templates = templates
        self._store = store
        self._disk: Path | None = None
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def manifest(self, template: str) -> Manifest:
        return self._templates.manifest(template)

    async def root(self, template: str) -> Path:
        """Returns the unpacked tree, which sandboxes share and none may write to."""
        async with self._locks[self._name(template)]:
            return await self._root(template)

    @asynccontextmanager
    async def leased_root(self, template: str) -> AsyncIterator[tuple[Path, int]]:
        """Yields the tree, and a descriptor that keeps it from removal while any process has it open."""
        async with self._locks[name := self._name(template)]:
            is_new = not (self._store.roots_dir / name).exists()
            root = await self._root(template)
            lease = os.open(_lease_of(root), os.O_RDONLY | os.O_CREAT, 0o600)
            fcntl.flock(lease, fcntl.LOCK_SH)
        try:
            if is_new:
                await self._trim()
            yield root, lease
        finally:
            os.close(lease)

    def with_disk(self, disk: Path) -> Self:
        """Returns a copy that clones `disk`, for a machine that boots from a disk of its own."""
        other = copy.copy(self)
        other._disk = disk
        return other

    async def clone_disk(self, template: str, shape: Shape, target: Path) -> None:
        """Makes an ext4 image of the template, followed by an empty one for each volume."""
        if not self._disk:
            await self.clone_image(
                template,
                str(shape.disk_mib),
                lambda root, disk: make_ext4(root, disk, shape.disk_mib),
                target,
            )
            await self._add_empty(target, shape.filesystems_mib[1:])
            return
        await asyncio.to_thread(files.clone, self._disk, target)
        if self._disk.name == overlay.DISK:
            await self._merge_layers(template, shape, self._disk, target)

    async def clone_overlay_disk(self, shape: Shape, target: Path) -> None:
        if not self._disk:
            await self._add_empty(target, shape.filesystems_mib)
        else:
            assert self._disk.name == overlay.DISK
            await asyncio.to_thread(files.clone, self._disk, target)

    async def clone_image(
        self, template: str, key: str, make: Callable[[Path, Path], None], target: Path
    ) -> None:
        """Clones the file that `make(root, path)` makes once for each root filesystem and key."""
        disk = self._store.disks_dir / f"{(name := self._name(template))}-{key}"
        async with self._locks[name]:
            if not disk.exists():
                root = await self._root(template)
                await _ensure(disk, lambda partial: make(root, partial))
            os.utime(disk)
            files.clone(disk, target)
        await self._trim()

    async def remove_for(self, rootfs: str) -> None:
        for directory in (self._store.disks_dir, self._store.roots_dir):
            await self._discard(list(directory.glob(f"{hex_of(rootfs)}*")))

    def _name(self, template: str) -> str:
        return hex_of(self.manifest(template).rootfs)

    async def _root(self, template: str) -> Path:
        root = self._store.roots_dir / self._name(template)
        await _ensure(root, lambda partial: self._templates.unpack(template, partial))
        os.utime(root)
        return root

    async def _add_empty(self, target: Path, filesystems_mib: list[tuple[int, int]]) -> None:
        for offset_mib, size_mib in filesystems_mib:
            async with self._store.scratch() as empty:
                await asyncio.to_thread(make_ext4, empty, target, size_mib, offset_mib=offset_mib)

    async def _merge_layers(self, template: str, shape: Shape, overlay_disk: Path, target: Path) -> None:
        """Writes the template and the changes to it over the first filesystem of `target`."""
        await asyncio.to_thread(run, ["fallocate", "--punch-hole", f"--length={shape.disk_mib}MiB", target])
        async with self._store.scratch() as scratch, self.leased_root(template) as (root, _):
            await asyncio.to_thread(files.clone, overlay_disk, image := scratch / overlay.DISK)
            async with overlay.mounted(root, image, shape, at := scratch / "mounts", None) as namespace:
                await namespace.call(lambda: make_ext4(at / "root", target, shape.disk_mib))

    async def _trim(self) -> None:
        """Evicts the least recently used, or every template and size ever asked for would stay."""
        for directory, kept in ((self._store.disks_dir, _MAX_DISKS), (self._store.roots_dir, _MAX_ROOTS)):
            await self._discard(
                sorted(directory.glob("[!.]*"), key=lambda path: -path.stat().st_mtime)[kept:]
            )

    async def _discard(self, paths: list[Path]) -> None:
        if unused := [path for path in paths if not self._locks[path.name.partition("-")[0]].locked()]:
            async with self._store.scratch() as trash:
                for path in unused:
                    with suppress(BlockingIOError), files.locked(_lease_of(path), wait=False):
                        path.rename(trash / path.name)
                        _lease_of(path).unlink()


def _lease_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.lease")


async def _ensure(target: Path, make: Callable[[Path], None]) -> None:
    def build() -> None:
        with files.building(target) as partial:
            make(partial)

    if not target.exists():
        await asyncio.to_thread(build)
