"""Serves the calls of `space.rpc.worker.calls` on the worker's Unix socket."""

import asyncio
import errno
import logging
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NoReturn

from space.model.errors import CapacityUnavailable, InvalidRequest, SpaceError
from space.rpc.call import Handler, Request
from space.rpc.channel import Channel
from space.rpc.worker import calls
from space.rpc.worker.calls import WorkerCall
from space.rpc.worker.messages import FencingToken, MachineStatus
from space.tasks import Tasks
from space.telemetry import tracing
from space.worker.builds.blobs import Blobs
from space.worker.builds.steps import BuildSteps
from space.worker.pool.base_snapshots import BaseSnapshots
from space.worker.pool.warm_pools import WarmPools
from space.worker.sandboxes.lifecycle import LifecycleSteps
from space.worker.sandboxes.pressure_guard import PressureGuard
from space.worker.sandboxes.registry import SandboxRegistry
from space.worker.sandboxes.shared_volumes import SharedVolumes
from space.worker.sandboxes.volume_backups import VolumeBackups
from space.worker.sandboxes.volumes import VolumeManager
from space.worker.status import NodeReporter
from space.worker.storage import pins
from space.worker.storage.collector import Collector
from space.worker.storage.disk_buffer import read_parts
from space.worker.storage.object_storage import ObjectStorage
from space.worker.storage.prefetch import Prefetcher

logger = logging.getLogger(__name__)


