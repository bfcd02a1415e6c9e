"""The steps of each kind of operation. A crash can come between any two, so each is safe to repeat."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from space.control import host_mounts, resizes
from space.control.activity import ActivityTracker
from space.control.controllers.reencryption import Reencryption
from space.control.db import builds, operations, quotas, sandboxes, snapshots, templates
from space.control.db.database import Database
from space.control.egress.gateways import Gateways
from space.control.fleet import ConnectedNode, Fleet
from space.control.notifications import Notifications
from space.control.reconciler.history import save_history
from space.control.reconciler.volume_mounts import VolumeMounts, copy_warning
from space.control.records.leases import OperationLease, Outcome
from space.control.records.operations import OperationCause, OperationDetails
from space.control.records.sandboxes import SandboxRecord
from space.control.records.snapshots import SnapshotRecord, SnapshotState
from space.control.scheduler.interface import Placement, PlacementRequest
from space.control.scheduler.locality import TemplateLocality
from space.control.scheduler.placer import Placer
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
from space.rpc.worker import calls
from space.rpc.worker.messages import DiskSource, MachineSpec, StartPath
from space.tasks import Tasks

_POLL_BUILD_EVERY_S = 0.5
_CONNECT_WITHIN_S = 0.01


@dataclass
class OperationExecutor:
    _database: Database
    _fleet: Fleet
    _placer: Placer
    _gateways: Gateways
    _notifications: Notifications
    _activity: ActivityTracker
    _tasks: Tasks
    drive: Callable[[str], None] = field(init=False)
    """Starts another sandbox's operations. The reconciler sets it."""

    def __post_init__(self) -> None:
        self.queue = self._placer.queue
        self._locality = TemplateLocality(self._database, self._fleet)
        self._mounts = VolumeMounts(self._database, self._placer)
        self._reencryption = Reencryption(self._database, self._placer)
        self._by_kind: dict[OperationKind, Callable[[OperationLease], Awaitable[Outcome]]] = {
            OperationKind.CREATE: self._create,
            OperationKind.UPDATE: self._update,
            OperationKind.PAUSE: self._pause,
            OperationKind.SUSPEND: self._suspend,
            OperationKind.WAKE: self._wake,
            OperationKind.STOP: self._stop,
            OperationKind.START: self._start,
            OperationKind.CHECKPOINT: self._checkpoint,
            OperationKind.FORK: self._fork,
            OperationKind.ROLLBACK: self._restore,
            OperationKind.DELETE: self._delete,
        }

    async def execute(self, lease: OperationLease) -> Outcome:
        # It was legal when it was accepted, but an operation ahead of it may have failed.
        lifecycle.check(lease.kind, lease.from_state, lease.sandbox.id)
        if lease.kind == OperationKind.STOP and lease.sandbox.frozen_from:
            raise Conflict("its node is lost, and the sandbox runs on if that comes back; start or delete it")
        if lease.from_state == TRANSITIONS[lease.kind].target and lease.kind != OperationKind.ROLLBACK:
            return Outcome()
        if self._was_just_used(lease):
            raise Conflict("the sandbox was used at the last moment, so it stays as it is")
        if lease.sandbox.mounts and lease.kind in (OperationKind.CREATE, OperationKind.START):
            await self._reencryption.encrypt_volumes([mount.volume_id for mount in lease.sandbox.mounts])
        await save_history(self._database, self._fleet, lease)
        keys = self._database.keyring().object_keys(lease.sandbox.organization_id)
        return await self._by_kind[lease.kind](replace(lease, keys=keys))

    def _was_just_used(self, lease: OperationLease) -> bool:
        """Whether a command came between an idle review and its operation's start. Later ones see the
        operation.
        """
        if lease.cause is not OperationCause.IDLE or lease.kind == OperationKind.DELETE or lease.is_retry:
            return False
        return self._activity.was_commanded_since(lease.sandbox.id, lease.operation.created_at)

    async def _create(self, lease: OperationLease) -> Outcome:
        if build_id := lease.operation.arguments.build_id:
            lease = replace(lease, sandbox=await self._wait_built(lease.sandbox, build_id))
        with self._locality.prefetching(lease.sandbox, lease.keys):
            outcome = await self._start_machine(lease)
        if lease.sandbox.network_policy:
            await self._connect(lease, is_new=True)
        else:  # All that the gateway will do is refuse, and until then the guest's connections wait.
            self._tasks.start(self._connect_afterwards(lease), f"network of {lease.sandbox.id}")
        return _with_warning(outcome, lease.operation.arguments.warning)

    async def _connect_afterwards(self, lease: OperationLease) -> None:
        """Lets the commit that the caller waits for go first."""
        with self._notifications.subscribe(lease.operation.id) as subscription:
            await subscription.wait(_CONNECT_WITHIN_S)
        await self._connect(lease, is_new=True)

    async def _wait_built(self, sandbox: SandboxRecord, build_id: str) -> SandboxRecord:
        """Waits for the build, and returns the sandbox with the real template in place of the placeholder."""
        with self._notifications.subscribe(build_id) as ending:  # Only this api's builds announce it.
            while True:
                async with self._database.connection() as connection:
                    build = await builds.get(connection, sandbox.organization_id, build_id)
                    current = await sandboxes.get(connection, sandbox.owner, sandbox.id)
                if build.digest:
                    return await self._adopt_template(sandbox, build.digest)
                if build.failure:
                    raise FailedPrecondition(build.failure, build_id=build_id)
                if current.desired_state == State.DELETED:
                    raise FailedPrecondition("the sandbox was deleted while it waited for its template")
                await ending.wait(_POLL_BUILD_EVERY_S)

    async def _adopt_template(self, sandbox: SandboxRecord, digest: str) -> SandboxRecord:
        """Sets the sandbox's template and its disk size, which is known only now."""
        try:
            async with self._database.transaction() as connection:
                shape = shape_for(await templates.get_manifest(connection, digest), sandbox.requested)
                updated = await sandboxes.update_template(connection, sandbox.id, digest, shape.disk_mib)
                if shape.disk_mib > sandbox.disk_mib:
                    await quotas.enforce(connection, sandbox.organization_id, Quota.STORAGE)
        except (InvalidRequest, QuotaExceeded) as error:
            raise FailedPrecondition(f"{sandbox.template}: {error.message}", **error.details) from None
        return updated

    async def _start_machine(self, lease: OperationLease) -> Outcome:
        if not lease.operation.snapshot_id:
            return await self._start_from_template(lease)
        snapshot = await self._snapshot(lease.operation.snapshot_id)
        if not snapshot.digest and not snapshot.is_ready:
            raise OperationFailed("the sandbox that it is a fork of could not be saved")
        warning = await self._restore_machine(lease, snapshot, is_new=True)
        details = OperationDetails(StartPath.RESTORE, warning=_join(warning, copy_warning(lease.sandbox)))
        return Outcome(details, snapshot.id if snapshot.digest else None, snapshot.runtime_info)

    async def _start_from_template(self, lease: OperationLease) -> Outcome:
        sandbox = lease.sandbox
        request = PlacementRequest(sandbox.spec, sandbox.runtime_info, is_fresh=True)

        async def start(placement: Placement) -> Outcome:
            runtime_info, spec = _resolve_on_node(placement, request)
            if sandbox.helper_for:  # A template that is built by name is meant to be used again.
                with suppress(InvalidRequest):  # A worker of an earlier release expects that of all.
                    await placement.node.worker.call(calls.ExpectReuse(spec))
            shared = await self._mounts.list_shared(sandbox)
            path = await placement.node.worker.call(
                calls.Start(sandbox.id, sandbox.generation, spec, placement.pod_ref, lease.keys, shared)
            )
            return Outcome(OperationDetails(start=path), runtime_info=runtime_info)

        async with self._locality.preferring(sandbox.template_digest) as nodes:
            outcome = await self._placer.place(lease, replace(request, preferred_nodes=nodes), start)
        return _with_warning(outcome, await self._mounts.mount(lease, await self._node(lease)))

    async def _restore_machine(
        self, lease: OperationLease, snapshot: SnapshotRecord, *, is_new: bool
    ) -> str | None:
        """Returns a warning for the caller, if there is one."""

        async def restore(placement: Placement) -> bool:
            await self._placer.record_copy(snapshot, placement.node)
            token = replace(lease.fencing_token, pod_ref=placement.pod_ref)
            return bool(await placement.node.worker.call(calls.RestoreSnapshot(token, snapshot.ref, is_new)))

        # A fork's is not stored, so its children start beside it.
        required_node = None if snapshot.digest or not snapshot.nodes else snapshot.nodes[-1]
        request = PlacementRequest(snapshot.spec, snapshot.runtime_info, False, required_node, snapshot.nodes)
        if await self._placer.place(lease, request, restore):
            return None
        warning = await self._mounts.mount(lease, await self._node(lease))
        return _join("the sandbox has its files, and its processes could not be saved", warning)

    async def _update(self, lease: OperationLease) -> Outcome:
        if lease.from_state not in lifecycle.WITHOUT_MACHINE or lease.sandbox.frozen_from:
            await self._gateways.grant(lease.sandbox)
        outcome = await resizes.apply(self._fleet, lease)
        if outcome.shape:
            with suppress(SpaceError):  # The row must get the new machine's size, whatever happens now.
                await self._connect(lease, is_new=False)
        return _with_warning(outcome, lease.operation.arguments.warning)

    async def _pause(self, lease: OperationLease) -> Outcome:
        await (await self._node(lease)).worker.call(calls.Pause(lease.fencing_token))
        return Outcome()

    async def _suspend(self, lease: OperationLease) -> Outcome:
        snapshot_id, warning = await self._save(lease, stays_paused=True, is_durable=True)
        # It is safe now, so nothing may fail the operation. The observer removes whatever this leaves.
        with suppress(SpaceError):
            await self._remove(lease)
        return Outcome(OperationDetails(warning=warning), snapshot_id)

    async def _stop(self, lease: OperationLease) -> Outcome:
        snapshot_id, warning = await self._save(lease, stays_paused=True, is_durable=True)
        # As after a suspend, nothing may fail the operation now.
        with suppress(SpaceError):
            await self._remove(lease)
        try:
            unsaved = await self._mounts.back_up(lease, await self._snapshot(snapshot_id))
        except SpaceError as error:
            unsaved = f"its volumes are not saved yet, which Space will try again: {error.message}"
        return Outcome(OperationDetails(warning=_join(warning, unsaved)), snapshot_id)

    async def _wake(self, lease: OperationLease) -> Outcome:
        if lease.from_state == State.SUSPENDED:
            return await self._restore(lease)
        node = await self._node(lease)
        await self._gateways.of(node).grant(lease.sandbox)
        await node.worker.call(calls.Resume(lease.fencing_token))
        return Outcome()

    async def _restore(self, lease: OperationLease) -> Outcome:
        snapshot = await self._snapshot(lease.operation.snapshot_id or lease.sandbox.snapshot_id)
        # Until the grant, the guest's connections wait unanswered: none is refused, and none gets through.
        warning = await self._restore_machine(lease, snapshot, is_new=False)
        await self._connect(lease, is_new=False)
        return Outcome(
            OperationDetails(warning=warning), snapshot.id, snapshot.runtime_info, snapshot.spec.shape
        )

    async def _start(self, lease: OperationLease) -> Outcome:
        sandbox, runtime_info = lease.sandbox, lease.operation.arguments.runtime_info
        assert runtime_info
        last = await self._database.run(snapshots.find, sandbox.snapshot_id)
        usable = last if last and last.is_ready else None
        shape = (lease.operation.arguments.size or sandbox.requested).applied_to(sandbox.spec.shape)
        request = PlacementRequest(
            replace(sandbox.spec, environment=runtime_info.environment, shape=shape),
            runtime_info,
            is_fresh=True,
            preferred_nodes=usable.nodes if usable and lease.was_stored else (),
        )

        async def start(placement: Placement) -> Outcome:
            given, spec = _resolve_on_node(placement, request)
            token = replace(lease.fencing_token, pod_ref=placement.pod_ref)
            if usable:
                await self._placer.record_copy(usable, placement.node)
            shared = await self._mounts.list_shared(sandbox)
            source = await placement.node.worker.call(
                calls.StartFromDisk(token, spec, usable.ref if usable else None, not lease.was_stored, shared)
            )
            if sandbox.was_stopped_on_request and source == DiskSource.SNAPSHOT:
                source = DiskSource.OWN
            details = OperationDetails(disk=source, warning=lease.operation.arguments.warning)
            return Outcome(details, runtime_info=given, shape=shape)

        outcome = await self._placer.place(lease, request, start)
        has_gone_back = not lease.was_stored and outcome.details.disk == DiskSource.SNAPSHOT
        warning = await self._mounts.mount(lease, await self._node(lease), usable if has_gone_back else None)
        await self._connect(lease, is_new=False)
        missing = await host_mounts.start_warning(self._fleet, sandbox, runtime_info.environment)
        return _with_warning(outcome, _join(warning, missing))

    async def _checkpoint(self, lease: OperationLease) -> Outcome:
        snapshot_id, warning = await self._save(lease, stays_paused=False, is_durable=True)
        details = OperationDetails(snapshot_id=snapshot_id, warning=warning)
        # A suspended sandbox stays in its own.
        return Outcome(details, None if lease.from_state == State.SUSPENDED else snapshot_id)

    async def _fork(self, lease: OperationLease) -> Outcome:
        """All of the children run, or none is left."""
        children = await self._database.run(operations.list_batch, lease.operation.id)
        _, warning = await self._save(lease, stays_paused=False, is_durable=False)
        for child in children:
            self.drive(child.sandbox_id)
        children = await self._notifications.wait_all(children, None)
        if not all(child.completed_at for child in children):
            raise ServiceUnavailable("the database is unavailable")
        if not (error := next((child.error for child in children if child.error), None)):
            return Outcome(OperationDetails(warning=_join(warning, copy_warning(lease.sandbox))))
        async with self._database.transaction() as connection:
            ids = [child.sandbox_id for child in children]
            removals = await operations.enqueue_deletes(connection, ids)
        for removal in removals:
            self.drive(removal.sandbox_id)
        await self._notifications.wait_all(removals, None)
        raise error.to_exception()

    async def _delete(self, lease: OperationLease) -> Outcome:
        await self._mounts.release(lease)
        await self._remove(lease)
        return Outcome()

    async def _remove(self, lease: OperationLease) -> None:
        if node := await self._placer.current_node(lease):
            await self._gateways.of(node).drop(lease.sandbox)
        await self._placer.unplace(lease)

    async def _save(
        self, lease: OperationLease, *, stays_paused: bool, is_durable: bool
    ) -> tuple[str, str | None]:
        """Makes the operation's snapshot, and returns its id and any warning. After a failure the sandbox
        runs on.
        """
        snapshot = await self._snapshot(lease.operation.snapshot_id)
        if snapshot.state is not SnapshotState.CREATING:
            return snapshot.id, None
        is_suspended, is_stop = lease.from_state == State.SUSPENDED, lease.kind == OperationKind.STOP
        source = await self._snapshot(lease.sandbox.snapshot_id) if is_suspended else None
        node = self._placer.any_node(source.nodes) if source else await self._node(lease)
        await self._placer.record_copy(snapshot, node)
        try:
            if source:
                await self._placer.record_copy(source, node)
            else:
                await node.worker.call(calls.Pause(lease.fencing_token))
            capture = calls.CaptureDisk if is_stop else calls.CaptureSnapshot
            ref = source.ref if source else None
            why = await node.worker.call(capture(lease.fencing_token, snapshot.id, ref))
            if why and lease.cause is OperationCause.IDLE:
                what = "stopped" if is_stop else "suspended without its processes"
                raise FailedPrecondition(f"an idle sandbox is not {what}: {why}")
            if why and _needs_processes(lease):
                raise FailedPrecondition(f"the sandbox runs on, since its processes cannot be saved: {why}")
            if not stays_paused and lease.from_state == State.RUNNING:
                await node.worker.call(calls.Resume(lease.fencing_token))
            store = calls.StoreSnapshot(lease.fencing_token, snapshot.id)
            stored = await node.worker.call(store) if is_durable else None
        except ServiceUnavailable:
            raise
        except SpaceError:
            await self._unpause(lease, node)
            raise
        await self._database.run(snapshots.mark_ready, snapshot.id, lease.sandbox, stored)
        return snapshot.id, why if is_stop else why and lifecycle.files_only_warning(why)

    async def _connect(self, lease: OperationLease, *, is_new: bool) -> None:
        """Gives a new machine its network. Without the gateway it has none, and gets it once that is back."""
        with suppress(ServiceUnavailable):
            gateway = self._gateways.of(await self._node(lease))
            await gateway.grant(lease.sandbox, is_new=is_new, has_moved=not is_new)

    async def _node(self, lease: OperationLease) -> ConnectedNode:
        return await self._fleet.get(lease.location.node)

    async def _unpause(self, lease: OperationLease, node: ConnectedNode) -> None:
        if lease.from_state == State.RUNNING:
            with suppress(SpaceError):  # The observer tries again.
                await node.worker.call(calls.Resume(lease.fencing_token))

    async def _snapshot(self, snapshot_id: str | None) -> SnapshotRecord:
        if not (snapshot := await self._database.run(snapshots.find, snapshot_id)):
            raise OperationFailed("the sandbox's snapshot is no longer on record")
        return snapshot


def _needs_processes(lease: OperationLease) -> bool:
    """E2B's API has no place for a warning. Only its sandboxes have a timeout that suspends them."""
    if lease.cause is OperationCause.TIMEOUT:
        return lease.sandbox.e2b_settings.pauses_with_memory
    return lease.operation.arguments.needs_processes


def _join(*warnings: str | None) -> str | None:
    return "; ".join(filter(None, warnings)) or None


def _with_warning(outcome: Outcome, warning: str | None) -> Outcome:
    details = replace(outcome.details, warning=_join(outcome.details.warning, warning))
    return replace(outcome, details=details)


def _resolve_on_node(placement: Placement, request: PlacementRequest) -> tuple[RuntimeInfo, MachineSpec]:
    """Returns the runtime and the spec with the node's own environment."""
    runtime_info = placement.node.find_runtime(request.runtime_info) or request.runtime_info
    return runtime_info, replace(request.spec, environment=runtime_info.environment)
