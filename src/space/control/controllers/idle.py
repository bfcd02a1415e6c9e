"""Applies idle policies, deadlines and maximum lifetimes, and wakes what was suspended while busy."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from space.control.activity import ActivityTracker
from space.control.db import leases, operations, sandboxes
from space.control.db.database import Database
from space.control.fleet import Fleet
from space.control.loops import logging_failure
from space.control.records.operations import NewOperation, OperationArguments, OperationCause
from space.control.records.sandboxes import SandboxRecord
from space.model.errors import QuotaExceeded, ServiceUnavailable, SpaceError
from space.model.idle import IdleAction
from space.model.lifecycle import OperationKind, State
from space.model.memory import PressureEffect
from space.tasks import Tasks

_EVERY_S = 0.5
_WITH_NONE_EVERY_S = 2
_ASK_WITHIN_S = 20
_KINDS = {
    IdleAction.PAUSE: OperationKind.PAUSE,
    IdleAction.SUSPEND: OperationKind.SUSPEND,
    IdleAction.STOP: OperationKind.STOP,
    IdleAction.DELETE: OperationKind.DELETE,
}


class _PlannedOperation(NamedTuple):
    at: datetime
    kind: OperationKind
    cause: OperationCause


@dataclass
class IdleController:
    _database: Database
    _fleet: Fleet
    _activity: ActivityTracker
    _drive: Callable[[str], None]
    _tasks: Tasks

    async def run(self) -> None:
        left: timedelta | None = None
        while True:
            await asyncio.sleep(_WITH_NONE_EVERY_S if left is None else _EVERY_S)
            with logging_failure("cannot look for idle sandboxes"):
                async with self._database.connection() as connection:
                    left = await sandboxes.time_until_next_review(connection)
                    if left is None or left > timedelta(0):
                        continue
                    due = await sandboxes.claim_due_reviews(connection, leases.REVIEW_AGAIN_AFTER)
                for sandbox in due:
                    self._tasks.start(self._review(sandbox), f"review of {sandbox.id}")

    async def _review(self, sandbox: SandboxRecord) -> None:
        with suppress(ServiceUnavailable, QuotaExceeded):  # It is reviewed again.
            plan = self._plan(sandbox)
            is_idle = plan and plan.at <= datetime.now(UTC) and plan.cause is OperationCause.IDLE
            if is_idle and sandbox.state == State.RUNNING:
                await self._read_guest_activity(sandbox)
            async with self._database.transaction() as connection:
                if not (locked := await sandboxes.lock_all(connection, [sandbox.id])):
                    return
                plan = self._plan(current := locked[0])
                if not plan or plan.at > datetime.now(UTC):
                    await sandboxes.update_review_time(connection, sandbox.id, plan.at if plan else None)
                    return
                has_changed = current.generation != sandbox.generation
                is_busy = has_changed or await operations.list_unfinished(connection, sandbox.id)
                if is_busy and plan.cause != OperationCause.MAX_LIFETIME:
                    soon = datetime.now(UTC) + timedelta(seconds=2)
                    await sandboxes.update_review_time(connection, sandbox.id, soon)
                    return
                due = NewOperation(plan.kind, OperationArguments(plan.cause))
                await operations.enqueue(connection, current, due)
            self._drive(sandbox.id)

    def _plan(self, sandbox: SandboxRecord) -> _PlannedOperation | None:
        """Returns the sandbox's next automatic operation."""
        now, plans = datetime.now(UTC), []
        if ends_at := sandbox.lifetime_ends_at:
            plans.append(_PlannedOperation(ends_at, OperationKind.DELETE, OperationCause.MAX_LIFETIME))
            if ends_at <= now:
                return plans[0]
        if due := sandbox.deadline_action:
            plans.append(_PlannedOperation(*due, OperationCause.TIMEOUT))
        if sandbox.state == State.SUSPENDED and sandbox.memory_pressure is PressureEffect.SUSPENDED_BUSY:
            plans.append(_PlannedOperation(now, OperationKind.WAKE, OperationCause.MEMORY_PRESSURE))
            return min(plans)  # It is not idle, whatever its last recorded activity says.
        active_at = self._activity.latest(sandbox.id, sandbox.active_at)
        if idle := sandbox.effective_idle_policy.next(sandbox.state, active_at, now):
            at, action = idle
            plans.append(_PlannedOperation(at, _KINDS[action], OperationCause.IDLE))
        return min(plans, default=None)

    async def _read_guest_activity(self, sandbox: SandboxRecord) -> None:
        """Only the agent knows of work that no client follows. A guest that does not answer is idle."""
        agent = self._fleet.agent(sandbox.id)
        try:
            async with agent.timeouts.after(_ASK_WITHIN_S):  # Unless its host has frozen it.
                activity = await agent.activity()
        except ServiceUnavailable:
            raise
        except (SpaceError, TimeoutError):
            return
        self._activity.record_report(sandbox, activity)
