"""A template in the forms that runtimes use: a directory, or a disk image."""

import asyncio
import copy
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Self

from space.images.ext4 import make_ext4
from space.images.templates import Templates
from space.linux import files
from space.model.digests import hex_of
from space.model.template import Manifest
from space.worker.store import Store

_KEPT_DISKS = 8


class TemplateFiles:
    def __init__(self, templates: Templates, store: Store) -> None:
        self._templates = templates
        self._store = store
        self._disk: Path | None = None
        self._locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    def manifest(self, template: str) -> Manifest:
        return self._templates.manifest(template)

    async def root(self, template: str) -> Path:
        """The unpacked tree, which sandboxes share and none may write to."""
        async with self._locks[template]:
            return await self._root(template)

    def with_disk(self, disk: Path) -> Self:
        """The same, for a machine that boots from a disk of its own."""
        other = copy.copy(self)
        other._disk = disk
        return other

    async def clone_disk(self, template: str, size_mib: int, target: Path) -> None:
        if self._disk:
            await asyncio.to_thread(files.clone, self._disk, target)
            return
        await self.clone_image(
            template, str(size_mib), lambda root, disk: make_ext4(root, disk, size_mib), target
        )

    async def clone_image(
        self, template: str, key: str, make: Callable[[Path, Path], None], target: Path
    ) -> None:
        """A copy of the file that `make(root, path)` makes, once for each template and key."""
        disk = self._store.disks_dir / f"{hex_of(template)}-{key}"
        async with self._locks[template]:
            root = await self._root(template)
            await _ensure(disk, lambda partial: make(root, partial))
            os.utime(disk)
            files.clone(disk, target)
        # Every size that a caller asks for would otherwise stay for good.
        for old in sorted(self._store.disks_dir.glob("[!.]*"), key=lambda path: -path.stat().st_mtime)[
            _KEPT_DISKS:
        ]:
            old.unlink()

    async def _root(self, template: str) -> Path:
        root = self._store.roots_dir / hex_of(template)
        await _ensure(root, lambda partial: self._templates.unpack(template, partial))
        return root


async def _ensure(target: Path, make: Callable[[Path], None]) -> None:
    def build() -> None:
        with files.building(target) as partial:
            make(partial)

    if not target.exists():
        await asyncio.to_thread(build)
