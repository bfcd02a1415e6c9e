"""The client of a worker. Each call has its own connection, so none can hold up another."""

import asyncio
import json
import socket
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from pydantic import TypeAdapter

from space.model.dockerfile.selectors import Selector
from space.model.errors import ServiceUnavailable
from space.model.object_keys import ObjectKeys
from space.model.shape import Shape
from space.model.template import Manifest
from space.rpc.channel import Channel, Frames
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

STREAMING_CALLS = ("put_blob", "read_blob", "watch")
CALL_WITHIN_S = 60

# A first start may unpack a large template and boot it under emulation.
_START_WITHIN_S = 1800
_TRANSFER_WITHIN_S = 6 * 3600

_DESCRIPTION = TypeAdapter(WorkerInfo)
_MADE = TypeAdapter(BuiltTemplate)
_STATUSES = TypeAdapter(list[MachineStatus])


class WorkerUnreachable(ServiceUnavailable):
    """The call may or may not have been carried out. Every call is safe to repeat."""


@contextmanager
def requesting(method: str, arguments: dict[str, Any]) -> Iterator[dict[str, object]]:
    """The request to send. The block is the call."""
    with tracing.calling(f"call {method}") as span:
        yield {"method": method, "arguments": arguments, "trace": span.carrier()}


class WorkerCalls(ABC):
    async def describe(self) -> WorkerInfo:
        return _DESCRIPTION.validate_json(json.dumps(await self._call("describe")))

    async def set_pools(self, pools: list[PoolState], keys: dict[str, ObjectKeys] | None = None) -> None:
        """`keys` are for fetching their templates, by digest."""
        await self._call("set_pools", pools=pools, keys=keys)

    async def start(
        self,
        sandbox_id: str,
        generation: int,
        spec: MachineSpec,
        berth: PodRef | None = None,
        keys: ObjectKeys | None = None,
    ) -> StartPath:
        path = await self._call(
            "start",
            _START_WITHIN_S,
            sandbox_id=sandbox_id,
            generation=generation,
            spec=spec,
            berth=berth,
            keys=keys,
        )
        return StartPath(path)

    async def warm(self, berth: PodRef, spec: MachineSpec, keys: ObjectKeys | None) -> None:
        """Starts a machine in that Pod, for the first sandbox that is started there."""
        await self._call("warm", _START_WITHIN_S, berth=berth, spec=spec, keys=keys)

    async def memory_mib(self, environment: str, shape: Shape) -> int:
        """The most that such a machine takes of its host's, its runtime included."""
        return int(await self._call("memory_mib", environment=environment, shape=shape))

    async def remove(self, sandbox_id: str, generation: int) -> None:
        await self._call("remove", _START_WITHIN_S, sandbox_id=sandbox_id, generation=generation)

    async def pause(self, turn: FencingToken) -> None:
        await self._call("pause", _START_WITHIN_S, turn=turn)

    async def resume(self, turn: FencingToken) -> None:
        await self._call("resume", _START_WITHIN_S, turn=turn)

    async def capture(self, turn: FencingToken, snapshot_id: str, source: SnapshotRef | None) -> str | None:
        """Makes a snapshot in the worker's cache: of the paused machine, or else a copy of `source`.

        If it has the files and not the processes, this says why.
        """
        why = await self._call(
            "capture", _TRANSFER_WITHIN_S, turn=turn, snapshot_id=snapshot_id, source=source
        )
        return str(why) if why else None

    async def store(self, turn: FencingToken, snapshot_id: str) -> StoredSnapshot:
        """Returns once the snapshot, its template and its environment are durable in the object store."""
        return StoredSnapshot(
            **await self._call("store", _TRANSFER_WITHIN_S, turn=turn, snapshot_id=snapshot_id)
        )

    async def restore(self, turn: FencingToken, saved: SnapshotRef, is_new: bool) -> bool:
        """In place of any machine that the sandbox has. Whether the snapshot had its processes.

        A new sandbox gets its own hostname.
        """
        return bool(await self._call("restore", _TRANSFER_WITHIN_S, turn=turn, saved=saved, is_new=is_new))

    async def start_from_disk(
        self, turn: FencingToken, spec: MachineSpec, fallback: SnapshotRef | None, has_own: bool
    ) -> DiskSource:
        """From the disk that its ended machine left, if `has_own`; or else `fallback`'s, or the template."""
        return DiskSource(
            await self._call(
                "start_from_disk",
                _TRANSFER_WITHIN_S,
                turn=turn,
                spec=spec,
                fallback=fallback,
                has_own=has_own,
            )
        )

    async def forget(self, snapshot_id: str, may_be_stored: bool) -> None:
        await self._call("forget", _START_WITHIN_S, snapshot_id=snapshot_id, may_be_stored=may_be_stored)

    async def sweep(self) -> int:
        return int(await self._call("sweep", _TRANSFER_WITHIN_S))

    async def reencrypt_snapshot(self, snapshot_id: str, digest: str, keys: ObjectKeys) -> None:
        """Like the next two, it puts the stored copy under the current key, and removes any plaintext."""
        await self._call(
            "reencrypt_snapshot", _TRANSFER_WITHIN_S, snapshot_id=snapshot_id, digest=digest, keys=keys
        )

    async def reencrypt_volume(
        self, volume_id: str, keys: ObjectKeys, may_be_plaintext: bool, is_saved: bool
    ) -> None:
        await self._call(
            "reencrypt_volume",
            _TRANSFER_WITHIN_S,
            volume_id=volume_id,
            keys=keys,
            may_be_plaintext=may_be_plaintext,
            is_saved=is_saved,
        )

    async def reencrypt_template(self, digest: str, users: list[ObjectKeys]) -> None:
        await self._call("reencrypt_template", _TRANSFER_WITHIN_S, digest=digest, users=users)

    async def store_template(
        self, digest: str, keys: ObjectKeys | None = None, *, is_published: bool = False
    ) -> None:
        """Only the host's own need no keys. A published copy opens for whoever knows the digest."""
        await self._call(
            "store_template", _TRANSFER_WITHIN_S, digest=digest, keys=keys, is_published=is_published
        )

    async def import_template(self, digest: str, bucket: str, keys: ObjectKeys) -> Manifest:
        return Manifest.decode(
            await self._call("import_template", _TRANSFER_WITHIN_S, digest=digest, bucket=bucket, keys=keys)
        )

    async def forget_template(self, digest: str) -> None:
        await self._call("forget_template", _START_WITHIN_S, digest=digest)

    async def mount_volumes(self, turn: FencingToken, mounts: list[VolumeAttachment], owner: str) -> None:
        """Fills each working copy that has not been filled. One that was never saved belongs to `owner`."""
        await self._call("mount_volumes", None, turn=turn, mounts=mounts, owner=owner)

    async def save_volumes(
        self, turn: FencingToken, mounts: list[VolumeAttachment], fallback: SnapshotRef | None, cause: Cause
    ) -> list[SavedVolume]:
        """From its machine, its disk or else `fallback`; its commands stay stopped unless this fails.

        What the guest does not give is read from a copy of its disk. With a cause, a volume that cannot be
        read there either is only that volume's failure: the sandbox must not outlive its time.
        """
        found = await self._call(
            "save_volumes", None, turn=turn, mounts=mounts, fallback=fallback, cause=cause
        )
        return [SavedVolume(**each) for each in found]

    async def back_up_volumes(
        self, sandbox_id: str, mounts: list[VolumeAttachment], snapshot: SnapshotRef | None, keys: ObjectKeys
    ) -> dict[str, SavedVolume]:
        """Saves those that have changed, from `snapshot` or else the sandbox's disk, and leaves it alone.

        By volume, for each that has a new mark.
        """
        found = await self._call(
            "back_up_volumes", None, sandbox_id=sandbox_id, mounts=mounts, snapshot=snapshot, keys=keys
        )
        return {volume_id: SavedVolume(**each) for volume_id, each in found.items()}

    async def forget_volume(self, volume_id: str) -> None:
        await self._call("forget_volume", _START_WITHIN_S, volume_id=volume_id)

    async def put_blob(self, owner: UUID, parts: AsyncIterable[bytes]) -> str:
        """Keeps an upload for that organization's builds, and returns its digest."""
        async with self._calling("put_blob", None, owner=owner) as channel:
            with suppress(BrokenPipeError, ConnectionResetError):  # It has refused, and says why.
                await channel.send_stream(parts)
            return str(await channel.result())

    async def read_blob(self, owner: UUID, digest: str) -> AsyncGenerator[bytes]:
        async with self._calling("read_blob", None, owner=owner, digest=digest) as channel:
            await channel.result()
            async for part in channel.receive_stream():
                yield part

    async def has_blob(self, owner: UUID, digest: str) -> bool:
        return bool(await self._call("has_blob", owner=owner, digest=digest))

    async def forget_blobs(self, owner: UUID) -> None:
        await self._call("forget_blobs", _START_WITHIN_S, owner=owner)

    async def flatten(self, owner: UUID, stack: list[str]) -> BuiltTemplate:
        """A template of these layers, the lowest first. Like the next two, it has no configuration."""
        return await self._make("flatten", owner=owner, stack=stack)

    async def import_archive(self, owner: UUID, blob: str) -> BuiltTemplate:
        return await self._make("import_archive", owner=owner, blob=blob)

    async def export(self, owner: UUID, sandbox_id: str, directory: str) -> BuiltTemplate:
        return await self._make("export", owner=owner, sandbox_id=sandbox_id, directory=directory)

    async def export_clone(self, owner: UUID, sandbox_id: str) -> BuiltTemplate:
        """The files of a sandbox that is in use, as they are at one moment. It is paused for that moment."""
        return await self._make("export_clone", owner=owner, sandbox_id=sandbox_id)

    async def configure(self, template: str, manifest: Manifest, keys: ObjectKeys) -> BuiltTemplate:
        """A template with that one's files, and the rest of this manifest."""
        return await self._make("configure", template=template, manifest=manifest, keys=keys)

    async def select(
        self, owner: UUID, source: str, is_template: bool, selector: Selector, keys: ObjectKeys
    ) -> SelectedFiles:
        """Makes a blob of the matching files of a blob or a template."""
        asked = {"source": source, "is_template": is_template, "selector": selector, "keys": keys}
        return SelectedFiles(**await self._call("select", _TRANSFER_WITHIN_S, owner=owner, **asked))

    async def place(self, sandbox_id: str, owner: UUID, blob: str, how: UnpackOptions) -> None:
        await self._call("place", _TRANSFER_WITHIN_S, sandbox_id=sandbox_id, owner=owner, blob=blob, how=how)

    async def statuses(self) -> list[MachineStatus]:
        return _STATUSES.validate_python(await self._call("statuses"))

    @abstractmethod
    async def connect(self, sandbox_id: str) -> socket.socket:
        """A connection to the sandbox's agent. What crosses it never passes through the worker."""

    async def watch(
        self, on_watching: Callable[[], None], on_change: Callable[[MachineStatus], None]
    ) -> None:
        """Reports each machine that ends or whose connections are cut, until the worker goes away."""
        with tracing.resumed(None):  # It is no part of a request that happened to start it.
            async with self._calling("watch", None) as channel:
                await channel.result()
                on_watching()
                while True:
                    on_change(MachineStatus(**await channel.result()))

    async def _make(self, method: str, /, **arguments: object) -> BuiltTemplate:
        return _MADE.validate_python(await self._call(method, _TRANSFER_WITHIN_S, **arguments))

    async def _call(
        self, method: str, timeout_s: float | None = CALL_WITHIN_S, /, **arguments: object
    ) -> Any:
        async with self._calling(method, timeout_s, **arguments) as channel:
            return await channel.result()

    @abstractmethod
    def _calling(
        self, method: str, timeout_s: float | None, /, **arguments: object
    ) -> AbstractAsyncContextManager[Frames]:
        """Sends the request. A failure of the connection is WorkerUnreachable."""


