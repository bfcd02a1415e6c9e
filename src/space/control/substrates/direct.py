"""The substrate that calls one worker itself."""

import asyncio
import logging
import socket
from contextlib import suppress
from functools import partial
from weakref import WeakValueDictionary

from space.control import templates, tenants
from space.control.database import Database
from space.control.substrates.interface import Workbench
from space.model.errors import Conflict, HostError, ServiceUnavailable, SpaceError
from space.model.runtimes import Menu
from space.model.shape import shape_for
from space.model.template import Manifest
from space.rpc.agent import Agent
from space.rpc.calls import Interrupted
from space.rpc.messages import (
    Cause,
    DiskSource,
    EnvironmentStatus,
    MachineSpec,
    Mount,
    Pool,
    Saved,
    SavedVolume,
    StartPath,
    Status,
    Stored,
    Turn,
)
from space.rpc.worker import WorkerClient
from space.settings import PoolSetting, Settings

logger = logging.getLogger(__name__)


class DirectSubstrate:
    def __init__(self, worker: WorkerClient, database: Database, settings: Settings) -> None:
        self.menu = Menu([], {})
        self.environments: list[EnvironmentStatus] = []
        self.changed = asyncio.Event()
        self.workbench: Workbench = worker
        self._worker = worker
        self._database = database
        self._settings = settings
        # An agent is here for as long as some call is using it.
        self._agents: WeakValueDictionary[str, Agent] = WeakValueDictionary()

    async def wait_worker(self) -> None:
        """Learns its runtimes and templates, and tells it which pools to keep."""
        while True:
            with suppress(ServiceUnavailable):
                return await self._introduce()
            await asyncio.sleep(0.1)

    async def run(self) -> None:
        while True:
            try:
                with suppress(ServiceUnavailable):
                    await self._worker.watch(self.changed.set, self._heard)
                await self.wait_worker()
            except Exception:
                logger.exception("cannot follow the worker")
                await asyncio.sleep(5)

    async def start(self, sandbox_id: str, generation: int, spec: MachineSpec) -> StartPath:
        return await self._worker.start(sandbox_id, generation, spec)

    async def remove(self, sandbox_id: str, generation: int) -> None:
        await self._worker.remove(sandbox_id, generation)

    async def pause(self, turn: Turn) -> None:
        await self._worker.pause(turn)

    async def resume(self, turn: Turn) -> None:
        await self._worker.resume(turn)

    async def capture(self, turn: Turn, snapshot_id: str, source: Saved | None) -> None:
        await self._worker.capture(turn, snapshot_id, source)

    async def store(self, turn: Turn, snapshot_id: str) -> Stored:
        return await self._worker.store(turn, snapshot_id)

    async def restore(self, turn: Turn, saved: Saved, is_new: bool) -> None:
        await self._worker.restore(turn, saved, is_new)

    async def start_from_disk(
        self, turn: Turn, spec: MachineSpec, fallback: Saved | None, has_own: bool
    ) -> DiskSource:
        return await self._worker.start_from_disk(turn, spec, fallback, has_own)

    async def forget(self, snapshot_id: str, may_be_stored: bool) -> None:
        await self._worker.forget(snapshot_id, may_be_stored)

    async def store_template(self, digest: str) -> None:
        await self._worker.store_template(digest)

    async def import_template(self, digest: str, bucket: str) -> Manifest:
        return await self._worker.import_template(digest, bucket)

    async def mount_volumes(self, turn: Turn, mounts: list[Mount], owner: str) -> None:
        await self._worker.mount_volumes(turn, mounts, owner)

    async def save_volumes(
        self, turn: Turn, mounts: list[Mount], fallback: Saved | None, cause: Cause
    ) -> list[SavedVolume]:
        return await self._worker.save_volumes(turn, mounts, fallback, cause)

    async def forget_volume(self, volume_id: str) -> None:
        await self._worker.forget_volume(volume_id)

    async def statuses(self) -> list[Status]:
        return await self._worker.statuses()

    async def listen(self, sandbox_id: str) -> list[socket.socket]:
        return await self._worker.listen(sandbox_id)

    def agent(self, sandbox_id: str) -> Agent:
        return self._agents.setdefault(sandbox_id, Agent(partial(self._worker.connect, sandbox_id)))

    def _heard(self, status: Status) -> None:
        failure: SpaceError = Interrupted("the sandbox was paused, saved or rolled back meanwhile")
        if status.ended:
            failure = Conflict(f"the sandbox has ended: {status.ended}", reason="sandbox_not_running")
            self.changed.set()
        if agent := self._agents.get(status.sandbox_id):
            agent.abort(failure)

    async def _introduce(self) -> None:
        description = await self._worker.describe()
        self.menu, self.environments = description.menu, description.environments
        async with self._database.transaction() as connection:
            await templates.register(connection, description.tags, description.templates)
        sizes: dict[MachineSpec, int] = {}
        for pool in (PoolSetting(size=self._settings.pool_size), *self._settings.pools):
            sizes[await self._spec_of(pool)] = pool.size
        await self._worker.set_pools([Pool(spec, size) for spec, size in sizes.items()])

    async def _spec_of(self, pool: PoolSetting) -> MachineSpec:
        try:
            offer = self.menu.choose(pool.runtime, self._settings.runtime_alias)
            async with self._database.connection() as connection:
                digest, manifest = await templates.resolve(
                    connection, pool.template, await tenants.id_of(connection, "default")
                )
            return MachineSpec(digest, offer.environment, shape_for(manifest, pool.resources))
        except ServiceUnavailable:
            raise
        except SpaceError as error:
            raise HostError(f"setting pools: {error.message}") from None
