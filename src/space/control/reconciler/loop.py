"""Carries out operations, each sandbox's in order.

The request that records an operation also starts it. The sweep renews this process's leases, and picks
up what a crash or a lost notice left behind.
"""

import asyncio
import logging
import math
import time
from contextlib import suppress
from dataclasses import replace

from space.control.activity import ActivityTracker
from space.control.db import idempotency, leases, operations
from space.control.db.database import Database
from space.control.db.leases import OperationLease, Outcome
from space.control.db.operations import OperationRecord
from space.control.db.volumes import Unsaved
from space.control.egress.gateways import Gateways
from space.control.fleet import Fleet
from space.control.notifications import Notifications
from space.control.reconciler import telemetry
from space.control.reconciler.actions import Actions
from space.control.scheduler.placer import Placer
from space.model.errors import CapacityUnavailable, FailedPrecondition, ServiceUnavailable, SpaceError
from space.model.lifecycle import TRANSITIONS, OperationKind, State
from space.tasks import Tasks

_SWEEP_EVERY_S = leases.LEASE.total_seconds() / 3
_OUTLAST_OUTAGE_S = 120

# The worker turned the operation down, and the sandbox is as it was.
REFUSALS = (CapacityUnavailable, FailedPrecondition)

logger = logging.getLogger(__name__)


class Reconciler:
    def __init__(
        self,
        database: Database,
        fleet: Fleet,
        placement: Placer,
        gateways: Gateways,
        news: Notifications,
        activity: ActivityTracker,
        tasks: Tasks,
    ) -> None:
        self._database = database
        self._fleet = fleet
        self._news = news
        self._tasks = tasks
        self._actions = Actions(database, fleet, placement, gateways, news, activity, tasks, self.drive)
        self._held: dict[str, OperationLease] = {}

    def drive(self, sandbox_id: str, held: OperationLease | None = None) -> None:
        """Works through the sandbox's operations in the background, unless another controller is at it."""
        if held:
            self._hold(held)
        self._tasks.start(self._drive(sandbox_id, held), f"operations of {sandbox_id}")

    def take_up(self, operation: OperationRecord) -> None:
        if operation.kind == OperationKind.DELETE:
            self._actions.queue.abandon(operation.sandbox_id)
        self.drive(operation.sandbox_id)

    async def run(self) -> None:
        if not self._fleet.sole_node:
            self._tasks.start(self._database.listen(leases.WANTED_CHANNEL, self.drive), "data planes' wakes")
        while True:
            try:
                async with self._database.connection() as connection:
                    if self._held:
                        for unwanted in await leases.renew(connection, list(self._held.values())):
                            self._actions.queue.abandon(unwanted)
                    for sandbox_id in await leases.neglected(connection):
                        self.drive(sandbox_id)
            except ServiceUnavailable:
                pass
            except Exception:
                logger.exception("the sweep failed")
            await asyncio.sleep(_SWEEP_EVERY_S)

    def _hold(self, held: OperationLease) -> None:
        self._held[held.operation.id] = held
        self._news.ours.add(held.operation.id)

    async def _drive(self, sandbox_id: str, held: OperationLease | None) -> None:
        # If the database goes away, the lease runs out and a sweep repeats the step.
        with suppress(ServiceUnavailable):
            while held := held or await self._claim(sandbox_id):
                self._hold(held)
                try:
                    with telemetry.traced(held) as span:
                        if ended := await self._carry_out(held):
                            self._news.tell(ended.id, sandbox_id, ended=ended)
                            telemetry.report(span, held, ended)
                finally:
                    if self._held.get(held.operation.id) is held:
                        del self._held[held.operation.id]
                        self._news.ours.remove(held.operation.id)
                held = None

    async def _claim(self, sandbox_id: str) -> OperationLease | None:
        async with self._database.connection() as connection:
            if not (operation := await leases.next_of(connection, sandbox_id)):
                return None
            async with connection.transaction():
                return await leases.claim(connection, operation)

    async def _carry_out(self, held: OperationLease) -> OperationRecord | None:
        try:
            outcome = await self._outlasting_restarts(held)
        except SpaceError as error:
            return await self._fail(held, error)
        except Exception:
            logger.exception("operation %s failed", held.operation.id)
            return await self._fail(held, SpaceError("the operation failed; the api's log has the details"))
        async with self._database.connection() as connection:
            ended = await leases.finish(connection, held, TRANSITIONS[held.kind].target, outcome, None)
        if held.kind != OperationKind.CREATE:
            self._observe(held)
        return ended

    def _observe(self, held: OperationLease) -> None:
        """The observer keeps away from a sandbox while it has an operation."""
        if node := held.place.node or self._fleet.sole_node:
            self._fleet.on_change(node)

    async def _outlasting_restarts(self, held: OperationLease) -> Outcome:
        deadline = math.inf
        while time.monotonic() < deadline:
            with suppress(ServiceUnavailable):
                return await self._actions.carry_out(held)
            deadline = min(deadline, time.monotonic() + _OUTLAST_OUTAGE_S)
            await asyncio.sleep(0.25)
            held = replace(held, is_retry=True)
        return await self._actions.carry_out(held)

    async def _fail(self, held: OperationLease, error: SpaceError) -> OperationRecord | None:
        """The sandbox goes back to its state. If that is no longer true, the observer says so."""
        is_refused, state = isinstance(error, REFUSALS), None
        if held.kind == OperationKind.CREATE:
            state = State.DELETED if is_refused or held.operation.snapshot_id else State.FAILED
        elif held.kind == OperationKind.DELETE and not isinstance(error, Unsaved):
            state = State.FAILED
        async with self._database.transaction() as connection:
            ended = await leases.finish(connection, held, state, Outcome(), error)
            if ended and isinstance(error, Unsaved):
                await operations.call_off_deletion(connection, held.sandbox.id)
            if ended and is_refused and not ended.batch_id:
                await idempotency.forget(connection, ended.id)  # So that the retry is a new attempt.
        self._observe(held)
        for child_id in held.operation.arguments.get("sandbox_ids", ()):
            self.drive(child_id)  # A fork's, which now fail in their turn.
        return ended


class RemoteDriver:
    """For an api that manages nothing: it asks those that do. If none hears, their sweep finds the work."""

    def __init__(self, database: Database, tasks: Tasks) -> None:
        self._database = database
        self._tasks = tasks

    def drive(self, sandbox_id: str, held: OperationLease | None = None) -> None:
        self._tasks.start(self._announce(sandbox_id), f"operations of {sandbox_id}")

    def take_up(self, operation: OperationRecord) -> None:
        self.drive(operation.sandbox_id)

    async def _announce(self, sandbox_id: str) -> None:
        with suppress(ServiceUnavailable):
            async with self._database.connection() as connection:
                await connection.execute("SELECT pg_notify($1, $2)", leases.WANTED_CHANNEL, sandbox_id)