class WorkerClient(WorkerCalls):
    """For the worker of this host."""

    def __init__(self, socket_path: Path) -> None:
        self._socket_path = str(socket_path)

    async def connect(self, sandbox_id: str) -> socket.socket:
        async with self._calling("connect", CALL_WITHIN_S, sandbox_id=sandbox_id) as channel:
            await channel.result()
            return channel.take_sockets()[0]

    async def listen(self, sandbox_id: str) -> list[socket.socket]:
        """The listeners, TCP and UDP, that get the sandbox's outbound traffic. Only one may hold them.

        For a sandbox in a Pod, a third socket leads to that Pod's shim.
        """
        async with self._calling("listen", CALL_WITHIN_S, sandbox_id=sandbox_id) as channel:
            await channel.result()
            return channel.take_sockets()

    async def pulse(self) -> Heartbeat:
        return Heartbeat(**await self._call("pulse"))

    async def extend(self, until_s: float, keeps: list[str] | None) -> None:
        """Its lease. A fenced worker first removes every other sandbox, and then thaws these."""
        await self._call("extend", until_s=until_s, keeps=keeps)

    def forwarding(self, method: str, arguments: dict[str, object]) -> AbstractAsyncContextManager[Channel]:
        return self._calling(method, None, **arguments)

    @asynccontextmanager
    async def _calling(
        self, method: str, timeout_s: float | None, /, **arguments: object
    ) -> AsyncIterator[Channel]:
        connection = socket.socket(socket.AF_UNIX)
        channel = Channel(connection)
        try:
            with requesting(method, arguments) as request:
                async with asyncio.timeout(timeout_s):
                    connection.connect(self._socket_path)  # On a Unix socket this succeeds or fails at once.
                    await channel.send(request)
                    yield channel
        except OSError as error:
            raise WorkerUnreachable("the worker is not answering; it may be restarting") from error
        finally:
            channel.close()
