"""The steps of a build that need the host's files. Every tar is read in a jail, by `images.layers`."""

import asyncio
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar
from uuid import UUID

from space.images import layers
from space.images.debian import debian_architecture
from space.images.templates import TemplateStore
from space.linux import files, hardware
from space.model.errors import Conflict
from space.model.limits import MIB
from space.model.template import Manifest
from space.rpc.agent.client import AgentClient
from space.rpc.agent.files import FilesClient
from space.rpc.worker import calls
from space.rpc.worker.messages import BuiltTemplate, SelectedFiles
from space.worker.builds.blobs import Blobs
from space.worker.builds.disk_reservations import COPIES, DiskReservations
from space.worker.node.fair_semaphore import FairSemaphore
from space.worker.pool.base_snapshots import BaseSnapshots
from space.worker.sandboxes.disk_boot import DiskBoot, reader_limit
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.storage import pins, template_copies
from space.worker.storage.disk_buffer import DiskBuffer, read_parts
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.template_files import TemplateFiles

T = TypeVar("T")
_Layers = dict[Path, str]
"""Tars, lowest first, and their digests."""

_TYPICAL_COMPRESSION = 4
_HIGH_COMPRESSION = 8
_DELETE_GRACE_S = 5
_BYTES_PER_INODE = 8192