class WorkerServer:
    def __init__(
        self,
        node: NodeReporter,
        pools: WarmPools,
        sandboxes: SandboxRegistry,
        lifecycle: LifecycleSteps,
        storage: ObjectStorage,
        volumes: VolumeManager,
        shared_volumes: SharedVolumes,
        backups: VolumeBackups,
        blobs: Blobs,
        builds: BuildSteps,
        pressure: PressureGuard,
        bases: BaseSnapshots,
        prefetcher: Prefetcher,
        collector: Collector,
    ) -> None:
        self._blobs = blobs
        self._sandboxes = sandboxes
        handlers: list[tuple[type[WorkerCall[Any]], Handler]] = [
            calls.Describe.handled_by(lambda _: node.describe()),
            calls.ListMachines.handled_by(lambda _: node.list_machines()),
            calls.GetHeartbeat.handled_by(lambda _: node.heartbeat()),
            calls.ExtendLease.handled_by(node.extend_lease),
            calls.GetMemoryMib.handled_by(node.memory_mib),
            calls.CheckHostMounts.handled_by(node.check_host_mounts),
            calls.GetDiskUsage.handled_by(lambda _: collector.usage()),
            calls.CollectDisk.handled_by(lambda call: collector.collect(everything=call.everything)),
            calls.WaitMemoryShortage.handled_by(pressure.wait_shortage),
            calls.SetPools.handled_by(pools.resize),
            calls.WarmPod.handled_by(pools.warm_pod),
            calls.ExpectReuse.handled_by(bases.expect_reuse),
            calls.PrefetchTemplate.handled_by(prefetcher.prefetch),
            calls.GetCachedShare.handled_by(prefetcher.cached_share),
            calls.Start.handled_by(lifecycle.start),
            calls.StartFromDisk.handled_by(lifecycle.start_from_disk),
            calls.Pause.handled_by(lifecycle.pause),
            calls.Resume.handled_by(lifecycle.resume),
            calls.CheckResize.handled_by(node.check_resize),
            calls.Resize.handled_by(lifecycle.resize),
            calls.RemoveSandbox.handled_by(
                lambda c: sandboxes.remove(FencingToken(c.sandbox_id, c.generation))
            ),
            calls.CaptureSnapshot.handled_by(lifecycle.capture),
            calls.CaptureDisk.handled_by(lifecycle.capture_disk),
            calls.StoreSnapshot.handled_by(lifecycle.store),
            calls.RestoreSnapshot.handled_by(lifecycle.restore),
            calls.DeleteSnapshot.handled_by(lifecycle.delete_snapshot),
            calls.MountVolumes.handled_by(volumes.mount),
            calls.SaveVolumes.handled_by(volumes.save),
            calls.BackUpVolumes.handled_by(backups.back_up),
            calls.DeleteVolume.handled_by(lambda call: storage.delete_volume(call.volume_id)),
            calls.DeleteVolumeImages.handled_by(shared_volumes.delete),
            calls.StoreTemplate.handled_by(storage.store_template),
            calls.ImportTemplate.handled_by(storage.import_template),
            calls.DeleteTemplate.handled_by(lambda call: builds.delete_template(call.digest)),
            calls.ReencryptSnapshot.handled_by(storage.reencrypt_snapshot),
            calls.ReencryptVolume.handled_by(storage.reencrypt_volume),
            calls.ReencryptTemplate.handled_by(storage.reencrypt_template),
            calls.CollectGarbage.handled_by(lambda _: storage.collect_garbage()),
            calls.HasBlob.handled_by(lambda call: blobs.has(call.owner, call.digest)),
            calls.DeleteBlobs.handled_by(lambda call: blobs.delete_all(call.owner)),
            calls.StackLayers.handled_by(builds.stack),
            calls.ImportArchive.handled_by(builds.import_archive),
            calls.ExportDirectory.handled_by(builds.export),
            calls.ExportClone.handled_by(builds.export_clone),
            calls.ConfigureTemplate.handled_by(builds.configure),
            calls.SelectFiles.handled_by(builds.select),
            calls.UnpackBlob.handled_by(builds.unpack),
        ]
        self._handlers = dict(handlers)

    async def serve(self, listener: socket.socket, tasks: Tasks) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
            except OSError as error:  # Such as when it is out of descriptors.
                logger.error("cannot accept a call: %s", error)
                await asyncio.sleep(0.5)
            else:
                tasks.start(self._serve_call(Channel(connection)), "call")

    async def _serve_call(self, channel: Channel) -> None:
        """A call runs to its end even if its caller goes away, so that a retry finds it done."""
        with closing(channel), suppress(ConnectionError), ExitStack() as handed_over, pins.scope():
            result, sockets, blob = None, [], None
            try:
                request = await Request.receive(channel)
                call: WorkerCall[Any] = WorkerCall.decode(request)
                if isinstance(call, calls.WatchMachines):
                    await self._watch(call, channel)
                with tracing.entered(f"worker {call.method}", "server", request.trace), _as_space_error(call):
                    match call:
                        case calls.ConnectAgent(sandbox_id):
                            sockets = [await self._sandboxes.connect(sandbox_id)]
                        case calls.Listen(sandbox_id):
                            sockets = self._sandboxes.get(sandbox_id).listen()
                        case calls.ReadBlob(owner, digest):
                            blob = self._blobs.get(owner, digest)
                        case calls.PutBlob(owner):
                            result = call.encode_reply(
                                await self._blobs.receive(owner, channel.receive_stream())
                            )
                        case _ if handler := self._handlers.get(type(call)):
                            result = call.encode_reply(await handler(call))
                        case _:
                            raise InvalidRequest(f"the worker does not serve {call.method}")
            except SpaceError as error:
                await channel.send({"error": error.to_json()})
                return
            await channel.send({"result": result}, *map(handed_over.enter_context, sockets))
            if blob:
                await channel.send_stream(read_parts(blob))

    async def _watch(self, call: calls.WatchMachines, channel: Channel) -> NoReturn:
        """Ends only by ConnectionError, at the first change after the caller has gone."""
        changes: asyncio.Queue[MachineStatus] = asyncio.Queue()
        self._sandboxes.watchers.add(changes.put_nowait)
        try:
            await channel.send({"result": None})
            while True:
                await channel.send({"result": call.encode_reply(await changes.get())})
        finally:
            self._sandboxes.watchers.discard(changes.put_nowait)


@contextmanager
def _as_space_error(call: WorkerCall[Any]) -> Iterator[None]:
    """Logs an unexpected exception, and raises in its place an error that the caller may see."""
    try:
        yield
    except SpaceError:
        raise
    except Exception as error:
        if isinstance(error, ConnectionError) and isinstance(call, calls.PutBlob):
            raise  # The uploader has gone.
        if isinstance(error, OSError) and error.errno == errno.ENOSPC:
            raise CapacityUnavailable("the host's disk is full", resource="disk") from error
        logger.exception("%s failed", call.method)
        reason = error.strerror if isinstance(error, OSError) and error.strerror else type(error).__name__
        raise SpaceError(f"the worker failed ({reason}); its log has the details") from error
