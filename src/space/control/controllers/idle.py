"""Applies idle policies, deadlines and maximum lifetimes."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from space.control.activity import ActivityTracker
from space.control.db import leases, operations, sandboxes
from space.control.db.database import Database
from space.control.fleet import Fleet
from space.control.records.operations import OperationArguments, OperationCause
from space.control.records.sandboxes import SandboxRecord
from space.model.errors import ServiceUnavailable, SpaceError
from space.model.idle import Action, Source
from space.model.lifecycle import OperationKind, State
from space.tasks import Tasks

_EVERY_S = 0.5
_WITH_NONE_EVERY_S = 2
_ASK_WITHIN_S = 20
_KINDS = {
    Action.PAUSE: OperationKind.PAUSE,
    Action.SUSPEND: OperationKind.SUSPEND,
    Action.DELETE: OperationKind.DELETE,
}

logger = logging.getLogger(__name__)


class IdleController:
    def __init__(
        self,
        database: Database,
        fleet: Fleet,
        activity: ActivityTracker,
        drive: Callable[[str], None],
        tasks: Tasks,
    ) -> None:
        self._database = database
        self._fleet = fleet
        self._activity = activity
        self._drive = drive
        self._tasks = tasks

    async def run(self) -> None:
        left: timedelta | None = None
        while True:
            await asyncio.sleep(_WITH_NONE_EVERY_S if left is None else _EVERY_S)
            try:
                async with self._database.connection() as connection:
                    left = await sandboxes.time_until_next_review(connection)
                    if left is None or left > timedelta(0):
                        continue
                    due = await sandboxes.claim_due_reviews(connection, leases.REVIEW_AGAIN_AFTER)
                for sandbox in due:
                    self._tasks.start(self._review(sandbox), f"review of {sandbox.id}")
            except ServiceUnavailable:
                pass
            except Exception:
                logger.exception("cannot look for idle sandboxes")

    async def _review(self, sandbox: SandboxRecord) -> None:
        with suppress(ServiceUnavailable):
            plan = self._plan(sandbox)
            if (
                plan
                and plan[0] <= datetime.now(UTC)
                and plan[2] is OperationCause.IDLE
                and sandbox.state == State.RUNNING
            ):
                await self._read_guest_activity(sandbox)
            async with self._database.transaction() as connection:
                if not (locked := await sandboxes.lock_all(connection, [sandbox.id])):
                    return
                plan = self._plan(current := locked[0])
                if not plan or plan[0] > datetime.now(UTC):
                    await sandboxes.update_review_time(connection, sandbox.id, plan and plan[0])
                    return
                _, kind, cause = plan
                is_settled = (
                    current.generation == sandbox.generation
                    and not await operations.list_unfinished(connection, sandbox.id)
                )
                if cause != OperationCause.MAX_LIFETIME and not is_settled:
                    await sandboxes.update_review_time(
                        connection, sandbox.id, datetime.now(UTC) + timedelta(seconds=2)
                    )
                    return
                await operations.enqueue(connection, current, kind, OperationArguments(cause))
            self._drive(sandbox.id)

    def _plan(self, sandbox: SandboxRecord) -> tuple[datetime, OperationKind, OperationCause] | None:
        """Returns the time, the kind and the cause of the sandbox's next automatic operation."""
        now, plans = datetime.now(UTC), []
        if sandbox.ends_at:
            plans.append((sandbox.ends_at, OperationKind.DELETE, OperationCause.MAX_LIFETIME))
            if sandbox.ends_at <= now:
                return plans[0]
        if due := sandbox.deadline_action:
            plans.append((*due, OperationCause.TIMEOUT))
        if idle := sandbox.effective_idle_policy.next(
            sandbox.state, self._activity.latest(sandbox.id, sandbox.active_at), now
        ):
            plans.append((idle[0], _KINDS[idle[1]], OperationCause.IDLE))
        return min(plans, default=None)

    async def _read_guest_activity(self, sandbox: SandboxRecord) -> None:
        """Only the agent knows of work that no client follows. A guest that does not answer is idle."""
        try:
            async with asyncio.timeout(_ASK_WITHIN_S):
                activity = await self._fleet.agent(sandbox.id).activity()
        except ServiceUnavailable:
            raise
        except (SpaceError, TimeoutError):
            return
        quiet_s = None if sandbox.effective_idle_policy.ignores_background_work else activity.quiet_s
        for source, ago_s in ((Source.COMMAND, activity.idle_s), (Source.ACCESS, quiet_s)):
            if ago_s is not None:
                self._activity.record(sandbox.id, source, datetime.now(UTC) - timedelta(seconds=ago_s))
