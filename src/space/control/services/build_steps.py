"""Sends each step of a build to a node that has its files."""

import asyncio
import zlib
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from uuid import UUID, uuid4

from space.control.db.database import Database
from space.control.fleet import ConnectedNode, Fleet
from space.control.scheduler.locality import TemplateLocality
from space.model.dockerfile.selectors import Selector
from space.model.errors import CapacityUnavailable, SpaceError
from space.model.object_keys import ObjectKeys
from space.model.template import Manifest
from space.rpc.worker import calls
from space.rpc.worker.messages import BuiltTemplate, SelectedFiles, UnpackOptions

# An organization's uploads go to one node. The next in line have them if that one was away for a time.
_SEARCHED = 4


@dataclass(frozen=True)
class Pull:
    """The compressed layers of one pull. They are blobs on one node, with the pull itself as their owner."""

    node: ConnectedNode
    id: UUID

    async def add(self, parts: AsyncIterable[bytes]) -> str:
        return await self.node.worker.put_blob(self.id, parts)


class BuildStepRouter:
    def __init__(self, database: Database, fleet: Fleet) -> None:
        self._database = database
        self._fleet = fleet
        self._locality = TemplateLocality(database, fleet)

    async def put_blob(self, owner: UUID, parts: AsyncIterable[bytes]) -> str:
        return await self._ranked(owner)[0].worker.put_blob(owner, parts)

    async def has_blob(self, owner: UUID, digest: str) -> bool:
        return bool(await self._holder(owner, digest))

    async def forget_blobs(self, owner: UUID) -> None:
        await asyncio.gather(
            *(node.worker.call(calls.DeleteBlobs(owner)) for node in self._fleet.reachable_nodes())
        )

    @asynccontextmanager
    async def pulling(self, owner: UUID) -> AsyncIterator[Pull]:
        pull = Pull(self._ranked(owner)[0], uuid4())
        try:
            yield pull
        finally:
            with suppress(SpaceError):  # The node removes them after a day, then.
                await pull.node.worker.call(calls.DeleteBlobs(pull.id))

    async def stack(
        self, owner: UUID, pull: Pull, blobs: list[str], base: str | None, depth: int
    ) -> BuiltTemplate:
        """Lays the pull's blobs over the lowest `depth` layers of the template `base`."""
        call = calls.StackLayers(owner, blobs, self._base(owner, base, depth), pull.id)
        return await self._build(pull.node, owner, call)

    async def empty(self, owner: UUID) -> BuiltTemplate:
        return await self._build(self._ranked(owner)[0], owner, calls.StackLayers(owner, []))

    async def import_archive(self, owner: UUID, blob: str) -> BuiltTemplate:
        node = await self._with(self._ranked(owner)[0], owner, [blob])
        return await self._build(node, owner, calls.ImportArchive(owner, blob))

    async def export(self, owner: UUID, sandbox_id: str, directory: str, base: str | None) -> BuiltTemplate:
        node = await self._fleet.node_of(sandbox_id)
        call = calls.ExportDirectory(owner, sandbox_id, directory, self._base(owner, base))
        return await self._build(node, owner, call)

    async def export_clone(self, owner: UUID, sandbox_id: str) -> BuiltTemplate:
        node = await self._fleet.node_of(sandbox_id)
        return await self._build(node, owner, calls.ExportClone(owner, sandbox_id))

    async def configure(self, owner: UUID, template: str, manifest: Manifest) -> BuiltTemplate:
        node = self._ranked(template)[0]
        return await self._build(node, owner, calls.ConfigureTemplate(template, manifest, self._keys(owner)))

    async def prefetch(self, owner: UUID, template: str) -> None:
        await self._locality.prefetch(template, self._keys(owner))

    async def select(self, owner: UUID, source: str, is_template: bool, selector: Selector) -> SelectedFiles:
        node = await self._with(self._ranked(owner)[0], owner, [] if is_template else [source])
        return await node.worker.call(
            calls.SelectFiles(owner, source, is_template, selector, self._keys(owner))
        )

    async def place(self, sandbox_id: str, owner: UUID, blob: str, how: UnpackOptions) -> None:
        node = await self._with(await self._fleet.node_of(sandbox_id), owner, [blob])
        await node.worker.call(calls.UnpackBlob(sandbox_id, owner, blob, how))

    async def publish_template(self, owner: UUID, digest: str) -> None:
        await self._ranked(digest)[0].worker.call(
            calls.StoreTemplate(digest, self._keys(owner), is_published=True)
        )

    async def import_template(self, owner: UUID, digest: str, bucket: str) -> Manifest:
        with self._database.saving(owner) as keys:
            return await self._ranked(digest)[0].worker.call(calls.ImportTemplate(digest, bucket, keys))

    async def forget_template(self, digest: str) -> None:
        await asyncio.gather(
            *(node.worker.call(calls.DeleteTemplate(digest)) for node in self._ranked(digest))
        )

    def _base(self, owner: UUID, template: str | None, depth: int | None = None) -> calls.BaseLayers | None:
        return calls.BaseLayers(template, self._keys(owner), depth) if template else None

    def _keys(self, owner: UUID) -> ObjectKeys:
        return self._database.keyring().object_keys(owner)

    def _ranked(self, key: object) -> list[ConnectedNode]:
        """Ranks nodes by rendezvous hashing, so all apis agree, and a node that comes or goes changes
        little.
        """
        if not (usable := [node for node in self._fleet.reachable_nodes() if not node.record.problem]):
            raise CapacityUnavailable("no node is within reach")
        return sorted(usable, key=lambda node: zlib.crc32(f"{node.name} {key}".encode()))

    async def _holder(self, owner: UUID, digest: str) -> ConnectedNode | None:
        for node in self._ranked(owner)[:_SEARCHED]:
            if await node.worker.call(calls.HasBlob(owner, digest)):
                return node
        return None

    async def _with(self, node: ConnectedNode, owner: UUID, blobs: list[str]) -> ConnectedNode:
        """Copies to the node the blobs that it lacks. If no node has one, the call that needs it fails."""
        for digest in () if self._fleet.single_node else blobs:
            if not await node.worker.call(calls.HasBlob(owner, digest)) and (
                holder := await self._holder(owner, digest)
            ):
                async with aclosing(holder.worker.read_blob(owner, digest)) as parts:
                    await node.worker.put_blob(owner, parts)
        return node

    async def _build(
        self, node: ConnectedNode, owner: UUID, call: calls.WorkerCall[BuiltTemplate]
    ) -> BuiltTemplate:
        """In a cluster, the template then goes to the object store, where every node finds it."""
        made = await node.worker.call(call)
        if not self._fleet.single_node:
            await node.worker.call(calls.StoreTemplate(made.digest, self._keys(owner)))
        return made
