"""Changes an existing sandbox. Most requests are checked, stored as an operation, and dispatched."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Literal

from space.control import resizes
from space.control.db import idempotency, operations, sandbox_names, sandboxes, snapshots, templates, volumes
from space.control.db.database import Connection
from space.control.fleet import Fleet
from space.control.records.callers import Caller, IdempotencyKey
from space.control.records.e2b import E2bEgress
from space.control.records.operations import (
    NewOperation,
    OperationArguments,
    OperationRecord,
    projected_state,
)
from space.control.records.sandboxes import Metadata, SandboxRecord
from space.control.services.base import Driver, Service
from space.control.services.egress import EgressService
from space.control.services.sandboxes import parse_sandbox_id, resolve_policy
from space.model import lifecycle
from space.model.deadlines import Deadline
from space.model.egress.edits import PolicyEdit, overruled_warning
from space.model.egress.policy import CLOSED, Policy
from space.model.errors import FailedPrecondition, NotFound
from space.model.idle import IdlePolicy
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind, State
from space.model.memory import PressureEffect
from space.model.runtimes import RuntimeInfo
from space.model.shape import ResourceRequest

TEMPLATE_DEFAULT: Literal["template default"] = "template default"

_Enqueue = Callable[[Connection, SandboxRecord, NewOperation], Awaitable[OperationRecord]]
"""Queues the operation on the locked sandbox. It may first complete it, but must keep its id."""


@dataclass(frozen=True)
class SandboxUpdate:
    """None leaves a part as it is."""

    metadata: Metadata | None = None
    network_policy: Policy | PolicyEdit | Literal["template default"] | None = None
    idle_policy: IdlePolicy | Literal["template default"] | None = None
    e2b: E2bEgress | None = None
    resources: ResourceRequest | None = None
    name: str | None = None
    """An empty one removes the name."""


@dataclass
class LifecycleService(Service):
    _fleet: Fleet
    _reconciler: Driver
    _egress: EgressService
    _runtime_aliases: dict[str, str]

    async def pause(self, caller: Caller, sandbox_id: str, key: IdempotencyKey | None) -> OperationRecord:
        async def queue(connection: Connection, sandbox: SandboxRecord, new: NewOperation) -> OperationRecord:
            if await _stays_suspended_for_memory(connection, sandbox):
                await operations.enqueue(connection, sandbox, NewOperation(OperationKind.WAKE))
            return await operations.enqueue(connection, sandbox, new)

        return await self._submit(caller, sandbox_id, key, NewOperation(OperationKind.PAUSE), queue)

    async def suspend(
        self, caller: Caller, sandbox_id: str, key: IdempotencyKey | None, *, needs_processes: bool = False
    ) -> OperationRecord:
        """With `needs_processes`, it fails if only the files can be saved."""
        arguments = OperationArguments(needs_processes=needs_processes)
        return await self._submit(caller, sandbox_id, key, NewOperation(OperationKind.SUSPEND, arguments))

    async def stop(self, caller: Caller, sandbox_id: str, key: IdempotencyKey | None) -> OperationRecord:
        return await self._submit(caller, sandbox_id, key, NewOperation(OperationKind.STOP))

    async def delete(
        self, caller: Caller, sandbox_id: str, key: IdempotencyKey | None = None
    ) -> OperationRecord:
        return await self._submit(caller, sandbox_id, key, NewOperation(OperationKind.DELETE))

    async def wake(
        self,
        caller: Caller,
        sandbox_id: str,
        key: IdempotencyKey | None = None,
        *,
        queue_timeout_s: float | None = None,
    ) -> OperationRecord:
        async def queue(connection: Connection, sandbox: SandboxRecord, new: NewOperation) -> OperationRecord:
            can_recover = sandbox.was_lost and sandbox.snapshot_id
            if can_recover and await _projected_state(connection, sandbox) == State.STOPPED:
                new = replace(await self._recovery(connection, sandbox), id=new.id)
            return await operations.enqueue(connection, sandbox, new)

        new = NewOperation(OperationKind.WAKE, OperationArguments(queue_timeout_s=queue_timeout_s))
        return await self._submit(caller, sandbox_id, key, new, queue)

    async def start(
        self,
        caller: Caller,
        sandbox_id: str,
        runtime: str | None = None,
        key: IdempotencyKey | None = None,
        *,
        queue_timeout_s: float | None = None,
    ) -> OperationRecord:
        async def queue(connection: Connection, sandbox: SandboxRecord, new: NewOperation) -> OperationRecord:
            if await _stays_suspended_for_memory(connection, sandbox):  # A start would end its processes.
                return await operations.enqueue(connection, sandbox, replace(new, kind=OperationKind.WAKE))
            runtime_info = choose_runtime(self._fleet, sandbox, runtime, self._runtime_aliases)
            arguments = OperationArguments(queue_timeout_s=queue_timeout_s, runtime_info=runtime_info)
            return await operations.enqueue(connection, sandbox, replace(new, arguments=arguments))

        return await self._submit(caller, sandbox_id, key, NewOperation(OperationKind.START), queue)

    async def checkpoint(
        self,
        caller: Caller,
        sandbox_id: str,
        name: str | None = None,
        key: IdempotencyKey | None = None,
        *,
        needs_processes: bool = False,
        is_temporary: bool = False,
    ) -> OperationRecord:
        async def queue(connection: Connection, sandbox: SandboxRecord, new: NewOperation) -> OperationRecord:
            named = replace(new, snapshot_name=name or new.id.removeprefix("op_"))
            operation = await operations.enqueue(connection, sandbox, named)
            if is_temporary:
                await snapshots.mark_temporary(connection, operation.snapshot_id)
            return operation

        new = NewOperation(OperationKind.CHECKPOINT, OperationArguments(needs_processes=needs_processes))
        return await self._submit(caller, sandbox_id, key, new, queue)

    async def rollback(
        self, caller: Caller, sandbox_id: str, id_or_name: str, key: IdempotencyKey | None
    ) -> OperationRecord:
        async def queue(connection: Connection, sandbox: SandboxRecord, new: NewOperation) -> OperationRecord:
            snapshot = await snapshots.get(connection, sandbox.owner, id_or_name, sandbox.id)
            return await operations.enqueue(connection, sandbox, replace(new, snapshot_id=snapshot.id))

        return await self._submit(caller, sandbox_id, key, NewOperation(OperationKind.ROLLBACK), queue)

    async def update(
        self, caller: Caller, sandbox_id: str, change: SandboxUpdate, key: IdempotencyKey | None = None
    ) -> OperationRecord:
        async def queue(connection: Connection, sandbox: SandboxRecord, new: NewOperation) -> OperationRecord:
            if change.name is not None:  # Before the quota's lock, as in a create, or the two could deadlock.
                await sandbox_names.rename(connection, sandbox, change.name)
            operation = await operations.enqueue(connection, sandbox, new)
            if size := new.arguments.size:
                await sandboxes.update_requested(connection, sandbox.id, size)
            stored = sandbox.network_policy
            if requested := change.network_policy:
                manifest = await templates.get_manifest(connection, sandbox.template_digest)
                if isinstance(requested, PolicyEdit):
                    requested = requested.apply(stored.parse() if stored else CLOSED)
                policy = requested if isinstance(requested, Policy) else None
                stored = await resolve_policy(connection, self._egress, policy, manifest)
            await sandboxes.update_metadata_and_policy(connection, sandbox.id, change.metadata, stored)
            if change.e2b:
                await sandboxes.update_e2b(connection, sandbox.id, change.e2b)
            if idle := change.idle_policy:
                await sandboxes.update_idle_policy(
                    connection, sandbox.id, idle if isinstance(idle, IdlePolicy) else None
                )
            return operation

        arguments = OperationArguments()
        if change.resources:
            with suppress(NotFound):  # A repeated request still gets its first reply.
                sandbox = await self._database.run(sandboxes.get, caller, parse_sandbox_id(sandbox_id))
                arguments = await resizes.plan(self._fleet, sandbox, change.resources)
        if isinstance(change.network_policy, Policy):
            arguments = replace(arguments, warning=overruled_warning(change.network_policy))
        return await self._submit(
            caller, sandbox_id, key, NewOperation(OperationKind.UPDATE, arguments), queue
        )

    async def set_idle_timeout(
        self, caller: Caller, sandbox_id: str, seconds: float, key: IdempotencyKey | None
    ) -> SandboxRecord:
        """This needs no worker, and so no operation."""
        sandbox_id = parse_sandbox_id(sandbox_id)
        async with self._database.transaction() as connection:
            is_replay = await idempotency.claim(connection, key, sandbox_id)
            sandbox = await sandboxes.get(connection, caller, sandbox_id, lock=True)
            if is_replay:
                return sandbox
            lifecycle.check(OperationKind.UPDATE, await _projected_state(connection, sandbox), sandbox.id)
            policy = sandbox.effective_idle_policy.with_timeout(seconds)
            return await sandboxes.update_idle_policy(connection, sandbox.id, policy)

    async def set_deadline(
        self, caller: Caller, sandbox_id: str, seconds: float, *, only_later: bool = False
    ) -> None:
        """Sets the deadline to this long from now. With `only_later`, a sandbox that has none gets none."""
        async with self._database.transaction() as connection:
            sandbox = await sandboxes.get(connection, caller, sandbox_id, lock=True)
            state = await _projected_state(connection, sandbox)
            if not await _stays_suspended_for_memory(connection, sandbox):
                replace(sandbox, state=state).require(State.RUNNING, State.PAUSED)
            current = sandbox.deadline_at
            if only_later and (not current or current > datetime.now(UTC) + timedelta(seconds=seconds)):
                return
            deadline = sandbox.deadline or Deadline(seconds, True)
            await sandboxes.update_deadline(connection, sandbox.id, deadline, seconds)

    async def set_retention(self, caller: Caller, sandbox_id: str, kept_s: float | None) -> None:
        """Sets how long the sandbox may stay suspended. If it is suspended already, that counts from now."""
        async with self._database.transaction() as connection:
            sandbox = await sandboxes.get(connection, caller, sandbox_id, lock=True)
            if not (deadline := sandbox.deadline):
                raise FailedPrecondition("a retention needs a timeout, and this sandbox has none")
            left_s = 0 if sandbox.apparent_state == State.SUSPENDED and not deadline.runs_on else None
            await sandboxes.update_deadline(connection, sandbox.id, replace(deadline, kept_s=kept_s), left_s)

    async def delete_matching(
        self, caller: Caller, metadata: Sequence[tuple[str, str]], key: IdempotencyKey | None
    ) -> list[OperationRecord]:
        batch_id = IdKind.OPERATION.new()
        async with self._database.transaction() as connection:
            if earlier_id := await idempotency.claim(connection, key, batch_id):
                return await operations.list_batch(connection, earlier_id)
            ids = await sandboxes.list_ids_by_metadata(connection, caller, metadata)
            batch = await operations.enqueue_deletes(connection, ids, batch_id)
        for operation in batch:
            self._reconciler.dispatch(operation)
        return batch

    async def delete_helpers(self, build_id: str) -> list[OperationRecord]:
        async with self._database.transaction() as connection:
            ids = await sandboxes.list_helper_ids(connection, build_id)
            batch = await operations.enqueue_deletes(connection, ids)
        for operation in batch:
            self._reconciler.dispatch(operation)
        return batch

    async def _submit(
        self,
        caller: Caller,
        sandbox_id: str,
        key: IdempotencyKey | None,
        new: NewOperation,
        queue: _Enqueue = operations.enqueue,
    ) -> OperationRecord:
        sandbox_id = parse_sandbox_id(sandbox_id)
        async with self._database.transaction() as connection:
            if earlier_id := await idempotency.claim(connection, key, new.id):
                return await operations.get(connection, caller, earlier_id)
            sandbox = await sandboxes.get(connection, caller, sandbox_id, lock=True)
            operation = await queue(connection, sandbox, new)
        self._reconciler.dispatch(operation)
        return operation

    async def _recovery(self, connection: Connection, sandbox: SandboxRecord) -> NewOperation:
        """Rolls back to the last snapshot, unless its processes would write to a volume that is newer."""
        last = await snapshots.find(connection, sandbox.snapshot_id)
        mounts = await volumes.list_attachments(
            connection, sandbox, copied_at=last.created_at if last else None
        )
        has_only_files = last and last.made_by is OperationKind.STOP
        if not has_only_files and not any(mount.is_outdated for mount in mounts):
            return NewOperation(OperationKind.ROLLBACK, snapshot_id=sandbox.snapshot_id)
        why = "its snapshot is from a stop" if has_only_files else "a volume is newer than its snapshot"
        arguments = OperationArguments(
            runtime_info=choose_runtime(self._fleet, sandbox),
            warning=f"it was started without its processes, since {why}",
        )
        return NewOperation(OperationKind.START, arguments)


def choose_runtime(
    fleet: Fleet, sandbox: SandboxRecord, runtime: str | None = None, aliases: dict[str, str] | None = None
) -> RuntimeInfo:
    """Returns the runtime for a start: by default the sandbox's own, unless that has become weaker."""
    runtime_info = fleet.choose_runtime(runtime or sandbox.runtime, aliases if runtime and aliases else {})
    if not runtime and not runtime_info.isolation.is_at_least(sandbox.isolation):
        raise FailedPrecondition(
            f"{runtime_info.runtime} is now {runtime_info.isolation}, "
            f"and the sandbox was {sandbox.isolation}; name the runtime to accept that",
            field="runtime",
        )
    return runtime_info


async def _stays_suspended_for_memory(connection: Connection, sandbox: SandboxRecord) -> bool:
    """Whether it is, or is about to be, suspended for memory, while its owner takes it to be running."""
    if sandbox.memory_pressure in (None, PressureEffect.SLOWED):
        return False
    return await _projected_state(connection, sandbox) == State.SUSPENDED


async def _projected_state(connection: Connection, sandbox: SandboxRecord) -> State:
    return projected_state(sandbox, await operations.list_unfinished(connection, sandbox.id))
