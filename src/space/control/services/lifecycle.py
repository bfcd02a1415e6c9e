"""Requests for an existing sandbox. Each is checked, stored as an operation, and dispatched."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from space.control.db import idempotency, operations, sandboxes, snapshots, templates, volumes
from space.control.db.database import Connection
from space.control.plane import ControlPlane
from space.control.records.callers import Caller, IdempotencyKey
from space.control.records.e2b import E2bEgress
from space.control.records.operations import OperationArguments, OperationRecord, projected_state
from space.control.records.sandboxes import Metadata, SandboxRecord
from space.model import lifecycle
from space.model.deadlines import Deadline
from space.model.egress.policy import Policy
from space.model.errors import FailedPrecondition
from space.model.idle import IdlePolicy
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind, State
from space.model.runtimes import RuntimeInfo

TEMPLATE_DEFAULT: Literal["template default"] = "template default"


@dataclass(frozen=True)
class SandboxUpdate:
    """None leaves a part as it is."""

    metadata: Metadata | None
    network_policy: Policy | Literal["template default"] | None
    idle_policy: IdlePolicy | Literal["template default"] | None
    e2b: E2bEgress | None = None


@dataclass(frozen=True)
class LifecycleRequest:
    plane: ControlPlane
    caller: Caller
    sandbox_id: str
    key: IdempotencyKey | None

    async def submit(
        self,
        kind: OperationKind,
        snapshot_name: str | None = None,
        *,
        needs_processes: bool = False,
        is_temporary: bool = False,
    ) -> OperationRecord:
        """A pause, suspend, wake, checkpoint or delete.

        With `needs_processes`, a save fails where it would have only the files.
        """

        async def record(
            connection: Connection, sandbox: SandboxRecord, operation_id: str
        ) -> OperationRecord:
            if kind is OperationKind.WAKE and sandbox.was_lost and sandbox.snapshot_id:
                pending = await operations.list_unfinished(connection, sandbox.id)
                if projected_state(sandbox, pending) == State.STOPPED:
                    return await self._recover(connection, sandbox, operation_id)
            name = (
                (snapshot_name or operation_id.removeprefix("op_"))
                if kind is OperationKind.CHECKPOINT
                else None
            )
            arguments = OperationArguments(needs_processes=needs_processes)
            operation = await operations.enqueue(
                connection, sandbox, kind, arguments, operation_id=operation_id, snapshot_name=name
            )
            if is_temporary:
                await snapshots.mark_temporary(connection, operation.snapshot_id)
            return operation

        return await self._enqueue(record)

    async def _recover(
        self, connection: Connection, sandbox: SandboxRecord, operation_id: str
    ) -> OperationRecord:
        """Rolls back to the last snapshot, unless its processes would write to a volume that is newer."""
        last = await snapshots.find(connection, sandbox.snapshot_id)
        mounts = await volumes.list_attachments(
            connection, sandbox, copied_at=last.created_at if last else None
        )
        if not any(mount.is_outdated for mount in mounts):
            return await operations.enqueue(
                connection,
                sandbox,
                OperationKind.ROLLBACK,
                operation_id=operation_id,
                snapshot_id=sandbox.snapshot_id,
            )
        arguments = OperationArguments(
            runtime_info=self._choose_runtime(sandbox, None),
            warning="it was started without its processes, since a volume is newer than its snapshot",
        )
        return await operations.enqueue(
            connection, sandbox, OperationKind.START, arguments, operation_id=operation_id
        )

    def _choose_runtime(self, sandbox: SandboxRecord, runtime: str | None) -> RuntimeInfo:
        aliases = self.plane.runtime_aliases if runtime else {}
        runtime_info = self.plane.fleet.choose_runtime(runtime or sandbox.runtime, aliases)
        if not runtime and not runtime_info.isolation.is_at_least(sandbox.isolation):
            raise FailedPrecondition(
                f"{runtime_info.runtime} is now {runtime_info.isolation}, "
                f"and the sandbox was {sandbox.isolation}; name the runtime to accept that",
                field="runtime",
            )
        return runtime_info

    async def update(self, change: SandboxUpdate) -> OperationRecord:
        async def record(
            connection: Connection, sandbox: SandboxRecord, operation_id: str
        ) -> OperationRecord:
            operation = await operations.enqueue(
                connection, sandbox, OperationKind.UPDATE, operation_id=operation_id
            )
            stored = sandbox.network_policy
            if requested := change.network_policy:
                manifest = await templates.get_manifest(connection, sandbox.template_digest)
                own = requested if isinstance(requested, Policy) else None
                stored = await self.plane.policy_to_store(connection, own, manifest)
            await sandboxes.update_metadata_and_policy(connection, sandbox.id, change.metadata, stored)
            if change.e2b:
                await sandboxes.update_e2b(connection, sandbox.id, change.e2b)
            if idle := change.idle_policy:
                await sandboxes.update_idle_policy(
                    connection, sandbox.id, idle if isinstance(idle, IdlePolicy) else None
                )
            return operation

        return await self._enqueue(record)

    async def rollback(self, named: str) -> OperationRecord:
        async def record(
            connection: Connection, sandbox: SandboxRecord, operation_id: str
        ) -> OperationRecord:
            snapshot = await snapshots.get(connection, sandbox.owner, named, sandbox.id)
            return await operations.enqueue(
                connection,
                sandbox,
                OperationKind.ROLLBACK,
                operation_id=operation_id,
                snapshot_id=snapshot.id,
            )

        return await self._enqueue(record)

    async def start(self, runtime: str | None) -> OperationRecord:
        async def record(
            connection: Connection, sandbox: SandboxRecord, operation_id: str
        ) -> OperationRecord:
            arguments = OperationArguments(runtime_info=self._choose_runtime(sandbox, runtime))
            return await operations.enqueue(
                connection, sandbox, OperationKind.START, arguments, operation_id=operation_id
            )

        return await self._enqueue(record)

    async def set_timeout(self, seconds: float) -> SandboxRecord:
        """Sets the idle timeout. That needs no worker, and so no operation."""
        async with self.plane.database.transaction() as connection:
            is_replay = await idempotency.claim(connection, self.key, self.sandbox_id)
            sandbox = await sandboxes.get(connection, self.caller, self.sandbox_id, lock=True)
            if is_replay:
                return sandbox
            pending = await operations.list_unfinished(connection, sandbox.id)
            lifecycle.check(OperationKind.UPDATE, projected_state(sandbox, pending), sandbox.id)
            return await sandboxes.update_idle_policy(
                connection, sandbox.id, sandbox.effective_idle_policy.with_timeout(seconds)
            )

    async def renew(self, seconds: float, *, only_later: bool = False) -> None:
        """Sets the deadline to this long from now. With `only_later`, a sandbox that has none gets none."""
        async with self.plane.database.transaction() as connection:
            sandbox = await sandboxes.get(connection, self.caller, self.sandbox_id, lock=True)
            pending = await operations.list_unfinished(connection, sandbox.id)
            dataclasses.replace(sandbox, state=projected_state(sandbox, pending)).require(
                State.RUNNING, State.PAUSED
            )
            ends_at = sandbox.deadline_at
            if only_later and (not ends_at or ends_at > datetime.now(UTC) + timedelta(seconds=seconds)):
                return
            await sandboxes.update_deadline(
                connection, sandbox.id, sandbox.deadline or Deadline(seconds, True), seconds
            )

    async def retain(self, kept_s: float | None) -> None:
        """Sets how long the sandbox may stay suspended. If it is suspended already, that counts from now."""
        async with self.plane.database.transaction() as connection:
            sandbox = await sandboxes.get(connection, self.caller, self.sandbox_id, lock=True)
            if not (deadline := sandbox.deadline):
                raise FailedPrecondition("a retention needs a timeout, and this sandbox has none")
            left_s = 0 if sandbox.state == State.SUSPENDED and not deadline.runs_on else None
            await sandboxes.update_deadline(
                connection, sandbox.id, dataclasses.replace(deadline, kept_s=kept_s), left_s
            )

    async def _enqueue(
        self, record: Callable[[Connection, SandboxRecord, str], Awaitable[OperationRecord]]
    ) -> OperationRecord:
        operation_id = IdKind.OPERATION.new()
        async with self.plane.database.transaction() as connection:
            if first_id := await idempotency.claim(connection, self.key, operation_id):
                return await operations.get(connection, self.caller, first_id)
            sandbox = await sandboxes.get(connection, self.caller, self.sandbox_id, lock=True)
            operation = await record(connection, sandbox, operation_id)
        self.plane.reconciler.dispatch(operation)
        return operation


async def delete_matching(
    plane: ControlPlane,
    caller: Caller,
    metadata: Sequence[tuple[str, str]],
    key: IdempotencyKey | None,
) -> list[OperationRecord]:
    batch_id = IdKind.OPERATION.new()
    async with plane.database.transaction() as connection:
        if earlier_id := await idempotency.claim(connection, key, batch_id):
            return await operations.list_batch(connection, earlier_id)
        ids = await sandboxes.list_ids_by_metadata(connection, caller, metadata)
        batch = await operations.enqueue_deletes(connection, ids, batch_id)
    for operation in batch:
        plane.reconciler.dispatch(operation)
    return batch


async def delete_helpers(plane: ControlPlane, build_id: str) -> list[OperationRecord]:
    async with plane.database.transaction() as connection:
        ids = await sandboxes.list_helper_ids(connection, build_id)
        batch = await operations.enqueue_deletes(connection, ids)
    for operation in batch:
        plane.reconciler.dispatch(operation)
    return batch