@dataclass
class BuildSteps:
    _templates: TemplateStore
    _template_files: TemplateFiles
    _bases: BaseSnapshots
    _sandboxes: SandboxRegistry
    _disks: DiskBoot
    _storage: ObjectStorage
    _blobs: Blobs
    _buffer: DiskBuffer
    _max_bytes: int

    def __post_init__(self) -> None:
        self._jails = FairSemaphore(hardware.cores() + 1)
        self._disk = DiskReservations(self._buffer.free_bytes, self._max_bytes)
        self._readers = reader_limit()
        self._just_added: Counter[str] = Counter()
        self._templates_lock = asyncio.Lock()

    async def stack(self, call: calls.StackLayers) -> BuiltTemplate:
        paths = [self._blobs.get(call.pull or call.owner, digest) for digest in call.stack]
        base = await self._fetch(call.base)
        return await self._make(
            call.owner, base, paths, lambda target, limit: layers.stack(list(base), paths, target, limit)
        )

    async def import_archive(self, call: calls.ImportArchive) -> BuiltTemplate:
        path = self._blobs.get(call.owner, call.blob)
        return await self._make(
            call.owner,
            {},
            [path],
            lambda target, limit: layers.import_archive(path, target, limit, debian_architecture()),
        )

    async def export(self, call: calls.ExportDirectory) -> BuiltTemplate:
        sandbox = self._sandboxes.get(call.sandbox_id)
        async with self._buffer.store.scratch() as scratch:
            await self._pack(sandbox.agent, call.directory, tar := scratch / "exported")
            return await self._make_from(call.owner, await self._fetch(call.base), tar)

    async def export_clone(self, call: calls.ExportClone) -> BuiltTemplate:
        sandbox = self._sandboxes.get(call.sandbox_id)
        if not sandbox.machine.disk:  # It was woken from a snapshot that has its files in memory.
            return await self.export(calls.ExportDirectory(call.owner, call.sandbox_id, "/"))
        async with self._buffer.store.scratch() as scratch:
            tar = scratch / "exported"
            async with self._readers.hold(call.owner):
                # It may have been started in another environment during the wait.
                spec = self._sandboxes.get(call.sandbox_id).record.spec
                pins.take(self._templates.directory(spec.template))  # The sandbox may be deleted.
                clone = await self._sandboxes.clone_disk(call.sandbox_id, scratch)
                async with self._disks.reader(spec, clone) as reader:
                    await reader.unless_ended(self._pack(reader.agent, "/", tar))
            return await self._make_from(call.owner, self._layers_of(spec.template), tar)

    async def configure(self, call: calls.ConfigureTemplate) -> BuiltTemplate:
        await self._storage.fetch_template(call.template, call.keys)
        manifest = call.manifest.with_files_of(self._templates.manifest(call.template))
        return await self._add(call.keys.owner, manifest, self._templates.tars(call.template))

    async def select(self, call: calls.SelectFiles) -> SelectedFiles:
        owner, source = call.owner, call.source
        if call.is_template:
            await self._storage.fetch_template(source, call.keys)
        tars = self._templates.tars(source) if call.is_template else [self._blobs.get(owner, source)]
        async with self._buffer.store.scratch() as scratch:
            target = scratch / "selected"
            select = partial(layers.select, tars, call.selector, target)
            found = await self._jailed(owner, _HIGH_COMPRESSION * _size_of(tars), select)
            blob = await self._blobs.add(owner, target)
            return SelectedFiles(blob, found.digest, found.is_single_file, found.is_empty)

    async def unpack(self, call: calls.UnpackBlob) -> None:
        await FilesClient(self._sandboxes.get(call.sandbox_id).agent).unpack(
            call.options.path,
            read_parts(self._blobs.get(call.owner, call.blob)),
            keeps_owners=True,
            restamps=True,
            owner=call.options.owner,
            parents_mode=call.options.parents_mode,
            name=call.options.name,
            is_layer=call.options.is_layer,
        )

    async def delete_template(self, digest: str) -> None:
        async with self._templates_lock:
            if digest in self._just_added:
                raise Conflict("a build has just made this template, and may not have said so yet")
            pins.take(self._templates.directory(digest))
            await self._bases.remove_for(digest)
            if self._templates.has(digest):
                stack = self._templates.manifest(digest).stack
                await asyncio.to_thread(self._templates.remove, digest)
                await self._template_files.remove_for(stack)
        await self._storage.delete_template(digest)

    async def _pack(self, agent: AgentClient, directory: str, tar: Path) -> None:
        async with FilesClient(agent).pack(directory, as_template=True) as parts:
            await self._buffer.write(parts, tar, self._max_bytes, "a template (max_template_mib)")

    async def _fetch(self, base: calls.BaseLayers | None) -> _Layers:
        if not base:
            return {}
        await self._storage.fetch_template(base.template, base.keys)
        return self._layers_of(base.template, base.depth)

    def _layers_of(self, template: str, depth: int | None = None) -> _Layers:
        stack = self._templates.manifest(template).stack[:depth]
        return dict(zip(self._templates.tars(template), stack, strict=False))

    async def _make_from(self, owner: UUID, base: _Layers, tar: Path) -> BuiltTemplate:
        return await self._make(
            owner, base, [tar], lambda target, limit: layers.import_root(list(base), tar, target, limit)
        )

    async def _make(
        self, owner: UUID, base: _Layers, inputs: list[Path], make: Callable[[Path, int], layers.LayeredRoot]
    ) -> BuiltTemplate:
        async with self._buffer.store.scratch() as scratch:
            unpacked_bytes = _TYPICAL_COMPRESSION * _size_of(inputs)
            await self._buffer.store.make_room(COPIES * min(unpacked_bytes, self._max_bytes) // MIB + COPIES)
            expected_bytes = _size_of(base) + _HIGH_COMPRESSION * _size_of(inputs)
            root = await self._jailed(owner, expected_bytes, partial(make, scratch / "layer"))
            # Room for the directories, the inode tables and the journal.
            needs_bytes = max(root.disk_bytes + root.entries * 1024, root.entries * _BYTES_PER_INODE) * 5 // 4
            lowest, *upper = [
                base.get(tar) or await asyncio.to_thread(files.digest_file, tar) for tar in root.tars
            ]
            manifest = Manifest(
                2 if upper else 1, hardware.architecture(), lowest, needs_bytes // MIB + 48, layers=upper
            )
            built = await self._add(owner, manifest, root.tars)
        return dataclasses.replace(built, image_config=root.config)

    async def _add(self, owner: UUID, manifest: Manifest, tars: list[Path]) -> BuiltTemplate:
        async with self._templates_lock:
            known = await asyncio.to_thread(self._templates.stacks)
            digest = await asyncio.to_thread(self._templates.add, manifest, *tars)
            pins.take(directory := self._templates.directory(digest))
            if not directory.exists():  # It was here already, and the collector has just removed it.
                await asyncio.to_thread(self._templates.add, manifest, *tars)
            await asyncio.to_thread(template_copies.add_owner, directory, owner, is_new=digest not in known)
            self._just_added[digest] += 1
        asyncio.get_running_loop().call_later(_DELETE_GRACE_S, self._end_grace, digest)
        return BuiltTemplate(digest, manifest)

    def _end_grace(self, digest: str) -> None:
        self._just_added -= Counter([digest])

    async def _jailed(self, owner: UUID, expected_bytes: int, work: Callable[[int], T]) -> T:
        """Runs `work` in a thread, and passes it the most bytes that it may unpack."""
        async with self._jails.hold(owner):
            return await self._disk.run(expected_bytes, lambda limit: asyncio.to_thread(work, limit))


def _size_of(tars: Iterable[Path]) -> int:
    return sum(tar.stat().st_size for tar in tars)
