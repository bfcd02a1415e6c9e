"""What each operation does. A crash can come between any two steps, so each starts over safely."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from space.control import builds, operations, sandboxes, snapshots
from space.control.activity import Activity
from space.control.database import Database
from space.control.egress.gateways import Gateways
from space.control.leases import Claim, Outcome
from space.control.mounts import Mounts
from space.control.news import News
from space.control.queue import Queue
from space.control.sandboxes import Sandbox
from space.control.snapshots import Snapshot
from space.control.substrates.interface import Substrate
from space.model import lifecycle
from space.model.errors import Conflict, FailedPrecondition, OperationFailed, ServiceUnavailable, SpaceError
from space.model.lifecycle import TRANSITIONS, OperationKind, State
from space.model.runtimes import Offer
from space.rpc.messages import MachineSpec, StartPath

_LOOK_AT_BUILD_EVERY_S = 0.5


class Actions:
    def __init__(
        self,
        database: Database,
        substrate: Substrate,
        gateways: Gateways,
        news: News,
        activity: Activity,
        drive: Callable[[str], None],
    ) -> None:
        self.queue = Queue(news)
        self._mounts = Mounts(database, substrate)
        self._database = database
        self._substrate = substrate
        self._gateways = gateways
        self._news = news
        self._activity = activity
        self._drive = drive
        self._by_kind: dict[str, Callable[[Claim], Awaitable[Outcome]]] = {
            OperationKind.CREATE: self._create,
            OperationKind.UPDATE: self._update,
            OperationKind.PAUSE: self._pause,
            OperationKind.SUSPEND: self._suspend,
            OperationKind.WAKE: self._wake,
            OperationKind.START: self._start,
            OperationKind.CHECKPOINT: self._checkpoint,
            OperationKind.FORK: self._fork,
            OperationKind.ROLLBACK: self._restore,
            OperationKind.DELETE: self._delete,
        }

    async def carry_out(self, held: Claim) -> Outcome:
        # It was legal when it was accepted, but an operation ahead of it may have failed.
        lifecycle.check(held.kind, held.from_state, held.sandbox.id)
        if held.from_state == TRANSITIONS[held.kind].target and held.kind != OperationKind.ROLLBACK:
            return Outcome()
        if self._was_just_used(held):
            raise Conflict("the sandbox was used at the last moment, so it stays as it is")
        return await self._by_kind[held.kind](held)

    def _was_just_used(self, held: Claim) -> bool:
        """Between an idle review and its operation's start. Any later request sees that operation."""
        operation = held.operation
        if operation.arguments.get("cause") != "idle" or held.kind == OperationKind.DELETE or held.is_retry:
            return False
        return self._activity.was_commanded_since(held.sandbox.id, operation.created_at)

    async def _create(self, held: Claim) -> Outcome:
        if build_id := held.operation.arguments.get("build_id"):
            held = replace(held, sandbox=await self._wait_built(held.sandbox, build_id))
        sandbox, start = held.sandbox, partial(self._start_machine, held)
        if queue_s := held.operation.arguments.get("queue_timeout_s"):
            outcome = await self.queue.admit(held.operation, queue_s, start)
        else:
            outcome = await start()
        await self._connect(sandbox, is_new=True)
        return outcome

    async def _wait_built(self, sandbox: Sandbox, build_id: str) -> Sandbox:
        """The sandbox with its own template, in place of the one that stood in for it."""
        while True:
            async with self._database.connection() as connection:
                build = await builds.get(connection, sandbox.organization_id, build_id)
                if build.digest:
                    return await sandboxes.set_template(connection, sandbox.id, build.digest)
                current = await sandboxes.get(connection, sandbox.organization_id, sandbox.id)
            if build.error:
                raise FailedPrecondition(
                    f"{build.template} could not be built: {build.error['message']}", build_id=build_id
                )
            if current.desired_state == State.DELETED:
                raise FailedPrecondition("the sandbox was deleted while it waited for its template")
            await asyncio.sleep(_LOOK_AT_BUILD_EVERY_S)

    async def _start_machine(self, held: Claim) -> Outcome:
        if not held.operation.snapshot_id:
            path = await self._substrate.start(held.sandbox.id, held.sandbox.generation, held.sandbox.spec)
            await self._mounts.mount(held)
            return Outcome({"start": path})
        snapshot = await self._snapshot(held.operation.snapshot_id)
        if not snapshot.digest and snapshot.state != "ready":
            raise OperationFailed("the sandbox that it is a fork of could not be saved")
        await self._substrate.restore(held.turn, snapshot.saved, True)
        return Outcome({"start": StartPath.RESTORE}, snapshot.id if snapshot.digest else None, snapshot.offer)

    async def _update(self, held: Claim) -> Outcome:
        if held.from_state not in lifecycle.WITHOUT_MACHINE:
            await self._gateways.grant(held.sandbox)
        return Outcome()

    async def _pause(self, held: Claim) -> Outcome:
        await self._substrate.pause(held.turn)
        return Outcome()

    async def _suspend(self, held: Claim) -> Outcome:
        snapshot_id = await self._save(held, stays_paused=True, is_durable=True)
        # It is safe now, so nothing may fail the operation. The observer removes whatever this leaves.
        await self._gateways.drop(held.sandbox.id)
        with suppress(SpaceError):
            await self._substrate.remove(held.sandbox.id, held.sandbox.generation)
        return Outcome(snapshot_id=snapshot_id)

    async def _wake(self, held: Claim) -> Outcome:
        if held.from_state == State.SUSPENDED:
            return await self._restore(held)
        await self._gateways.grant(held.sandbox)
        await self._substrate.resume(held.turn)
        return Outcome()

    async def _restore(self, held: Claim) -> Outcome:
        snapshot = await self._snapshot(held.operation.snapshot_id or held.sandbox.snapshot_id)
        # Until the grant, the guest's connections wait unanswered: none is refused, and none gets through.
        await self._substrate.restore(held.turn, snapshot.saved, False)
        await self._connect(held.sandbox, is_new=False)
        return Outcome({}, snapshot.id, snapshot.offer)

    async def _start(self, held: Claim) -> Outcome:
        sandbox, offer = held.sandbox, Offer(**held.operation.arguments["offer"])
        async with self._database.connection() as connection:
            last = await snapshots.find(connection, sandbox.snapshot_id)
        spec = MachineSpec(sandbox.template_digest, offer.environment, sandbox.spec.shape)
        usable = last.saved if last and last.state == "ready" else None
        source = await self._substrate.start_from_disk(
            held.turn, spec, usable, held.from_state != State.SUSPENDED
        )
        await self._mounts.mount(held)
        await self._connect(sandbox, is_new=False)
        return Outcome({"disk": source}, offer=offer)

    async def _checkpoint(self, held: Claim) -> Outcome:
        snapshot_id = await self._save(held, stays_paused=False, is_durable=True)
        # A suspended sandbox stays in its own.
        return Outcome(
            {"snapshot_id": snapshot_id}, None if held.from_state == State.SUSPENDED else snapshot_id
        )

    async def _fork(self, held: Claim) -> Outcome:
        """All of the children run, or none is left."""
        async with self._database.connection() as connection:
            children = await operations.of_batch(connection, held.operation.id)
        await self._save(held, stays_paused=False, is_durable=False)
        for child in children:
            self._drive(child.sandbox_id)
        children = await self._news.wait_all(children, None)
        if not all(child.completed_at for child in children):
            raise ServiceUnavailable("the database is unavailable")
        if not (error := next((child.error for child in children if child.error), None)):
            return Outcome()
        async with self._database.transaction() as connection:
            ids = [child.sandbox_id for child in children]
            removals = await operations.add_deletes(connection, await sandboxes.lock_all(connection, ids))
        for removal in removals:
            self._drive(removal.sandbox_id)
        await self._news.wait_all(removals, None)
        raise SpaceError.from_json(error)

    async def _delete(self, held: Claim) -> Outcome:
        await self._mounts.release(held)
        await self._gateways.drop(held.sandbox.id)
        await self._substrate.remove(held.sandbox.id, held.sandbox.generation)
        return Outcome()

    async def _save(self, held: Claim, *, stays_paused: bool, is_durable: bool) -> str:
        """The operation's snapshot, once it is ready. If that fails, the sandbox goes on as it was."""
        snapshot = await self._snapshot(held.operation.snapshot_id)
        if snapshot.state != "creating":
            return snapshot.id
        is_suspended = held.from_state == State.SUSPENDED
        try:
            if not is_suspended:
                await self._substrate.pause(held.turn)
            source = (await self._snapshot(held.sandbox.snapshot_id)).saved if is_suspended else None
            await self._substrate.capture(held.turn, snapshot.id, source)
            if not stays_paused and held.from_state == State.RUNNING:
                await self._substrate.resume(held.turn)
            stored = await self._substrate.store(held.turn, snapshot.id) if is_durable else None
        except ServiceUnavailable:
            raise
        except SpaceError:
            await self._unpause(held)
            raise
        async with self._database.connection() as connection:
            await snapshots.mark_ready(connection, snapshot.id, held.sandbox, stored)
        return snapshot.id

    async def _connect(self, sandbox: Sandbox, *, is_new: bool) -> None:
        """Gives a new machine its network. Without the gateway it has none, and gets it once that is back."""
        with suppress(ServiceUnavailable):
            await self._gateways.grant(sandbox, is_new=is_new, has_moved=not is_new)

    async def _unpause(self, held: Claim) -> None:
        if held.from_state == State.RUNNING:
            with suppress(SpaceError):  # The observer tries again.
                await self._substrate.resume(held.turn)

    async def _snapshot(self, snapshot_id: str | None) -> Snapshot:
        async with self._database.connection() as connection:
            if not (snapshot := await snapshots.find(connection, snapshot_id)):
                raise OperationFailed("the sandbox's snapshot is no longer on record")
        return snapshot
