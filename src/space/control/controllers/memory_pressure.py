"""Suspends sandboxes on a node that is short of memory. The idle controller wakes the busy ones again."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from space.control.activity import ActivityTracker
from space.control.db import memory_pressure, operations, sandboxes
from space.control.db.database import Database
from space.control.fleet import ConnectedNode, Fleet
from space.control.loops import logging_failure
from space.control.notifications import Notifications
from space.control.records.operations import NewOperation, OperationArguments, OperationCause, OperationRecord
from space.control.records.sandboxes import SandboxRecord
from space.model.errors import InvalidRequest, SpaceError
from space.model.idle import ActivitySource
from space.model.lifecycle import OperationKind, State
from space.model.memory import Candidate, PressureEffect, choose_to_suspend
from space.rpc.worker import calls
from space.rpc.worker.messages import MemoryShortage
from space.tasks import Tasks

_WAIT_S = 30
_RETRY_AFTER_S = 0.5
_FIND_NODES_EVERY_S = 2
# Long enough for a sandbox that was just woken to get its call.
_IDLE_AFTER_S = 2
_ASK_WITHIN_S = 5
_AT_ONCE = 16
_SUSPEND_WITHIN_S = 120


@dataclass
class MemoryPressureController:
    _database: Database
    _fleet: Fleet
    _activity: ActivityTracker
    _notifications: Notifications
    _drive: Callable[[str], None]
    _tasks: Tasks
    _none_idle_since: dict[str, float] = field(default_factory=dict)
    """By node: when all of its sandboxes were first found busy in its present shortage."""

    async def run(self) -> None:
        following: dict[str, asyncio.Task[None]] = {}
        while True:
            following = {name: task for name, task in following.items() if not task.done()}
            for name in self._fleet.owned_nodes - following.keys():
                following[name] = self._tasks.start(self._follow(name), f"memory of {name}")
            await asyncio.sleep(_FIND_NODES_EVERY_S)

    async def _follow(self, name: str) -> None:
        slowed: set[str] | None = None
        while name in self._fleet.owned_nodes and (node := self._fleet.nodes.get(name)):
            pause_s = _RETRY_AFTER_S
            with logging_failure(f"cannot free memory on node {name}"):
                try:
                    shortage = await node.worker.call(calls.WaitMemoryShortage(_WAIT_S * (slowed == set())))
                except InvalidRequest:  # A worker of the last release, which reserves in full.
                    await asyncio.sleep(_WAIT_S)
                    continue
                except SpaceError:
                    await asyncio.sleep(_FIND_NODES_EVERY_S)
                    continue
                if shortage.slowed or slowed != set():
                    is_done = await self._database.run(memory_pressure.mark_slowed, name, shortage.slowed)
                    slowed = set(shortage.slowed) if is_done else None
                if shortage.short_mib:
                    # A round in which none is idle has asked them all.
                    pause_s = 0 if await self._relieve(node, shortage) else 0.2 + len(shortage.held_mib) / 100
                else:
                    self._none_idle_since.pop(name, None)
            await asyncio.sleep(pause_s)

    async def _relieve(self, node: ConnectedNode, shortage: MemoryShortage) -> bool:
        """Suspends some sandboxes, waits for that, and returns whether it found any."""
        # A guest dates its last 10 s of work to the moment that it is asked. So only a later answer counts.
        is_settled = time.monotonic() > self._none_idle_since.get(node.name, math.inf) + _IDLE_AFTER_S
        found = await self._database.run(memory_pressure.list_suspendable, node.name, list(shortage.held_mib))
        waiting, candidates = sorted(found, key=self._used_at), list[Candidate]()
        while waiting and not any(each.is_idle for each in candidates):
            asked, waiting = waiting[:_AT_ONCE], waiting[_AT_ONCE:]
            candidates += await asyncio.gather(*(self._examine(each, shortage) for each in asked))
        if any(each.is_idle for each in candidates):
            self._none_idle_since.pop(node.name, None)
        else:
            self._none_idle_since.setdefault(node.name, time.monotonic())
        is_urgent = shortage.is_urgent and is_settled
        chosen = choose_to_suspend(candidates, shortage.short_mib, is_urgent=is_urgent)
        generations = {sandbox.id: sandbox.generation for sandbox in found}
        requested = [
            operation for each in chosen if (operation := await self._suspend(each, generations[each.id]))
        ]
        for operation in requested:
            await self._notifications.wait(operation, _SUSPEND_WITHIN_S)
        return bool(requested)

    async def _examine(self, sandbox: SandboxRecord, shortage: MemoryShortage) -> Candidate:
        """One whose guest does not answer counts as busy, so that it is woken again."""
        used_at, is_growing = self._used_at(sandbox), sandbox.id in shortage.slowed
        held_mib = shortage.held_mib[sandbox.id]
        candidate = Candidate(sandbox.id, held_mib, used_at, sandbox.updated_at, False, is_growing)
        if sandbox.state == State.PAUSED:
            return replace(candidate, is_idle=True)
        if not is_growing and used_at < datetime.now(UTC) - timedelta(seconds=_IDLE_AFTER_S):
            with suppress(SpaceError, TimeoutError):
                async with asyncio.timeout(_ASK_WITHIN_S):
                    activity = await self._fleet.agent(sandbox.id).activity()
                times = (activity.idle_s, activity.quiet_s)
                is_idle = all(s is None or s > _IDLE_AFTER_S for s in times)
                # Once it is suspended, its idle policy cannot ask the guest.
                worked_at = self._activity.record_report(sandbox, activity)
                return replace(candidate, used_at=max(used_at, worked_at), is_idle=is_idle)
        return candidate

    async def _suspend(self, candidate: Candidate, generation: int) -> OperationRecord | None:
        async with self._database.transaction() as connection:
            locked = await sandboxes.lock_all(connection, [candidate.id])
            if not locked or (sandbox := locked[0]).generation != generation:
                return None
            if sandbox.state not in (State.RUNNING, State.PAUSED):
                return None
            if candidate.is_idle and self._used_at(sandbox) > candidate.used_at:
                return None
            if await operations.list_unfinished(connection, sandbox.id):
                return None
            if sandbox.state == State.RUNNING:  # One that its owner paused stays asleep.
                effect = PressureEffect.SUSPENDED_IDLE if candidate.is_idle else PressureEffect.SUSPENDED_BUSY
                await memory_pressure.mark(connection, sandbox.id, effect)
            arguments = OperationArguments(OperationCause.MEMORY_PRESSURE, needs_processes=True)
            operation = await operations.enqueue(
                connection, sandbox, NewOperation(OperationKind.SUSPEND, arguments)
            )
        self._drive(sandbox.id)
        return operation

    def _used_at(self, sandbox: SandboxRecord) -> datetime:
        return self._activity.latest(sandbox.id, sandbox.active_at)[ActivitySource.ACCESS]
