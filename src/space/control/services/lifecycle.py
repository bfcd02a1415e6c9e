"""Requests for a sandbox that exists: each is checked, recorded as an operation, and set going."""

import dataclasses
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Literal

from space.control.db import idempotency, operations, sandboxes, snapshots, templates, volumes
from space.control.db.database import Connection
from space.control.db.operations import OperationRecord
from space.control.db.sandboxes import Metadata, SandboxRecord
from space.control.plane import ControlPlane
from space.control.tenancy.callers import Caller
from space.model import lifecycle
from space.model.deadlines import Deadline
from space.model.egress.policy import Policy
from space.model.errors import FailedPrecondition
from space.model.idle import IdlePolicy
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind, State
from space.model.runtimes import Isolation, RuntimeInfo

THE_TEMPLATES: Literal["the template's"] = "the template's"


@dataclass(frozen=True)
class SandboxUpdate:
    """None leaves a part as it is."""

    metadata: Metadata | None
    network_policy: Policy | Literal["the template's"] | None
    idle_policy: IdlePolicy | Literal["the template's"] | None
    e2b: dict[str, Any] | None = None


@dataclass(frozen=True)
class LifecycleRequest:
    plane: ControlPlane
    caller: Caller
    sandbox_id: str
    key: idempotency.IdempotencyKey | None

    async def plain(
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
                ahead = await operations.unfinished(connection, sandbox.id)
                if operations.projected(sandbox, ahead) == State.STOPPED:
                    return await self._go_back(connection, sandbox, operation_id)
            name = (
                (snapshot_name or operation_id.removeprefix("op_"))
                if kind is OperationKind.CHECKPOINT
                else None
            )
            arguments = {"needs_processes": True} if needs_processes else None
            operation = await operations.request(
                connection, sandbox, kind, arguments, operation_id=operation_id, name=name
            )
            if is_temporary:
                await snapshots.mark_temporary(connection, operation.snapshot_id)
            return operation

        return await self._submit(record)

    async def _go_back(
        self, connection: Connection, sandbox: SandboxRecord, operation_id: str
    ) -> OperationRecord:
        """To its last snapshot. Processes from then must not write to a volume that has moved on since."""
        last = await snapshots.find(connection, sandbox.snapshot_id)
        mounts = await volumes.mounts_of(connection, sandbox, copied_at=last.created_at if last else None)
        if not any(mount.is_outdated for mount in mounts):
            return await operations.request(
                connection,
                sandbox,
                OperationKind.ROLLBACK,
                operation_id=operation_id,
                snapshot_id=sandbox.snapshot_id,
            )
        arguments = {
            "offer": dataclasses.asdict(self._offer(sandbox, None)),
            "warning": "it was started without its processes, since a volume is newer than its snapshot",
        }
        return await operations.request(
            connection, sandbox, OperationKind.START, arguments, operation_id=operation_id
        )

    def _offer(self, sandbox: SandboxRecord, runtime: str | None) -> RuntimeInfo:
        aliases = self.plane.runtime_aliases if runtime else {}
        offer = self.plane.fleet.choose(runtime or sandbox.runtime, aliases)
        if not runtime and not offer.isolation.is_at_least(Isolation(sandbox.isolation)):
            raise FailedPrecondition(
                f"{offer.runtime} is now {offer.isolation}, and the sandbox was {sandbox.isolation}; "
                "name the runtime to accept that",
                field="runtime",
            )
        return offer

    async def update(self, change: SandboxUpdate) -> OperationRecord:
        async def record(
            connection: Connection, sandbox: SandboxRecord, operation_id: str
        ) -> OperationRecord:
            operation = await operations.request(
                connection, sandbox, OperationKind.UPDATE, operation_id=operation_id
            )
            stored = sandbox.network_policy
            if asked := change.network_policy:
                manifest = await templates.manifest_of(connection, sandbox.template_digest)
                own = asked if isinstance(asked, Policy) else None
                stored = await self.plane.policy_to_store(connection, own, manifest)
            await connection.execute(
                "UPDATE sandboxes SET metadata = coalesce($2, metadata), network_policy = $3 WHERE id = $1",
                *(sandbox.id, change.metadata, stored),
            )
            if change.e2b:
                await sandboxes.set_e2b(connection, sandbox.id, change.e2b)
            if idle := change.idle_policy:
                await sandboxes.set_idle_policy(
                    connection, sandbox.id, idle if isinstance(idle, IdlePolicy) else None
                )
            return operation

        return await self._submit(record)

    async def rollback(self, named: str) -> OperationRecord:
        async def record(
            connection: Connection, sandbox: SandboxRecord, operation_id: str
        ) -> OperationRecord:
            snapshot = await snapshots.get(connection, sandbox.owner, named, sandbox.id)
            return await operations.request(
                connection,
                sandbox,
                OperationKind.ROLLBACK,
                operation_id=operation_id,
                snapshot_id=snapshot.id,
            )

        return await self._submit(record)

    async def start(self, runtime: str | None) -> OperationRecord:
        async def record(
            connection: Connection, sandbox: SandboxRecord, operation_id: str
        ) -> OperationRecord:
            arguments = {"offer": dataclasses.asdict(self._offer(sandbox, runtime))}
            return await operations.request(
                connection, sandbox, OperationKind.START, arguments, operation_id=operation_id
            )

        return await self._submit(record)

    async def set_timeout(self, seconds: float) -> SandboxRecord:
        """It needs no worker, and so no operation."""
        async with self.plane.database.transaction() as connection:
            is_replay = await idempotency.earlier(connection, self.key, self.sandbox_id)
            sandbox = await sandboxes.get(connection, self.caller, self.sandbox_id, lock=True)
            if is_replay:
                return sandbox
            ahead = await operations.unfinished(connection, sandbox.id)
            lifecycle.check(OperationKind.UPDATE, operations.projected(sandbox, ahead), sandbox.id)
            return await sandboxes.set_idle_policy(connection, sandbox.id, sandbox.idle.with_timeout(seconds))

    async def renew(self, seconds: float, *, only_later: bool = False) -> None:
        """Its term ends this long from now. With `only_later`, one that has no term is left without."""
        async with self.plane.database.transaction() as connection:
            sandbox = await sandboxes.get(connection, self.caller, self.sandbox_id, lock=True)
            ahead = await operations.unfinished(connection, sandbox.id)
            dataclasses.replace(sandbox, state=operations.projected(sandbox, ahead)).require(
                State.RUNNING, State.PAUSED
            )
            ends_at = sandbox.term_ends_at
            if only_later and (not ends_at or ends_at > datetime.now(UTC) + timedelta(seconds=seconds)):
                return
            await sandboxes.set_term(
                connection, sandbox.id, sandbox.its_term or Deadline(seconds, True), seconds
            )

    async def retain(self, kept_s: float | None) -> None:
        """For one that is suspended, it counts from now."""
        async with self.plane.database.transaction() as connection:
            sandbox = await sandboxes.get(connection, self.caller, self.sandbox_id, lock=True)
            if not (term := sandbox.its_term):
                raise FailedPrecondition("a retention needs a timeout, and this sandbox has none")
            left_s = 0 if sandbox.state == State.SUSPENDED and not term.runs_on else None
            await sandboxes.set_term(connection, sandbox.id, dataclasses.replace(term, kept_s=kept_s), left_s)

    async def _submit(
        self, record: Callable[[Connection, SandboxRecord, str], Awaitable[OperationRecord]]
    ) -> OperationRecord:
        operation_id = IdKind.OPERATION.new()
        async with self.plane.database.transaction() as connection:
            if first_id := await idempotency.earlier(connection, self.key, operation_id):
                return await operations.get(connection, self.caller, first_id)
            sandbox = await sandboxes.get(connection, self.caller, self.sandbox_id, lock=True)
            operation = await record(connection, sandbox, operation_id)
        self.plane.reconciler.take_up(operation)
        return operation


async def delete_matching(
    plane: ControlPlane,
    caller: Caller,
    metadata: Sequence[tuple[str, str]],
    key: idempotency.IdempotencyKey | None,
) -> list[OperationRecord]:
    batch_id = IdKind.OPERATION.new()
    async with plane.database.transaction() as connection:
        if earlier_id := await idempotency.earlier(connection, key, batch_id):
            return await operations.of_batch(connection, earlier_id)
        ids = await sandboxes.with_metadata(connection, caller, metadata)
        batch = await operations.add_deletes(connection, await sandboxes.lock_all(connection, ids), batch_id)
    for operation in batch:
        plane.reconciler.take_up(operation)
    return batch


async def delete_helpers(plane: ControlPlane, build_id: str) -> list[OperationRecord]:
    async with plane.database.transaction() as connection:
        ids = await sandboxes.helpers_for(connection, build_id)
        batch = await operations.add_deletes(connection, await sandboxes.lock_all(connection, ids))
    for operation in batch:
        plane.reconciler.take_up(operation)
    return batch
