"""What the collector may remove of templates and the files that are made from them, and what keeps each."""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from space.images.templates import MANIFEST, TemplateStore
from space.installation import Installation
from space.linux import files
from space.model.digests import hex_of
from space.model.template import stack_id
from space.rpc.worker.messages import MachineSpec
from space.storage.objects import StoreError
from space.worker.storage import template_copies
from space.worker.storage.collector import Cache, disk_bytes
from space.worker.storage.local_store import LocalStore
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.template_files import GUEST_IMAGE_SUFFIX, TemplateFiles, detach_unleased

_CHECK_TIMEOUT_S = 60
_RECHECK_AFTER_S = 300

logger = logging.getLogger(__name__)


def template_caches(
    installation: Installation,
    store: LocalStore,
    templates: TemplateStore,
    template_files: TemplateFiles,
    storage: ObjectStorage,
    own_templates: Collection[str],
) -> list[Cache]:
    """The first lists the templates for the others, so the order matters."""
    local = _Templates(installation, templates, storage, own_templates)
    return [
        local,
        _Layers(local, templates),
        _Trees(store, local, template_files),
        _Images(store, local, template_files),
    ]


class _Templates(Cache):
    def __init__(
        self,
        installation: Installation,
        templates: TemplateStore,
        storage: ObjectStorage,
        own: Collection[str],
    ) -> None:
        super().__init__("templates", installation.templates_dir)
        self.trash = self.directory / ".evicted"
        files.remove(self.trash)
        self.stacks: dict[Path, list[str]] = {}
        """Each template's layers, the least recently used template first."""
        self._templates = templates
        self._storage = storage
        self._own = set(map(templates.directory, own))
        self._check_after = 0.0

    def stack_of(self, spec: MachineSpec) -> list[str]:
        return self.stacks.get(self._templates.directory(spec.template), [])

    def layer_path(self, layer: str) -> Path:
        """A name for the hard links to one layer's tar. There is no such file."""
        return self.directory / ".layers" / hex_of(layer)

    def paths(self) -> Iterable[Path]:
        found = []
        for digest, stack in self._templates.stacks().items():
            with suppress(FileNotFoundError):
                found.append((self.used_at(path := self._templates.directory(digest)), path, stack))
        self.stacks = {path: stack for _, path, stack in sorted(found)}
        return self.stacks

    def used_by(self, spec: MachineSpec) -> Iterable[Path]:
        return [self._templates.directory(spec.template)]

    def needs(self, path: Path) -> Iterable[Path]:
        return map(self.layer_path, self.stacks[path])

    def is_only_copy(self, path: Path) -> bool:
        return path in self._own or template_copies.is_only_copy(path)

    def measure(self, path: Path) -> int:
        return disk_bytes(path / MANIFEST)

    async def confirm(self, path: Path) -> bool:
        if time.monotonic() < self._check_after:
            return False
        try:
            async with asyncio.timeout(_CHECK_TIMEOUT_S):
                for owner in template_copies.owners(path):
                    if not await self._storage.has_whole_template(digest := f"sha256:{path.name}", owner):
                        logger.warning("template %s stays, since the object store lacks some of it", digest)
                        template_copies.mark_lost(path, owner)
        except (StoreError, TimeoutError) as error:
            logger.warning("templates stay, since the object store cannot be checked: %r", error)
            self._check_after = time.monotonic() + _RECHECK_AFTER_S
            return False
        return not self.is_only_copy(path)


class _Layers(Cache):
    """Counts each tar once. It goes by itself, with the last template that has a link to it."""

    def __init__(self, local: _Templates, templates: TemplateStore) -> None:
        super().__init__("layers", local.directory)
        self._local = local
        self._templates = templates

    def paths(self) -> Iterable[Path]:
        return map(self._local.layer_path, set().union(*self._local.stacks.values()))

    def used_at(self, path: Path) -> float:
        return 0

    def measure(self, path: Path) -> int:
        if not (tar := self._templates.find_layer(f"sha256:{path.name}")):
            raise FileNotFoundError(path)
        return disk_bytes(tar)

    def detach(self, path: Path, trash: Path) -> bool:
        return True


class _Trees(Cache):
    """Each needs a template that has its layer, since deleting templates is what removes their files."""

    def __init__(self, store: LocalStore, local: _Templates, template_files: TemplateFiles) -> None:
        super().__init__("unpacked_layers", store.roots_dir)
        self._local = local
        self._files = template_files
        self._sources: dict[str, Path] = {}

    def paths(self) -> Iterable[Path]:
        self._sources = {hex_of(layer): path for path, stack in self._local.stacks.items() for layer in stack}
        return super().paths()

    def used_by(self, spec: MachineSpec) -> Iterable[Path]:
        return map(self._files.tree_path, self._local.stack_of(spec))

    def needs(self, path: Path) -> Iterable[Path]:
        return filter(None, [self._sources.get(path.name)])

    def detach(self, path: Path, trash: Path) -> bool:
        return detach_unleased(path, trash)


class _Images(Cache):
    """Each is a clone of the image of the layers below, so it needs that one and counts only the rest."""

    def __init__(self, store: LocalStore, local: _Templates, template_files: TemplateFiles) -> None:
        super().__init__("disk_images", store.disks_dir)
        self._local = local
        self._files = template_files
        self._sources: dict[str, tuple[Path, list[str]]] = {}

    def paths(self) -> Iterable[Path]:
        if images := list(super().paths()):
            self._sources = {
                stack_id(stack[:depth]): (path, stack[: depth - 1])
                for path, stack in self._local.stacks.items()
                for depth in range(1, len(stack) + 1)
            }
        return images

    def used_by(self, spec: MachineSpec) -> Iterable[Path]:
        if not (stack := self._local.stack_of(spec)):
            return []
        return [
            self._files.image_path(stack, spec.shape.disk_mib),
            self._files.guest_image_path(stack, spec.environment),
        ]

    def needs(self, path: Path) -> Iterable[Path]:
        template, _ = self._sources.get(path.name.partition("-")[0], (None, []))
        return filter(None, [template, self._below(path)])

    def measure(self, path: Path) -> int:
        return disk_bytes(path) - (disk_bytes(below) if (below := self._below(path)) else 0)

    def _below(self, path: Path) -> Path | None:
        name, _, size = path.name.partition("-")
        _, lower = self._sources.get(name, (None, []))
        return (
            path.with_name(f"{stack_id(lower)}-{size}")
            if lower and path.suffix != GUEST_IMAGE_SUFFIX
            else None
        )
