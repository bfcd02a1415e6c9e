"""The client of a worker. Each call has its own connection, so none can hold up another."""

import asyncio
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from space.model.dockerfile.selectors import Selector
from space.model.errors import ServiceUnavailable
from space.model.object_keys import ObjectKeys
from space.model.shape import Shape
from space.model.template import Manifest
from space.rpc.call import Reply
from space.rpc.channel import Channel, Frames
from space.rpc.worker import calls
from space.rpc.worker.calls import WorkerCall
from space.rpc.worker.messages import (
    BuiltTemplate,
    Cause,
    DiskSource,
    FencingToken,
    Heartbeat,
    MachineSpec,
    MachineStatus,
    PodRef,
    PoolState,
    SavedVolume,
    SelectedFiles,
    SnapshotRef,
    StartPath,
    StoredSnapshot,
    UnpackOptions,
    VolumeAttachment,
    WorkerInfo,
)
from space.telemetry import tracing

STREAMING_CALLS: tuple[type[WorkerCall[Any]], ...] = (calls.PutBlob, calls.ReadBlob, calls.Watch)


class WorkerUnreachable(ServiceUnavailable):
    """The call may or may not have been carried out. Every call is safe to repeat."""


@contextmanager
def traced(call: WorkerCall[Reply]) -> Iterator[dict[str, object]]:
    """Opens the call's span, and yields the request to send."""
    with tracing.calling(f"call {call.method}") as span:
        yield call.encode() | {"trace": span.carrier()}


