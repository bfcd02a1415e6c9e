"""Fetches and unpacks templates before a sandbox asks for them."""

import asyncio
from dataclasses import dataclass

from space.images.templates import TemplateStore
from space.linux import hardware
from space.model.errors import CapacityUnavailable
from space.model.limits import MIB
from space.rpc.worker import calls
from space.worker.storage.disk_buffer import DiskBuffer
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.template_files import TemplateFiles


@dataclass
class Prefetcher:
    _templates: TemplateStore
    _template_files: TemplateFiles
    _storage: ObjectStorage
    _buffer: DiskBuffer

    def __post_init__(self) -> None:
        self._slots = asyncio.Semaphore(hardware.cores())

    async def prefetch(self, call: calls.PrefetchTemplate) -> None:
        async with self._slots:
            await self._storage.fetch_template(call.digest, call.keys)
            if self._buffer.free_bytes() < self._templates.manifest(call.digest).min_disk_mib * MIB:
                raise CapacityUnavailable("the host's disk has no room to unpack ahead", resource="disk")
            await self._template_files.unpack(call.digest)

    async def cached_share(self, call: calls.GetCachedShare) -> float:
        if self._templates.has(call.digest):
            return 1
        stacks = await asyncio.to_thread(self._templates.stacks)
        here = {layer for stack in stacks.values() for layer in stack}
        # The manifest counts as one more.
        return sum(layer in here for layer in call.layers) / (len(call.layers) + 1)
