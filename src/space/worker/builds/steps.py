"""The steps of a build that need the host's files. Every tar is read in a jail, by `images.layers`."""

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from uuid import UUID
from weakref import WeakValueDictionary

from space.images import layers
from space.images.debian import debian_architecture
from space.images.templates import TemplateStore
from space.linux import files, hardware
from space.model.dockerfile.selectors import Selector
from space.model.environment import Digest
from space.model.errors import CapacityUnavailable, Conflict, InvalidRequest
from space.model.limits import MIB
from space.model.object_keys import ObjectKeys
from space.model.template import Manifest
from space.rpc.agent.client import AgentClient
from space.rpc.agent.files import FilesClient
from space.rpc.worker.messages import BuiltTemplate, SandboxId, SelectedFiles, UnpackOptions
from space.worker.builds.blobs import Blobs
from space.worker.pool.base_snapshots import BaseSnapshots
from space.worker.sandboxes.disk_boot import DiskBoot
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.spool import DiskBuffer, parts_of
from space.worker.storage.template_files import TemplateFiles

T = TypeVar("T")

# A root is on the disk as its layers, their unpacked copies and the result.
_COPIES = 3
_CLAIMED_WITHIN_S = 5
_BYTES_PER_INODE = 8192


class BuildSteps:
    """`space.rpc.worker.client` says what each call does."""

    def __init__(
        self,
        templates: TemplateStore,
        template_files: TemplateFiles,
        bases: BaseSnapshots,
        sandboxes: SandboxRegistry,
        disks: DiskBoot,
        archive: ObjectStorage,
        blobs: Blobs,
        spool: DiskBuffer,
        max_bytes: int,
    ) -> None:
        self._templates = templates
        self._template_files = template_files
        self._bases = bases
        self._sandboxes = sandboxes
        self._disks = disks
        self._archive = archive
        self._blobs = blobs
        self._spool = spool
        self._max_bytes = max_bytes
        # One at a time for each organization, so that none can take them all.
        self._jails = asyncio.Semaphore(hardware.cores() + 1)
        self._turns: WeakValueDictionary[UUID, asyncio.Lock] = WeakValueDictionary()
        self._just_added: Counter[str] = Counter()
        self._shelving = asyncio.Lock()

    async def flatten(self, owner: UUID, stack: list[Digest]) -> BuiltTemplate:
        paths = [self._blobs.get(owner, digest) for digest in stack]
        return await self._make(owner, lambda target, most: layers.flatten(paths, target, most))

    async def import_archive(self, owner: UUID, blob: Digest) -> BuiltTemplate:
        path = self._blobs.get(owner, blob)
        return await self._make(
            owner, lambda target, most: layers.import_archive(path, target, most, debian_architecture())
        )

    async def export(self, owner: UUID, sandbox_id: SandboxId, directory: str) -> BuiltTemplate:
        resident = self._sandboxes.get(sandbox_id)
        async with self._spool.store.scratch() as scratch:
            await self._pack(resident.agent, directory, tar := scratch / "exported")
            return await self._make_from(owner, tar)

    async def export_clone(self, owner: UUID, sandbox_id: SandboxId) -> BuiltTemplate:
        resident = self._sandboxes.get(sandbox_id)
        if not resident.machine.disk:  # It was woken from a snapshot that has its files in memory.
            return await self.export(owner, sandbox_id, "/")
        async with self._spool.store.scratch() as scratch:
            clone, tar = await self._sandboxes.clone_disk(sandbox_id, scratch), scratch / "exported"
            async with self._disks.reading(resident.record.spec, clone) as reader:
                await reader.unless_ended(self._pack(reader.agent, "/", tar))
            return await self._make_from(owner, tar)

    async def configure(self, template: Digest, manifest: Manifest, keys: ObjectKeys) -> BuiltTemplate:
        await self._archive.fetch_template(template, keys)
        original = self._templates.manifest(template)
        same = {name: getattr(original, name) for name in ("architecture", "rootfs", "min_disk_mib")}
        return await self._add(dataclasses.replace(manifest, **same), self._templates.rootfs(template))

    async def select(
        self, owner: UUID, source: Digest, is_template: bool, selector: Selector, keys: ObjectKeys
    ) -> SelectedFiles:
        if is_template:
            await self._archive.fetch_template(source, keys)
        path = self._templates.rootfs(source) if is_template else self._blobs.get(owner, source)
        async with self._spool.store.scratch() as scratch:
            target = scratch / "selected"
            found = await self._jailed(owner, lambda most: layers.select(path, selector, target, most))
            blob = await self._blobs.add(owner, target)
            return SelectedFiles(blob, found.digest, found.is_single_file, found.is_empty)

    async def place(self, sandbox_id: SandboxId, owner: UUID, blob: Digest, how: UnpackOptions) -> None:
        resident, parts = self._sandboxes.get(sandbox_id), parts_of(self._blobs.get(owner, blob))
        options = dataclasses.asdict(how)
        await FilesClient(resident.agent).unpack(
            options.pop("path"), parts, keeps_owners=True, restamps=True, **options
        )

    async def forget_template(self, digest: Digest) -> None:
        async with self._shelving:
            if digest in self._just_added:
                raise Conflict("a build has just made this template, and may not have said so yet")
            await self._bases.forget(digest)
            if self._templates.has(digest):
                rootfs = self._templates.manifest(digest).rootfs
                await asyncio.to_thread(self._templates.remove, digest)
                if not await asyncio.to_thread(self._templates.with_rootfs, rootfs):
                    await self._template_files.forget(rootfs)
        await self._archive.delete_template(digest)

    async def _pack(self, agent: AgentClient, directory: str, tar: Path) -> None:
        async with FilesClient(agent).pack(directory, as_template=True) as parts:
            await self._spool.keep(parts, tar, self._max_bytes, "a template (max_template_mib)")

    async def _make_from(self, owner: UUID, tar: Path) -> BuiltTemplate:
        return await self._make(
            owner, lambda target, most: layers.flatten([tar], target, most, whiteouts=False)
        )

    async def _make(self, owner: UUID, make: Callable[[Path, int], layers.FlattenedRoot]) -> BuiltTemplate:
        async with self._spool.store.scratch() as scratch:
            rootfs = scratch / "rootfs.tar"
            root = await self._jailed(owner, lambda most: make(rootfs, most))
            # Room for the directories, the inode tables and the journal.
            needs_bytes = max(root.disk_bytes + root.entries * 1024, root.entries * _BYTES_PER_INODE) * 5 // 4
            digest = await asyncio.to_thread(files.digest_file, rootfs)
            made = await self._add(
                Manifest(1, hardware.architecture(), digest, needs_bytes // MIB + 48), rootfs
            )
        return dataclasses.replace(made, image_config=root.config)

    async def _add(self, manifest: Manifest, rootfs: Path) -> BuiltTemplate:
        async with self._shelving:
            digest = await asyncio.to_thread(self._templates.add, manifest, rootfs)
            self._just_added[digest] += 1
        asyncio.get_running_loop().call_later(_CLAIMED_WITHIN_S, self._let_go, digest)
        return BuiltTemplate(digest, manifest)

    def _let_go(self, digest: str) -> None:
        self._just_added -= Counter([digest])

    async def _jailed(self, owner: UUID, work: Callable[[int], T]) -> T:
        """`work` gets the most bytes that it may unpack."""
        async with self._turns.setdefault(owner, asyncio.Lock()), self._jails:
            most_bytes = min(self._max_bytes, self._spool.room_bytes() // _COPIES)
            if most_bytes < MIB:
                raise CapacityUnavailable("the host's disk has no room for a build", resource="disk")
            try:
                return await asyncio.to_thread(work, most_bytes)
            except InvalidRequest as error:
                if most_bytes == self._max_bytes:
                    raise
                raise InvalidRequest(
                    f"{error.message} (the host's disk has room to unpack {most_bytes // MIB} MiB)"
                ) from None
