"""Access to a sandbox's guest. It counts as activity, and wakes the sandbox if its policy says so."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from secrets import token_hex

from space.control.activity import ActivityTracker
from space.control.db import idempotency, operations, sandboxes, templates, waiters
from space.control.fleet import Fleet
from space.control.notifications import Notifications, Subscription
from space.control.records.callers import IdempotencyKey
from space.control.records.operations import NewOperation, OperationArguments, OperationCause, projected_state
from space.control.records.sandboxes import SandboxRecord
from space.control.services.base import Driver, Service
from space.control.services.lifecycle import choose_runtime
from space.model import limits
from space.model.errors import QUEUED, Conflict, NotReady, SpaceError
from space.model.idle import ActivitySource
from space.model.lifecycle import DORMANT, STARTING_STATES, OperationKind, State
from space.model.template import Manifest, names_image
from space.rpc.agent.calls import Interrupted
from space.rpc.agent.client import AgentClient
from space.rpc.agent.files import FilesClient
from space.rpc.agent.replies import Sample

_REREAD_EVERY_S = 2
_REWAKE_AFTER_S = 1
_DONE = "done"
_CACHED_MANIFESTS = 256


@dataclass
class GuestService(Service):
    """Its methods take a sandbox that the caller has been authorized for."""

    _fleet: Fleet
    _reconciler: Driver
    _notifications: Notifications
    _activity: ActivityTracker
    _manifests: dict[str, Manifest] = field(default_factory=dict)

    def agent(self, sandbox_id: str) -> AgentClient:
        return self._fleet.agent(sandbox_id)

    def streaming(self, sandbox_id: str) -> AbstractContextManager[None]:
        """Counts as activity for as long as the block lasts."""
        return self._activity.streaming(sandbox_id)

    def count_streams(self, sandbox_id: str) -> int:
        return self._activity.streams_of(sandbox_id)

    def record_access(self, sandbox_id: str) -> None:
        self._activity.record(sandbox_id, ActivitySource.ACCESS)

    def subscribe(self, sandbox_id: str) -> AbstractContextManager[Subscription]:
        return self._notifications.subscribe(sandbox_id)

    def variables(self, sandbox: SandboxRecord) -> dict[str, str]:
        return sandbox.variables(self._database.keyring())

    async def reload(self, sandbox: SandboxRecord) -> SandboxRecord:
        return await self._database.run(sandboxes.get, sandbox.owner, sandbox.id)

    async def manifest(self, sandbox: SandboxRecord) -> Manifest:
        """A digest names its manifest's content, so a cached one is never out of date."""
        digest, cached = sandbox.template_digest, self._manifests
        manifest = cached.pop(digest, None) or await self._database.run(templates.get_manifest, digest)
        cached[digest] = manifest  # The least recently used is first.
        if len(cached) > _CACHED_MANIFESTS:
            del cached[next(iter(cached))]
        return manifest

    async def wake_on_use(self, sandbox: SandboxRecord, source: ActivitySource) -> SandboxRecord:
        """Returns the sandbox, running or starting. Raises Conflict if it is neither, and cannot be woken."""
        self._activity.record(sandbox.id, source)
        if _is_asleep(sandbox) and sandbox.desired_state != State.DELETED:
            async with self._database.transaction() as connection:
                sandbox = await sandboxes.get(connection, sandbox.owner, sandbox.id, lock=True)
                pending = await operations.list_unfinished(connection, sandbox.id)
                stays_dormant = projected_state(sandbox, pending) in DORMANT
                if stays_dormant and (
                    sandbox.effective_idle_policy.wakes_on(source)
                    or sandbox.is_suspended_for_memory
                    or await operations.was_evacuated(connection, sandbox.id)
                ):
                    wake = NewOperation(OperationKind.WAKE, OperationArguments(OperationCause(source)))
                    pending.append(await operations.enqueue(connection, sandbox, wake))
                stays_stopped = _is_asleep(sandbox) and projected_state(sandbox, pending) == State.STOPPED
                if stays_stopped and sandbox.effective_idle_policy.wakes_on(source):
                    runtime_info = choose_runtime(self._fleet, sandbox)
                    arguments = OperationArguments(OperationCause(source), runtime_info=runtime_info)
                    start = NewOperation(OperationKind.START, arguments)
                    pending.append(await operations.enqueue(connection, sandbox, start))
            if _is_asleep(sandbox) and projected_state(sandbox, pending) == State.RUNNING:
                self._reconciler.drive(sandbox.id)
                last = await self._notifications.wait(pending[-1], limits.DEFAULT_WAIT_S)
                sandbox = await self.reload(sandbox)
                if _is_asleep(sandbox) and not last.completed_at:
                    raise NotReady("the sandbox is being woken")
                if last.error:
                    sandbox.require(
                        State.RUNNING, *STARTING_STATES, why=f"it could not be woken: {last.error.message}"
                    )
        if sandbox.state in (State.RESTORING, State.STARTING):
            sandbox = await self._wait_admitted(sandbox)
        if sandbox.state == State.CREATING and names_image(sandbox.template):
            # Its user, directory and variables are not known while the image is being imported.
            sandbox = await self._wait_started(sandbox)
        sandbox.require(State.RUNNING, *STARTING_STATES)
        return sandbox

    async def wake_if_suspended_for_memory(self, sandbox: SandboxRecord) -> None:
        """For a call that is under way, which may have begun just as its sandbox was found idle."""
        if sandbox.is_suspended_for_memory and sandbox.state == State.SUSPENDED:
            with suppress(SpaceError):
                async with self._database.transaction() as connection:
                    sandbox = await sandboxes.get(connection, sandbox.owner, sandbox.id, lock=True)
                    pending = await operations.list_unfinished(connection, sandbox.id)
                    if pending or not sandbox.is_suspended_for_memory:
                        return
                    wake = NewOperation(OperationKind.WAKE, OperationArguments(OperationCause.ACCESS))
                    await operations.enqueue(connection, sandbox, wake)
                self._reconciler.drive(sandbox.id)
                await asyncio.sleep(_REWAKE_AFTER_S)  # If the wake fails at once, the caller asks again.

    async def wait_running(
        self, sandbox: SandboxRecord, source: ActivitySource | None = ActivitySource.ACCESS
    ) -> SandboxRecord:
        """Waits until the sandbox runs. With no source the access is passive: no activity, and no wake."""
        if source:
            sandbox = await self.wake_on_use(sandbox, source)
        sandbox = await self._wait_started(sandbox)
        sandbox.require(State.RUNNING)
        return sandbox

    async def running_agent(
        self, sandbox: SandboxRecord, source: ActivitySource | None = ActivitySource.ACCESS
    ) -> AgentClient:
        return self.agent((await self.wait_running(sandbox, source)).id)

    async def files(
        self, sandbox: SandboxRecord, user: str | None, *, is_passive: bool = False
    ) -> FilesClient:
        """Returns the sandbox's files as a command of that user would see them."""
        source = None if is_passive else ActivitySource.ACCESS
        template = await self.manifest(await self.wait_running(sandbox, source))

        def find_home() -> str | None:
            home = (template.env | self.variables(sandbox)).get("HOME", "")
            return home if home.startswith("/") else None

        return FilesClient(self.agent(sandbox.id), user or template.user, template.cwd, find_home=find_home)

    async def usage(self, sandbox: SandboxRecord) -> list[Sample]:
        """Returns the guest's resource samples, without waking it. One that does not run has none."""
        if sandbox.state == State.RUNNING:
            with suppress(Interrupted):
                return await self.agent(sandbox.id).usage()
        return []

    async def start_sampling(self, sandbox_id: str) -> None:
        """The agent samples resources from its first `usage` call on. A failure here does not matter."""
        with suppress(SpaceError):
            await self.agent(sandbox_id).usage()

    async def run_once(
        self,
        sandbox_id: str,
        key: IdempotencyKey | None,
        change: Callable[[], Awaitable[object]],
        *,
        is_idempotent: bool,
    ) -> None:
        """Skips a change that is repeated within a minute. No transaction is held while the guest works.

        The key is durable before the change begins, unless making it twice has the same result as once.
        """
        if not key:
            await change()
            return
        key, attempt = replace(key, route=f"{key.route} {sandbox_id}"), token_hex(16)
        earlier = None
        if not await self._database.run(idempotency.claim_unused, key, attempt, is_lazy=is_idempotent):
            async with self._database.transaction() as connection:
                earlier = await idempotency.claim(connection, key, attempt)
                await idempotency.update_outcome(connection, attempt, attempt)
        if earlier not in (None, _DONE):
            raise Conflict("the first request with this Idempotency-Key has not finished")
        is_done = False
        try:
            if not earlier:
                await change()
                is_done = True
        finally:
            async with self._database.connection() as connection:
                if is_done:
                    await idempotency.update_outcome_lazily(connection, attempt, _DONE)
                else:
                    await idempotency.delete(connection, attempt)

    async def _wait_admitted(self, sandbox: SandboxRecord) -> SandboxRecord:
        """Waits while the sandbox is in the queue. The call has done nothing yet, so it can be repeated."""
        pending = await self._database.run(operations.list_unfinished, sandbox.id)
        for _ in range(limits.MAX_E2B_QUEUE_S // limits.DEFAULT_WAIT_S):
            if (sandbox := await self._reload_started(sandbox)).state not in STARTING_STATES:
                has_failed = pending and sandbox.state != State.RUNNING
                if has_failed and (error := (await self._database.run(operations.reload, pending[0])).error):
                    sandbox.require(State.RUNNING, why=f"it could not be woken: {error.message}")
                return sandbox
            if not (messages := await self._database.run(waiters.list_messages, [sandbox.id])):
                return sandbox
        raise NotReady(messages[sandbox.id], reason=QUEUED)

    async def _reload_started(self, sandbox: SandboxRecord) -> SandboxRecord:
        """Returns the sandbox once it is no longer starting, or else after a while."""
        if sandbox.state in STARTING_STATES:
            with self._notifications.subscribe(sandbox.id) as subscription, suppress(TimeoutError):
                async with asyncio.timeout(limits.DEFAULT_WAIT_S):
                    while (sandbox := await self.reload(sandbox)).state in STARTING_STATES:
                        await subscription.wait(_REREAD_EVERY_S)
        return sandbox

    async def _wait_started(self, sandbox: SandboxRecord) -> SandboxRecord:
        sandbox = await self._reload_started(sandbox)
        if sandbox.state in STARTING_STATES:
            state = "being created" if sandbox.state == State.CREATING else sandbox.state
            raise NotReady(f"the sandbox is still {state}")
        return sandbox


def _is_asleep(sandbox: SandboxRecord) -> bool:
    """Whether a use may wake it. One that a crash stopped may have lost files, which its user must learn."""
    return sandbox.state in (*DORMANT, State.STOPPING) or sandbox.is_stored


def is_not_running(error: SpaceError) -> bool:
    return error.details.get("reason") == "sandbox_not_running"
