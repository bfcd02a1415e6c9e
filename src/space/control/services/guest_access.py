"""Access to a sandbox's guest. It counts as activity, and wakes the sandbox if its policy says so."""

import asyncio
from contextlib import suppress

from space.control.db import operations, sandboxes, templates
from space.control.plane import ControlPlane
from space.control.records.operations import OperationArguments, OperationCause, projected_state
from space.control.records.sandboxes import SandboxRecord
from space.model import limits
from space.model.errors import NotReady
from space.model.idle import Source
from space.model.lifecycle import DORMANT, RISING, OperationKind, State
from space.model.template import names_image
from space.rpc.agent.files import FilesClient

_REREAD_EVERY_S = 2


async def wake_on_use(plane: ControlPlane, sandbox: SandboxRecord, source: Source) -> SandboxRecord:
    """Returns the sandbox, running or starting. Raises Conflict if it is neither, and cannot be woken."""
    plane.activity.record(sandbox.id, source)
    if sandbox.state in DORMANT and sandbox.desired_state != State.DELETED:
        async with plane.database.transaction() as connection:
            sandbox = await sandboxes.get(connection, sandbox.owner, sandbox.id, lock=True)
            pending = await operations.list_unfinished(connection, sandbox.id)
            will_sleep = projected_state(sandbox, pending) in DORMANT
            if will_sleep and (
                sandbox.effective_idle_policy.wakes_on(source)
                or await operations.was_evacuated(connection, sandbox.id)
            ):
                pending.append(
                    await operations.enqueue(
                        connection, sandbox, OperationKind.WAKE, OperationArguments(OperationCause(source))
                    )
                )
        if sandbox.state in DORMANT and projected_state(sandbox, pending) == State.RUNNING:
            plane.reconciler.drive(sandbox.id)
            last = await plane.notifications.wait(pending[-1], limits.DEFAULT_WAIT_S)
            sandbox = await plane.reread(sandbox)
            if sandbox.state in DORMANT and not last.completed_at:
                raise NotReady("the sandbox is being woken")
            if last.error:
                sandbox.require(State.RUNNING, *RISING, why=f"it could not be woken: {last.error.message}")
    if sandbox.state == State.CREATING and names_image(sandbox.template):
        # Its user, directory and variables are not known while the image is being imported.
        sandbox = await _wait_up(plane, sandbox)
    sandbox.require(State.RUNNING, *RISING)
    return sandbox


async def files(
    plane: ControlPlane, sandbox: SandboxRecord, user: str | None, *, is_passive: bool = False
) -> FilesClient:
    """As a command of that user's would see them."""
    sandbox = await running(plane, sandbox, None if is_passive else Source.ACCESS)
    async with plane.database.connection() as connection:
        template = await templates.get_manifest(connection, sandbox.template_digest)
    return FilesClient(plane.fleet.agent(sandbox.id), user or template.user, template.cwd)


async def running(plane: ControlPlane, sandbox: SandboxRecord, source: Source | None) -> SandboxRecord:
    """Waits until the sandbox runs. With no source the access is passive: no activity, and no wake."""
    if source:
        sandbox = await wake_on_use(plane, sandbox, source)
    sandbox = await _wait_up(plane, sandbox)
    sandbox.require(State.RUNNING)
    return sandbox


async def _wait_up(plane: ControlPlane, sandbox: SandboxRecord) -> SandboxRecord:
    if sandbox.state in RISING:
        with plane.notifications.subscribe(sandbox.id) as subscription, suppress(TimeoutError):
            async with asyncio.timeout(limits.DEFAULT_WAIT_S):
                while (sandbox := await plane.reread(sandbox)).state in RISING:
                    await subscription.wait(_REREAD_EVERY_S)
    if sandbox.state in RISING:
        raise NotReady(
            f"the sandbox is still {'being created' if sandbox.state == State.CREATING else sandbox.state}"
        )
    return sandbox