class WorkerCalls(ABC):
    async def call(self, call: WorkerCall[Reply]) -> Reply:
        async with self.open(call) as connection:
            return call.decode_reply(await connection.result())

    async def describe(self) -> WorkerInfo:
        return await self.call(calls.Describe())

    async def set_pools(self, pools: list[PoolState], keys: dict[str, ObjectKeys] | None = None) -> None:
        await self.call(calls.SetPools(pools, keys))

    async def start(
        self,
        sandbox_id: str,
        generation: int,
        spec: MachineSpec,
        berth: PodRef | None = None,
        keys: ObjectKeys | None = None,
    ) -> StartPath:
        return await self.call(calls.Start(sandbox_id, generation, spec, berth, keys))

    async def warm(self, berth: PodRef, spec: MachineSpec, keys: ObjectKeys | None) -> None:
        await self.call(calls.WarmPod(berth, spec, keys))

    async def memory_mib(self, environment: str, shape: Shape) -> int:
        return await self.call(calls.GetMemoryMib(environment, shape))

    async def remove(self, sandbox_id: str, generation: int) -> None:
        await self.call(calls.Remove(sandbox_id, generation))

    async def pause(self, turn: FencingToken) -> None:
        await self.call(calls.Pause(turn))

    async def resume(self, turn: FencingToken) -> None:
        await self.call(calls.Resume(turn))

    async def capture(self, turn: FencingToken, snapshot_id: str, source: SnapshotRef | None) -> str | None:
        return await self.call(calls.CaptureSnapshot(turn, snapshot_id, source))

    async def store(self, turn: FencingToken, snapshot_id: str) -> StoredSnapshot:
        return await self.call(calls.StoreSnapshot(turn, snapshot_id))

    async def restore(self, turn: FencingToken, saved: SnapshotRef, is_new: bool) -> bool:
        return bool(await self.call(calls.RestoreSnapshot(turn, saved, is_new)))

    async def start_from_disk(
        self, turn: FencingToken, spec: MachineSpec, fallback: SnapshotRef | None, has_own: bool
    ) -> DiskSource:
        return await self.call(calls.StartFromDisk(turn, spec, fallback, has_own))

    async def forget(self, snapshot_id: str, may_be_stored: bool) -> None:
        await self.call(calls.DeleteSnapshot(snapshot_id, may_be_stored))

    async def sweep(self) -> int:
        return await self.call(calls.CollectGarbage())

    async def reencrypt_snapshot(self, snapshot_id: str, digest: str, keys: ObjectKeys) -> None:
        await self.call(calls.ReencryptSnapshot(snapshot_id, digest, keys))

    async def reencrypt_volume(
        self, volume_id: str, keys: ObjectKeys, may_be_plaintext: bool, is_saved: bool
    ) -> None:
        await self.call(calls.ReencryptVolume(volume_id, keys, may_be_plaintext, is_saved))

    async def reencrypt_template(self, digest: str, users: list[ObjectKeys]) -> None:
        await self.call(calls.ReencryptTemplate(digest, users))

    async def store_template(
        self, digest: str, keys: ObjectKeys | None = None, *, is_published: bool = False
    ) -> None:
        await self.call(calls.StoreTemplate(digest, keys, is_published))

    async def import_template(self, digest: str, bucket: str, keys: ObjectKeys) -> Manifest:
        return await self.call(calls.ImportTemplate(digest, bucket, keys))

    async def forget_template(self, digest: str) -> None:
        await self.call(calls.DeleteTemplate(digest))

    async def mount_volumes(
        self, turn: FencingToken, mounts: list[VolumeAttachment], owner: str
    ) -> str | None:
        return await self.call(calls.MountVolumes(turn, mounts, owner))

    async def save_volumes(
        self, turn: FencingToken, mounts: list[VolumeAttachment], fallback: SnapshotRef | None, cause: Cause
    ) -> list[SavedVolume]:
        return await self.call(calls.SaveVolumes(turn, mounts, fallback, cause))

    async def back_up_volumes(
        self, sandbox_id: str, mounts: list[VolumeAttachment], snapshot: SnapshotRef | None, keys: ObjectKeys
    ) -> dict[str, SavedVolume]:
        return await self.call(calls.BackUpVolumes(sandbox_id, mounts, snapshot, keys))

    async def forget_volume(self, volume_id: str) -> None:
        await self.call(calls.DeleteVolume(volume_id))

    async def has_blob(self, owner: UUID, digest: str) -> bool:
        return await self.call(calls.HasBlob(owner, digest))

    async def forget_blobs(self, owner: UUID) -> None:
        await self.call(calls.DeleteBlobs(owner))

    async def flatten(self, owner: UUID, stack: list[str]) -> BuiltTemplate:
        return await self.call(calls.FlattenLayers(owner, stack))

    async def import_archive(self, owner: UUID, blob: str) -> BuiltTemplate:
        return await self.call(calls.ImportArchive(owner, blob))

    async def export(self, owner: UUID, sandbox_id: str, directory: str) -> BuiltTemplate:
        return await self.call(calls.ExportDirectory(owner, sandbox_id, directory))

    async def export_clone(self, owner: UUID, sandbox_id: str) -> BuiltTemplate:
        return await self.call(calls.ExportClone(owner, sandbox_id))

    async def configure(self, template: str, manifest: Manifest, keys: ObjectKeys) -> BuiltTemplate:
        return await self.call(calls.ConfigureTemplate(template, manifest, keys))

    async def select(
        self, owner: UUID, source: str, is_template: bool, selector: Selector, keys: ObjectKeys
    ) -> SelectedFiles:
        return await self.call(calls.SelectFiles(owner, source, is_template, selector, keys))

    async def place(self, sandbox_id: str, owner: UUID, blob: str, how: UnpackOptions) -> None:
        await self.call(calls.UnpackBlob(sandbox_id, owner, blob, how))

    async def statuses(self) -> list[MachineStatus]:
        return await self.call(calls.ListMachines())

    async def pulse(self) -> Heartbeat:
        return await self.call(calls.GetHeartbeat())

    async def put_blob(self, owner: UUID, parts: AsyncIterable[bytes]) -> str:
        """Keeps an upload for that organization's builds, and returns its digest."""
        async with self.open(call := calls.PutBlob(owner)) as connection:
            with suppress(BrokenPipeError, ConnectionResetError):  # The worker refused; its reply says why.
                await connection.send_stream(parts)
            return call.decode_reply(await connection.result())

    async def read_blob(self, owner: UUID, digest: str) -> AsyncGenerator[bytes]:
        async with self.open(calls.ReadBlob(owner, digest)) as connection:
            await connection.result()
            async for part in connection.receive_stream():
                yield part

    async def watch(
        self, on_watching: Callable[[], None], on_change: Callable[[MachineStatus], None]
    ) -> None:
        """Reports each machine that ends or whose connections are cut, until the worker goes away."""
        with tracing.resumed(None):  # The watch is no part of the request that happened to start it.
            async with self.open(call := calls.Watch()) as connection:
                await connection.result()
                on_watching()
                while True:
                    on_change(call.decode_reply(await connection.result()))

    @abstractmethod
    async def connect(self, sandbox_id: str) -> socket.socket:
        """Returns a connection to the sandbox's agent. Its traffic never passes through the worker."""

    @abstractmethod
    def open(self, call: WorkerCall[Reply]) -> AbstractAsyncContextManager[Frames]:
        """Sends the call, and yields the connection for its reply. Raises WorkerUnreachable if that fails."""


class WorkerClient(WorkerCalls):
    """The client of this host's worker."""

    def __init__(self, socket_path: Path) -> None:
        self._socket_path = str(socket_path)

    async def connect(self, sandbox_id: str) -> socket.socket:
        async with self.open(calls.Connect(sandbox_id)) as channel:
            await channel.result()
            return channel.take_sockets()[0]

    async def listen(self, sandbox_id: str) -> list[socket.socket]:
        """Returns the TCP and UDP listeners for the sandbox's outbound traffic. Only one caller gets them.

        For a sandbox in a Pod, a third socket leads to that Pod's shim.
        """
        async with self.open(calls.Listen(sandbox_id)) as channel:
            await channel.result()
            return channel.take_sockets()

    @asynccontextmanager
    async def open(self, call: WorkerCall[Reply]) -> AsyncIterator[Channel]:
        connection = socket.socket(socket.AF_UNIX)
        channel = Channel(connection)
        try:
            with traced(call) as request:
                async with asyncio.timeout(call.timeout_s):
                    connection.connect(self._socket_path)  # On a Unix socket this succeeds or fails at once.
                    await channel.send(request)
                    yield channel
        except OSError as error:
            raise WorkerUnreachable("the worker is not answering; it may be restarting") from error
        finally:
            channel.close()
