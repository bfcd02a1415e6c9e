"""Carries out operations, each sandbox's in order.

The request that records an operation also starts it. The sweep renews this process's leases, and picks
up what a crash or a lost notification left behind.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import dataclass, replace

from space.control.db import idempotency, leases, notify, operations
from space.control.db.database import Database
from space.control.fleet import Fleet
from space.control.loops import logging_failure
from space.control.notifications import Notifications
from space.control.reconciler import telemetry
from space.control.reconciler.executor import OperationExecutor
from space.control.records.leases import OperationLease, Outcome
from space.control.records.operations import OperationRecord
from space.control.records.volumes import VolumeUnsaved
from space.model.errors import CapacityUnavailable, FailedPrecondition, ServiceUnavailable, SpaceError
from space.model.lifecycle import TRANSITIONS, OperationKind, State
from space.tasks import Tasks

_SWEEP_EVERY_S = leases.LEASE.total_seconds() / 3
_RETRY_FOR_S = 120

# The worker turned the operation down, and the sandbox is as it was.
REFUSALS = (CapacityUnavailable, FailedPrecondition)

logger = logging.getLogger(__name__)


@dataclass
class Reconciler:
    _database: Database
    _fleet: Fleet
    _executor: OperationExecutor
    _notifications: Notifications
    _tasks: Tasks

    def __post_init__(self) -> None:
        self._leases: dict[str, OperationLease] = {}
        self._executor.drive = self.drive

    def drive(self, sandbox_id: str, lease: OperationLease | None = None) -> None:
        """Runs the sandbox's operations in the background, unless another reconciler has its lease."""
        if lease:
            self._track(lease)
        self._tasks.start(self._drive(sandbox_id, lease), f"operations of {sandbox_id}")

    def dispatch(self, operation: OperationRecord) -> None:
        if operation.kind == OperationKind.DELETE:
            self._executor.queue.recheck()
        self.drive(operation.sandbox_id)

    async def run(self) -> None:
        if not self._fleet.single_node:
            self._tasks.start(
                self._database.listen(notify.OPERATION_WANTED, self.drive), "data planes' wakes"
            )
        while True:
            with logging_failure("the sweep failed"):
                async with self._database.connection() as connection:
                    if self._leases:
                        await leases.renew(connection, list(self._leases.values()))
                    for sandbox_id in await leases.list_unclaimed(connection):
                        self.drive(sandbox_id)
            await asyncio.sleep(_SWEEP_EVERY_S)

    def _track(self, lease: OperationLease) -> None:
        self._leases[lease.operation.id] = lease
        self._notifications.local_operations.add(lease.operation.id)

    async def _drive(self, sandbox_id: str, lease: OperationLease | None) -> None:
        # If the database goes away, the lease runs out and a sweep repeats the step.
        with suppress(ServiceUnavailable):
            while lease := lease or await self._claim(sandbox_id):
                self._track(lease)
                ended = None
                try:
                    with telemetry.traced(lease) as span:
                        if ended := await self._execute(lease):
                            self._notifications.publish(ended.id, sandbox_id, ended=ended)
                            telemetry.report(span, lease, ended)
                finally:
                    if self._leases.get(lease.operation.id) is lease:
                        del self._leases[lease.operation.id]
                        self._notifications.local_operations.remove(lease.operation.id)
                    if not ended and lease.kind == OperationKind.CREATE:
                        self._observe(lease)  # A crash of the database may have left its machine with no row.
                lease = None

    async def _claim(self, sandbox_id: str) -> OperationLease | None:
        async with self._database.connection() as connection:
            if not (operation := await leases.find_next_operation(connection, sandbox_id)):
                return None
            async with connection.transaction():
                return await leases.claim(connection, operation)

    async def _execute(self, lease: OperationLease) -> OperationRecord | None:
        try:
            outcome = await self._execute_with_retries(lease)
        except SpaceError as error:
            return await self._fail(lease, error)
        except Exception:
            logger.exception("operation %s failed", lease.operation.id)
            return await self._fail(lease, SpaceError("the operation failed; the api's log has the details"))
        ended = await self._database.run(leases.finish, lease, TRANSITIONS[lease.kind].target, outcome, None)
        if lease.kind != OperationKind.CREATE:
            self._observe(lease)
        return ended

    def _observe(self, lease: OperationLease) -> None:
        """Has the observer check the node, since it skips a sandbox while that has an operation."""
        if node := lease.location.node or self._fleet.single_node:
            self._fleet.on_change(node)

    async def _execute_with_retries(self, lease: OperationLease) -> Outcome:
        deadline = math.inf
        while time.monotonic() < deadline:
            with suppress(ServiceUnavailable):
                return await self._executor.execute(lease)
            deadline = min(deadline, time.monotonic() + _RETRY_FOR_S)
            await asyncio.sleep(0.25)
            lease = replace(lease, is_retry=True)
        return await self._executor.execute(lease)

    async def _fail(self, lease: OperationLease, error: SpaceError) -> OperationRecord | None:
        """Fails the operation. The sandbox returns to its earlier state; the observer corrects that if need
        be.
        """
        is_refused, state = isinstance(error, REFUSALS), None
        if lease.kind == OperationKind.CREATE:
            state = State.DELETED if is_refused or lease.operation.snapshot_id else State.FAILED
        elif lease.kind == OperationKind.DELETE and not isinstance(error, VolumeUnsaved):
            state = State.FAILED
        async with self._database.transaction() as connection:
            ended = await leases.finish(connection, lease, state, Outcome(), error)
            if ended and isinstance(error, VolumeUnsaved):
                await operations.cancel_deletion(connection, lease.sandbox.id)
            if ended and is_refused and not ended.batch_id:
                await idempotency.delete(connection, ended.id)  # So that the retry is a new attempt.
        self._observe(lease)
        for child_id in lease.operation.arguments.sandbox_ids:
            self.drive(child_id)  # A fork's, which now fail in their turn.
        return ended


class RemoteDriver:
    """For a data plane: it notifies the apis that reconcile. If that is lost, their sweep finds the work."""

    def __init__(self, database: Database, tasks: Tasks) -> None:
        self._database = database
        self._tasks = tasks

    def drive(self, sandbox_id: str, lease: OperationLease | None = None) -> None:
        self._tasks.start(self._notify(sandbox_id), f"operations of {sandbox_id}")

    def dispatch(self, operation: OperationRecord) -> None:
        self.drive(operation.sandbox_id)

    async def _notify(self, sandbox_id: str) -> None:
        with suppress(ServiceUnavailable):
            await self._database.run(notify.send, notify.OPERATION_WANTED, sandbox_id)
