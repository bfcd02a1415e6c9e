"""A volume's files are reached in its writer. One that has none gets a helper: a sandbox made for that."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from space.api.e2b.addresses import shown
from space.api.e2b.errors import is_gone
from space.api.e2b.management.routing import succeeded
from space.control.db import operations, sandboxes, volumes
from space.control.plane import ControlPlane
from space.control.records.callers import Caller, IdempotencyKey
from space.control.records.operations import OperationRecord
from space.control.records.sandboxes import SandboxRecord
from space.control.services import creation, guest_access, lifecycle
from space.guest.protocol import volume_directory
from space.model.egress.policy import CLOSED
from space.model.errors import Conflict, NotFound, ServiceUnavailable
from space.model.idle import Action, IdlePolicy, Source
from space.model.lifecycle import RISING, OperationKind, State
from space.model.template import DEFAULT_TEMPLATE
from space.model.volumes import MountRequest
from space.rpc.agent.files import FilesClient

# Its deletion is what saves the volume.
_IDLE_S = 5
_DISK_MIB = 1024
_ATTEMPTS = 5
_AWAIT_TRANSFERS_S = 30


async def share_new(plane: ControlPlane, writer: SandboxRecord) -> None:
    """E2B lets every user write to the top of a volume, where Space gives a new one to the template's."""
    if writer.mounts:
        async with plane.database.connection() as connection:
            mounts = await volumes.list_attachments(connection, writer, only_written=True)
        for mount in (each for each in mounts if not each.is_saved):
            await _files(plane, writer, mount.volume_id, "root").set_permissions("/", mode=0o777)


async def dismiss(plane: ControlPlane, caller: Caller, named: str) -> None:
    """Ends the volume's helper, once its transfers have ended."""
    with suppress(NotFound):
        if (writer := await _writer(plane, caller, named)) and writer.helper_for:
            for _ in range(_AWAIT_TRANSFERS_S * 20):
                if not plane.activity.streams_of(writer.id):
                    request = lifecycle.LifecycleRequest(plane, caller, writer.id, None)
                    await succeeded(plane, await request.submit(OperationKind.DELETE))
                    return
                await asyncio.sleep(0.05)
            raise Conflict(f"files of volume {named} are being transferred; try again once that is over")


async def create_in_their_place(
    plane: ControlPlane,
    caller: Caller,
    asked: creation.SandboxRequest,
    key: IdempotencyKey | None,
) -> OperationRecord:
    attempts_left = _ATTEMPTS
    while True:
        for mount in asked.mounts:
            await dismiss(plane, caller, mount.volume)
        try:
            return (await creation.create(plane, caller, asked, None, key))[0]
        except Conflict as error:  # A call on its files may have made another meanwhile.
            attempts_left -= 1
            if not attempts_left or error.details.get("reason") != "volume_in_use":
                raise


@asynccontextmanager
async def opened(
    plane: ControlPlane, caller: Caller, volume_id: str, owner: str, *, to_change: bool
) -> AsyncIterator[FilesClient]:
    """Its files, with its top as their root. A change counts only if the save is known to come after it."""
    writer = await _running_writer(plane, caller, volume_id)
    again = ServiceUnavailable("the volume was being saved meanwhile; try again")
    try:
        with plane.activity.streaming(writer.id):
            yield _files(plane, writer, volume_id, owner)
    except Conflict as error:
        raise again if is_gone(error) else error from None
    if to_change:
        still = await _writer(plane, caller, volume_id)
        if not still or still.id != writer.id or still.desired_state == State.DELETED:
            raise again


def _files(plane: ControlPlane, writer: SandboxRecord, volume_id: str, owner: str) -> FilesClient:
    index = [mount.volume_id for mount in writer.mounts].index(volume_id)
    agent = plane.fleet.agent(writer.id)
    return FilesClient(agent, owner, is_privileged=True, with_details=True, root=volume_directory(index))


async def _running_writer(plane: ControlPlane, caller: Caller, volume_id: str) -> SandboxRecord:
    for _ in range(_ATTEMPTS):
        if not (writer := await _writer(plane, caller, volume_id)):
            with suppress(Conflict):  # Another request was first.
                await _create_helper(plane, caller, volume_id)
        elif writer.desired_state == State.DELETED:
            async with plane.database.connection() as connection:
                ahead = await operations.list_unfinished(connection, writer.id)
            if ahead:
                await succeeded(plane, ahead[-1])
            await asyncio.sleep(0.2)  # Whoever dismissed it gets the volume first.
        elif writer.helper_for and writer.state not in (State.RUNNING, *RISING):
            await dismiss(plane, caller, volume_id)
        else:
            try:
                return await guest_access.running(plane, writer, Source.ACCESS)
            except Conflict:
                raise Conflict(
                    f"the volume's latest files are in sandbox {shown(writer.id)}, which is not running; "
                    "resume or kill it"
                ) from None
    raise ServiceUnavailable("the volume keeps changing hands")


async def _writer(plane: ControlPlane, caller: Caller, named: str) -> SandboxRecord | None:
    async with plane.database.connection() as connection:
        writer_id = (await volumes.get(connection, caller, named)).writer_id
        return await sandboxes.find(connection, writer_id) if writer_id else None


async def _create_helper(plane: ControlPlane, caller: Caller, volume_id: str) -> None:
    asked = creation.SandboxRequest(
        template=DEFAULT_TEMPLATE,
        snapshot=None,
        runtime=None,
        name=None,
        resources={"disk_mib": _DISK_MIB},
        env={},
        metadata={},
        network_policy=CLOSED,
        idle_policy=IdlePolicy.after(_IDLE_S, Action.DELETE),
        max_lifetime_s=None,
        queue_timeout_s=None,
        mounts=[MountRequest(volume_id, "/volume", False)],
        purpose="reaching the files of a volume that is not mounted",
        helper_for=volume_id,
    )
    [operation] = await creation.create(plane, caller, asked, None, None)
    await share_new(plane, await plane.sandbox(caller, (await succeeded(plane, operation)).sandbox_id))
