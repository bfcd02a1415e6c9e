"""Access to a volume's files, through its writer. A volume that has none gets a helper sandbox for that."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from space.control.db import sandboxes, volumes
from space.control.records.callers import Caller, IdempotencyKey
from space.control.records.operations import OperationRecord
from space.control.records.sandboxes import SandboxRecord
from space.control.services.base import Service, query
from space.control.services.guests import GuestService, is_not_running
from space.control.services.lifecycle import LifecycleService
from space.control.services.operations import OperationService
from space.control.services.sandboxes import SandboxRequest, SandboxService
from space.guest.protocol import volume_directory
from space.model import limits
from space.model.egress.policy import CLOSED
from space.model.errors import Conflict, NotFound, ServiceUnavailable
from space.model.idle import IdleAction, IdlePolicy
from space.model.ids import uuid_of
from space.model.lifecycle import STARTING_STATES, State
from space.model.shape import ResourceRequest
from space.model.template import DEFAULT_TEMPLATE
from space.model.volumes import MountRequest
from space.rpc.agent.files import FilesClient

# The helper's deletion is what saves the volume.
_IDLE_S = 5
_DISK_MIB = 1024
_ATTEMPTS = 5
_AWAIT_TRANSFERS_S = 30


@dataclass
class VolumeFileService(Service):
    _sandboxes: SandboxService
    _lifecycle: LifecycleService
    _operations: OperationService
    _guests: GuestService

    get_owner = query(volumes.get_owner)

    @asynccontextmanager
    async def open(
        self, caller: Caller, volume_id: str, user: str, *, to_write: bool
    ) -> AsyncIterator[FilesClient]:
        """Yields the volume's files. A write succeeds only if the volume's save is known to come after it."""
        writer = await self._running_writer(caller, volume_id)
        retry = ServiceUnavailable("the volume was being saved meanwhile; try again")
        try:
            with self._guests.streaming(writer.id):
                yield self._files(writer, volume_id, user)
        except Conflict as error:
            raise retry if is_not_running(error) else error from None
        if to_write:
            current = await self._find_writer(caller, volume_id)
            if not current or current.id != writer.id or current.desired_state == State.DELETED:
                raise retry

    async def create_sandbox(
        self, caller: Caller, request: SandboxRequest, key: IdempotencyKey | None
    ) -> OperationRecord:
        """Creates a sandbox that takes its volumes over from their helpers."""
        attempts_left = _ATTEMPTS
        while True:
            for mount in request.mounts:
                await self.delete_helper(caller, mount.volume)
            try:
                return (await self._sandboxes.create(caller, request, key=key))[0]
            except Conflict as error:  # A file call may have created another helper meanwhile.
                attempts_left -= 1
                if not attempts_left or error.details.get("reason") != "volume_in_use":
                    raise

    async def make_world_writable(self, writer: SandboxRecord) -> None:
        """Lets every user write to the top of the sandbox's new volumes, as on E2B."""
        if writer.mounts:
            mounts = await self._database.run(volumes.list_attachments, writer, only_written=True)
            for mount in (each for each in mounts if not each.is_saved):
                await self._files(writer, mount.volume_id, "root").set_permissions("/", mode=0o777)

    async def delete_helper(self, caller: Caller, id_or_name: str) -> None:
        """Deletes the volume's helper, if it has one, once its transfers have ended."""
        with suppress(NotFound):
            if (writer := await self._find_writer(caller, id_or_name)) and writer.helper_for:
                for _ in range(_AWAIT_TRANSFERS_S * 20):
                    if not self._guests.count_streams(writer.id):
                        await self._operations.wait_succeeded(await self._lifecycle.delete(caller, writer.id))
                        return
                    await asyncio.sleep(0.05)
                raise Conflict(
                    f"files of volume {id_or_name} are being transferred; try again once that is over"
                )

    def _files(self, writer: SandboxRecord, volume_id: str, user: str) -> FilesClient:
        index = [mount.volume_id for mount in writer.mounts].index(volume_id)
        agent = self._guests.agent(writer.id)
        return FilesClient(agent, user, is_privileged=True, with_details=True, root=volume_directory(index))

    async def _running_writer(self, caller: Caller, volume_id: str) -> SandboxRecord:
        for _ in range(_ATTEMPTS):
            if not (writer := await self._find_writer(caller, volume_id)):
                with suppress(Conflict):  # Another request was first.
                    await self._create_helper(caller, volume_id)
            elif writer.desired_state == State.DELETED:
                if pending := await self._operations.list_unfinished(writer.id):
                    await self._operations.wait_succeeded(pending[-1])
                await asyncio.sleep(0.2)  # Whoever deleted it gets the volume first.
            elif writer.helper_for and writer.state not in (State.RUNNING, *STARTING_STATES):
                await self.delete_helper(caller, volume_id)
            else:
                try:
                    return await self._guests.wait_running(writer)
                except Conflict:
                    raise Conflict(
                        f"the volume's latest files are in sandbox {uuid_of(writer.id).hex}, "
                        "which is not running; resume or kill it"
                    ) from None
        raise ServiceUnavailable("the volume keeps changing hands")

    async def _find_writer(self, caller: Caller, id_or_name: str) -> SandboxRecord | None:
        async with self._database.connection() as connection:
            writer_id = (await volumes.get(connection, caller, id_or_name)).writer_id
            return await sandboxes.find(connection, writer_id) if writer_id else None

    async def _create_helper(self, caller: Caller, volume_id: str) -> None:
        request = SandboxRequest(
            template=DEFAULT_TEMPLATE,
            resources=ResourceRequest(disk_mib=_DISK_MIB),
            network_policy=CLOSED,
            idle_policy=IdlePolicy.after(_IDLE_S, IdleAction.DELETE),
            mounts=[MountRequest(volume_id, "/volume", False)],
            purpose="reaching the files of a volume that is not mounted",
            helper_for=volume_id,
            queue_timeout_s=limits.MAX_E2B_QUEUE_S,
        )
        [operation] = await self._sandboxes.create(caller, request)
        await self._operations.wait_succeeded(operation)
        await self.make_world_writable(await self._sandboxes.get(caller, operation.sandbox_id))
