"""The worker's RPC: see `space.rpc.worker.client` for the other end."""

import asyncio
import errno
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from uuid import UUID

from pydantic import ValidationError, validate_call

from space.images.catalog import Catalog
from space.images.templates import TemplateStore
from space.model.environment import Digest
from space.model.errors import CapacityUnavailable, InvalidRequest, SpaceError
from space.model.object_keys import ObjectKeys
from space.model.shape import Shape
from space.rpc.channel import Channel
from space.rpc.worker.messages import (
    FencingToken,
    MachineSpec,
    MachineStatus,
    PodRef,
    PoolState,
    SandboxId,
    StartPath,
    WorkerInfo,
)
from space.tasks import Tasks
from space.telemetry import tracing
from space.worker.builds.blobs import Blobs
from space.worker.builds.steps import BuildSteps
from space.worker.node.environments import Runtimes
from space.worker.node.status import NodeStatus
from space.worker.pool.warm_pools import WarmPools
from space.worker.sandboxes.lifecycle import LifecycleSteps
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.storage import object_keys
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.spool import parts_of
from space.worker.storage.volume_backups import VolumeBackups
from space.worker.storage.volumes import VolumeManager

logger = logging.getLogger(__name__)


class _Handover(list[socket.socket]):
    """Sockets that become the caller's."""


class WorkerServer:
    def __init__(
        self,
        catalog: Catalog,
        templates: TemplateStore,
        runtimes: Runtimes,
        pools: WarmPools,
        sandboxes: SandboxRegistry,
        moves: LifecycleSteps,
        archive: ObjectStorage,
        volumes: VolumeManager,
        backups: VolumeBackups,
        blobs: Blobs,
        bench: BuildSteps,
        standing: NodeStatus,
    ) -> None:
        self._archive = archive
        self._blobs = blobs
        self._catalog = catalog
        self._templates = templates
        self._runtimes = runtimes
        self._pools = pools
        self._sandboxes = sandboxes
        self._moves = moves
        # The caller faces the internet and we are root, so its arguments are checked again.
        methods = (
            self.describe,
            self.set_pools,
            self.start,
            self.remove,
            self.statuses,
            self.connect,
            self.listen,
            self.memory_mib,
            self.warm,
            *(standing.pulse, standing.extend),
            *(
                moves.pause,
                moves.resume,
                moves.capture,
                moves.store,
                moves.restore,
                moves.start_from_disk,
                moves.forget,
            ),
            *(archive.store_template, archive.import_template, archive.sweep),
            archive.reencrypt_snapshot,
            archive.reencrypt_volume,
            archive.reencrypt_template,
            *(volumes.mount_volumes, volumes.save_volumes, volumes.forget_volume),
            backups.back_up_volumes,
            *(blobs.has_blob, blobs.read_blob, blobs.forget_blobs),
            *(bench.flatten, bench.import_archive, bench.export, bench.configure, bench.select, bench.place),
            bench.export_clone,
            bench.forget_template,
        )
        self._methods: dict[str, Callable[..., Awaitable[object]]] = {
            method.__name__: validate_call(method) for method in methods
        }

    async def describe(self) -> WorkerInfo:
        manifests = {digest: self._templates.manifest(digest) for digest in self._catalog.tags.values()}
        return WorkerInfo(
            self._runtimes.menu,
            self._runtimes.statuses,
            self._catalog.tags,
            manifests,
            self._pools.describe(),
        )

    async def set_pools(self, pools: list[PoolState], keys: dict[str, ObjectKeys] | None = None) -> None:
        self._archive.pool_keys = keys or {}
        self._pools.resize(pools)

    async def warm(self, berth: PodRef, spec: MachineSpec, keys: ObjectKeys | None = None) -> None:
        with object_keys.using(keys):
            await self._pools.warm(berth, spec)

    async def start(
        self,
        sandbox_id: SandboxId,
        generation: int,
        spec: MachineSpec,
        berth: PodRef | None = None,
        keys: ObjectKeys | None = None,
    ) -> StartPath:
        return await self._moves.start(FencingToken(sandbox_id, generation, berth=berth, keys=keys), spec)

    async def memory_mib(self, environment: Digest, shape: Shape) -> int:
        return self._runtimes.get(environment).memory_mib(shape)

    async def remove(self, sandbox_id: SandboxId, generation: int) -> None:
        await self._sandboxes.remove(FencingToken(sandbox_id, generation))

    async def statuses(self) -> list[MachineStatus]:
        return self._sandboxes.statuses()

    async def connect(self, sandbox_id: SandboxId) -> _Handover:
        return _Handover([await self._sandboxes.get(sandbox_id).connect()])

    async def listen(self, sandbox_id: SandboxId) -> _Handover:
        return _Handover(self._sandboxes.get(sandbox_id).listen())

    async def serve(self, listener: socket.socket, tasks: Tasks) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:  # Out of descriptors, for one.
                logger.error("cannot accept a call: %s", error)
                await asyncio.sleep(0.5)
            else:
                tasks.start(self._answer(Channel(connection)), "call")

    async def _answer(self, channel: Channel) -> None:
        """A call runs to its end even if its caller goes away, so that a retry finds it done."""
        try:
            with suppress(ConnectionError):
                request = await channel.receive()
                if request["method"] == "watch":
                    await self._watch(channel)
                try:
                    with tracing.entered(f"worker {request['method']}", "server", request.get("trace")):
                        result = await self._call(request["method"], request["arguments"], channel)
                except SpaceError as error:
                    await channel.send({"error": error.to_json()})
                    return
                if isinstance(result, _Handover):
                    with ExitStack() as held:
                        await channel.send({"result": None}, *map(held.enter_context, result))
                elif isinstance(result, Path):
                    await channel.send({"result": None})
                    await channel.send_stream(parts_of(result))
                else:
                    await channel.send({"result": result})
        finally:
            channel.close()

    async def _call(self, method: str, arguments: dict[str, object], channel: Channel) -> object:
        try:
            if method == "put_blob":
                return await self._blobs.receive(UUID(str(arguments["owner"])), channel.receive_stream())
            return await self._methods[method](**arguments)
        except ValidationError as error:
            raise InvalidRequest(f"the worker refused the arguments of {method}") from error
        except SpaceError:
            raise
        except Exception as error:
            if isinstance(error, ConnectionError) and method == "put_blob":
                raise
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                raise CapacityUnavailable("the host's disk is full", resource="disk") from error
            logger.exception("%s failed", method)
            why = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
            raise SpaceError(f"the worker failed ({why}); its log has the details") from error

    async def _watch(self, channel: Channel) -> None:
        """Ends only by ConnectionError, at the first news after the watcher has gone."""
        news: asyncio.Queue[MachineStatus] = asyncio.Queue()
        self._sandboxes.watchers.add(news.put_nowait)
        try:
            await channel.send({"result": None})
            while True:
                await channel.send({"result": await news.get()})
        finally:
            self._sandboxes.watchers.discard(news.put_nowait)
