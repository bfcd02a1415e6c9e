"""What each operation does. A crash can come between any two steps, so each starts over safely."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

from space.control.activity import ActivityTracker
from space.control.controllers.reencryption import Reencryption
from space.control.db import builds, operations, quotas, sandboxes, snapshots, templates
from space.control.db.database import Database
from space.control.db.leases import OperationLease, Outcome
from space.control.db.sandboxes import SandboxRecord
from space.control.db.snapshots import SnapshotRecord
from space.control.egress.gateways import Gateways
from space.control.fleet import ConnectedNode, Fleet
from space.control.notifications import Notifications
from space.control.reconciler.volume_mounts import VolumeMounts, copies_of
from space.control.scheduler.interface import Placement, PlacementRequest
from space.control.scheduler.placer import Placer
from space.control.scheduler.queue import Queue
from space.model import lifecycle
from space.model.errors import (
    Conflict,
    FailedPrecondition,
    InvalidRequest,
    OperationFailed,
    QuotaExceeded,
    ServiceUnavailable,
    SpaceError,
)
from space.model.lifecycle import TRANSITIONS, OperationKind, State
from space.model.runtimes import RuntimeInfo
from space.model.shape import shape_for
from space.model.tenancy import Quota
from space.rpc.worker.messages import DiskSource, MachineSpec, StartPath
from space.tasks import Tasks

_LOOK_AT_BUILD_EVERY_S = 0.5


class Actions:
    def __init__(
        self,
        database: Database,
        fleet: Fleet,
        placement: Placer,
        gateways: Gateways,
        news: Notifications,
        activity: ActivityTracker,
        tasks: Tasks,
        drive: Callable[[str], None],
    ) -> None:
        self.queue = Queue(news)
        self._mounts = VolumeMounts(database, placement)
        self._reencryption = Reencryption(database, placement)
        self._database = database
        self._fleet = fleet
        self._placement = placement
        self._gateways = gateways
        self._news = news
        self._activity = activity
        self._tasks = tasks
        self._drive = drive
        self._by_kind: dict[str, Callable[[OperationLease], Awaitable[Outcome]]] = {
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

    async def carry_out(self, held: OperationLease) -> Outcome:
        # It was legal when it was accepted, but an operation ahead of it may have failed.
        lifecycle.check(held.kind, held.from_state, held.sandbox.id)
        if held.from_state == TRANSITIONS[held.kind].target and held.kind != OperationKind.ROLLBACK:
            return Outcome()
        if self._was_just_used(held):
            raise Conflict("the sandbox was used at the last moment, so it stays as it is")
        if held.sandbox.mounts and held.kind in (OperationKind.CREATE, OperationKind.START):
            await self._reencryption.encrypt_volumes([mount["volume_id"] for mount in held.sandbox.mounts])
        keys = self._database.keyring().object_keys(held.sandbox.organization_id)
        return await self._by_kind[held.kind](replace(held, keys=keys))

    def _was_just_used(self, held: OperationLease) -> bool:
        """Between an idle review and its operation's start. Any later request sees that operation."""
        operation = held.operation
        if operation.arguments.get("cause") != "idle" or held.kind == OperationKind.DELETE or held.is_retry:
            return False
        return self._activity.was_commanded_since(held.sandbox.id, operation.created_at)

    async def _create(self, held: OperationLease) -> Outcome:
        if build_id := held.operation.arguments.get("build_id"):
            held = replace(held, sandbox=await self._wait_built(held.sandbox, build_id))
        start = partial(self._start_machine, held)
        if queue_s := held.operation.arguments.get("queue_timeout_s"):
            outcome = await self.queue.admit(held.operation, queue_s, start)
        else:
            outcome = await start()
        if held.sandbox.network_policy:
            await self._connect(held, is_new=True)
        else:  # All that the gateway will do is refuse, and until then the guest's connections wait.
            self._tasks.start(self._connect(held, is_new=True), f"network of {held.sandbox.id}")
        return outcome

    async def _wait_built(self, sandbox: SandboxRecord, build_id: str) -> SandboxRecord:
        """The sandbox with its own template, in place of the one that stood in for it."""
        while True:
            async with self._database.connection() as connection:
                build = await builds.get(connection, sandbox.organization_id, build_id)
                current = await sandboxes.get(connection, sandbox.owner, sandbox.id)
            if build.digest:
                return await self._take_template(sandbox, build.digest)
            if build.failure:
                raise FailedPrecondition(build.failure, build_id=build_id)
            if current.desired_state == State.DELETED:
                raise FailedPrecondition("the sandbox was deleted while it waited for its template")
            await asyncio.sleep(_LOOK_AT_BUILD_EVERY_S)

    async def _take_template(self, sandbox: SandboxRecord, digest: str) -> SandboxRecord:
        """Only now is it known how large a disk its files need."""
        try:
            async with self._database.transaction() as connection:
                shape = shape_for(await templates.manifest_of(connection, digest), sandbox.requested)
                updated = await sandboxes.set_template(connection, sandbox.id, digest, shape.disk_mib)
                if shape.disk_mib > sandbox.disk_mib:
                    await quotas.enforce(connection, sandbox.organization_id, Quota.STORAGE)
        except (InvalidRequest, QuotaExceeded) as error:
            raise FailedPrecondition(f"{sandbox.template}: {error.message}", **error.details) from None
        return updated

    async def _start_machine(self, held: OperationLease) -> Outcome:
        if not held.operation.snapshot_id:
            return await self._start_afresh(held)
        snapshot = await self._snapshot(held.operation.snapshot_id)
        if not snapshot.digest and snapshot.state != "ready":
            raise OperationFailed("the sandbox that it is a fork of could not be saved")
        warning = await self._restore_machine(held, snapshot, is_new=True)
        response = {"start": StartPath.RESTORE, **_warnings(warning, copies_of(held.sandbox))}
        return Outcome(response, snapshot.id if snapshot.digest else None, snapshot.offer)

    async def _start_afresh(self, held: OperationLease) -> Outcome:
        sandbox = held.sandbox
        need = PlacementRequest(sandbox.spec, sandbox.offer, is_fresh=True)

        async def start(seat: Placement) -> Outcome:
            offer, spec = _on(seat, need)
            path = await seat.node.worker.start(sandbox.id, sandbox.generation, spec, seat.berth, held.keys)
            return Outcome({"start": path}, offer=offer)

        outcome = await self._placement.put(held, need, start)
        await self._mounts.mount(held, await self._node(held))
        return outcome

    async def _restore_machine(
        self, held: OperationLease, snapshot: SnapshotRecord, *, is_new: bool
    ) -> str | None:
        """What the caller should be warned of."""

        async def restore(seat: Placement) -> bool:
            await self._placement.note_copy(snapshot, seat.node)
            return await seat.node.worker.restore(
                replace(held.turn, berth=seat.berth), snapshot.saved, is_new
            )

        # A fork's is not stored, so its children start beside it.
        only_on = None if snapshot.digest or not snapshot.nodes else snapshot.nodes[-1]
        need = PlacementRequest(snapshot.spec, snapshot.offer, False, only_on, snapshot.nodes)
        if await self._placement.put(held, need, restore):
            return None
        await self._mounts.mount(held, await self._node(held))
        return "the sandbox has its files, and its processes could not be saved"

    async def _update(self, held: OperationLease) -> Outcome:
        if held.from_state not in lifecycle.WITHOUT_MACHINE or held.sandbox.frozen_from:
            await self._gateways.grant(held.sandbox)
        return Outcome()

    async def _pause(self, held: OperationLease) -> Outcome:
        await (await self._node(held)).worker.pause(held.turn)
        return Outcome()

    async def _suspend(self, held: OperationLease) -> Outcome:
        snapshot_id, warning = await self._save(held, stays_paused=True, is_durable=True)
        # It is safe now, so nothing may fail the operation. The observer removes whatever this leaves.
        with suppress(SpaceError):
            await self._remove(held)
        return Outcome(_warnings(warning), snapshot_id)

    async def _wake(self, held: OperationLease) -> Outcome:
        if held.from_state == State.SUSPENDED:
            return await self._restore(held)
        node = await self._node(held)
        await self._gateways.of(node).grant(held.sandbox)
        await node.worker.resume(held.turn)
        return Outcome()

    async def _restore(self, held: OperationLease) -> Outcome:
        snapshot = await self._snapshot(held.operation.snapshot_id or held.sandbox.snapshot_id)
        # Until the grant, the guest's connections wait unanswered: none is refused, and none gets through.
        warning = await self._restore_machine(held, snapshot, is_new=False)
        await self._connect(held, is_new=False)
        return Outcome(_warnings(warning), snapshot.id, snapshot.offer)

    async def _start(self, held: OperationLease) -> Outcome:
        sandbox, offer = held.sandbox, RuntimeInfo(**held.operation.arguments["offer"])
        async with self._database.connection() as connection:
            last = await snapshots.find(connection, sandbox.snapshot_id)
        usable = last if last and last.state == "ready" else None
        need = PlacementRequest(replace(sandbox.spec, environment=offer.environment), offer, is_fresh=True)

        async def start(seat: Placement) -> Outcome:
            (given, spec), turn = _on(seat, need), replace(held.turn, berth=seat.berth)
            if usable:
                await self._placement.note_copy(usable, seat.node)
            has_own = held.from_state != State.SUSPENDED
            source = await seat.node.worker.start_from_disk(
                turn, spec, usable.saved if usable else None, has_own
            )
            return Outcome(
                {"disk": source, **_warnings(held.operation.arguments.get("warning"))}, offer=given
            )

        outcome = await self._placement.put(held, need, start)
        has_gone_back = held.from_state != State.SUSPENDED and outcome.response["disk"] == DiskSource.SNAPSHOT
        await self._mounts.mount(held, await self._node(held), usable if has_gone_back else None)
        await self._connect(held, is_new=False)
        return outcome

    async def _checkpoint(self, held: OperationLease) -> Outcome:
        snapshot_id, warning = await self._save(held, stays_paused=False, is_durable=True)
        # A suspended sandbox stays in its own.
        return Outcome(
            {"snapshot_id": snapshot_id, **_warnings(warning)},
            None if held.from_state == State.SUSPENDED else snapshot_id,
        )

    async def _fork(self, held: OperationLease) -> Outcome:
        """All of the children run, or none is left."""
        async with self._database.connection() as connection:
            children = await operations.of_batch(connection, held.operation.id)
        _, warning = await self._save(held, stays_paused=False, is_durable=False)
        for child in children:
            self._drive(child.sandbox_id)
        children = await self._news.wait_all(children, None)
        if not all(child.completed_at for child in children):
            raise ServiceUnavailable("the database is unavailable")
        if not (error := next((child.error for child in children if child.error), None)):
            return Outcome(_warnings(warning, copies_of(held.sandbox)))
        async with self._database.transaction() as connection:
            ids = [child.sandbox_id for child in children]
            removals = await operations.add_deletes(connection, await sandboxes.lock_all(connection, ids))
        for removal in removals:
            self._drive(removal.sandbox_id)
        await self._news.wait_all(removals, None)
        raise SpaceError.from_json(error)

    async def _delete(self, held: OperationLease) -> Outcome:
        await self._mounts.release(held)
        await self._remove(held)
        return Outcome()

    async def _remove(self, held: OperationLease) -> None:
        if node := await self._placement.home(held):
            await self._gateways.of(node).drop(held.sandbox)
        await self._placement.vacate(held)

    async def _save(
        self, held: OperationLease, *, stays_paused: bool, is_durable: bool
    ) -> tuple[str, str | None]:
        """The operation's snapshot once it is ready, and any warning. If it fails, the sandbox goes on."""
        snapshot = await self._snapshot(held.operation.snapshot_id)
        if snapshot.state != "creating":
            return snapshot.id, None
        source = (
            await self._snapshot(held.sandbox.snapshot_id) if held.from_state == State.SUSPENDED else None
        )
        node = self._placement.any_node(source.nodes) if source else await self._node(held)
        await self._placement.note_copy(snapshot, node)
        try:
            if source:
                await self._placement.note_copy(source, node)
            else:
                await node.worker.pause(held.turn)
            why = await node.worker.capture(held.turn, snapshot.id, source.saved if source else None)
            if why and held.operation.arguments.get("cause") == "idle":
                raise FailedPrecondition(f"an idle sandbox is not suspended without its processes: {why}")
            if why and _needs_processes(held):
                raise FailedPrecondition(f"the sandbox runs on, since its processes cannot be saved: {why}")
            if not stays_paused and held.from_state == State.RUNNING:
                await node.worker.resume(held.turn)
            stored = await node.worker.store(held.turn, snapshot.id) if is_durable else None
        except ServiceUnavailable:
            raise
        except SpaceError:
            await self._unpause(held, node)
            raise
        async with self._database.connection() as connection:
            await snapshots.mark_ready(connection, snapshot.id, held.sandbox, stored)
        return snapshot.id, why and lifecycle.files_only_warning(why)

    async def _connect(self, held: OperationLease, *, is_new: bool) -> None:
        """Gives a new machine its network. Without the gateway it has none, and gets it once that is back."""
        with suppress(ServiceUnavailable):
            gateway = self._gateways.of(await self._node(held))
            await gateway.grant(held.sandbox, is_new=is_new, has_moved=not is_new)

    async def _node(self, held: OperationLease) -> ConnectedNode:
        return await self._fleet.get(held.place.node)

    async def _unpause(self, held: OperationLease, node: ConnectedNode) -> None:
        if held.from_state == State.RUNNING:
            with suppress(SpaceError):  # The observer tries again.
                await node.worker.resume(held.turn)

    async def _snapshot(self, snapshot_id: str | None) -> SnapshotRecord:
        async with self._database.connection() as connection:
            if not (snapshot := await snapshots.find(connection, snapshot_id)):
                raise OperationFailed("the sandbox's snapshot is no longer on record")
        return snapshot


def _needs_processes(held: OperationLease) -> bool:
    """E2B's API has no place for a warning. Only its sandboxes have a timeout that suspends them."""
    if held.operation.arguments.get("cause") == "timeout":
        return bool((held.sandbox.e2b or {}).get("pauses_with_memory", True))
    return bool(held.operation.arguments.get("needs_processes"))


def _warnings(*warnings: str | None) -> dict[str, str]:
    """For an operation's result."""
    return {"warning": text} if (text := "; ".join(filter(None, warnings))) else {}


def _on(seat: Placement, need: PlacementRequest) -> tuple[RuntimeInfo, MachineSpec]:
    """With the node's own environment for the runtime."""
    offer = seat.node.offer_like(need.offer) or need.offer
    return offer, replace(need.spec, environment=offer.environment)
