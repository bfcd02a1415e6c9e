"""Makes operations wait for room, in the order of `space.model.queue`.

The queue is a table that all API servers read, and each gives turns to its own waiters. While it is empty, a
start goes ahead without a query.
"""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TypeVar
from uuid import UUID

from space.control.db import notify, waiters
from space.control.db.database import Database
from space.control.fleet import Fleet
from space.control.loops import logging_failure
from space.control.notifications import Notifications, Subscription
from space.control.records.leases import OperationLease
from space.control.records.waiters import Needs, NewWaiter, WaiterRecord
from space.model import limits, queue
from space.model.errors import NO_ROOM, STOPPING, CapacityUnavailable, ServiceUnavailable, SpaceError
from space.model.lifecycle import WITHOUT_MACHINE, OperationKind, State
from space.model.runtimes import RuntimeInfo

T = TypeVar("T")
Start = Callable[[frozenset[str]], Awaitable[T]]
"""Starts a machine on any node but these, or raises CapacityUnavailable."""

_TOPIC = "queue"
# Room appears unannounced, as when a guest frees memory.
_RETRY_EVERY_S = 0.5
_IDLE_EVERY_S = 30
_BATCH_EVERY_S = 0.02
# A worker refuses quickly, but may take minutes to start a machine that it has admitted.
_ADMITTED_AFTER_S = 2
_MAX_WIDTH = 32
_BEHIND = "others are ahead of it"
_ABANDONED = {
    OperationKind.DELETE: "the sandbox was deleted while it waited for room",
    OperationKind.STOP: "the sandbox was stopped while it waited for room",
    OperationKind.SUSPEND: "the server was stopped while the sandbox waited for room",
}


@dataclass
class _Entry:
    owner: UUID
    waiter: NewWaiter
    deadline: float
    refusal: CapacityUnavailable | None
    stored: NewWaiter | None = None
    tries_since: float | None = None
    retry_at: float = 0
    turns: asyncio.Queue[queue.Turn | SpaceError] = field(default_factory=asyncio.Queue)

    def update(self, *, is_starting: bool, is_blocked: bool = False) -> None:
        """The reason's figures change at each attempt, so they alone are not worth a write."""
        waiter = replace(
            self.waiter, is_starting=is_starting, is_blocked=is_blocked or self.waiter.is_blocked
        )
        if waiter != self.waiter:
            self.waiter = replace(waiter, reason=self.refusal.message if self.refusal else _BEHIND)


class Queue:
    def __init__(
        self, database: Database, fleet: Fleet, notifications: Notifications, timeout_s: float
    ) -> None:
        self._database = database
        self._fleet = fleet
        self._notifications = notifications
        self._timeout_s = timeout_s
        self._subscription = Subscription()
        self._entries: dict[str, _Entry] = {}
        self._counts: Counter[UUID] = Counter()
        self._wanted: set[tuple[bool, Needs]] | None = None
        """What the waiters of all API servers need, and whether they are wakes. None until the first read."""
        self._wanted_elsewhere: set[tuple[bool, Needs]] = set()
        self._width = 1
        """How many try together. It doubles with each start, and a refusal resets it."""
        # What is still to be written.
        self._left: dict[str, int] = {}
        self._served: set[UUID] = set()

    async def admit(self, lease: OperationLease, needs: Needs, start: Start[T]) -> T:
        """Calls `start` at each turn, until it is not refused. An attempt is never cancelled."""
        operation, refusal = lease.operation, None
        given_s = operation.arguments.queue_timeout_s
        timeout_s = self._timeout_s if given_s is None else given_s
        is_wake = lease.kind not in (OperationKind.CREATE, OperationKind.START)
        may_have_waited = lease.is_retry and operation.id not in self._left
        if may_have_waited and (place := await self._database.run(waiters.find, operation.id)):
            refusal, timeout_s = CapacityUnavailable(place[0]), place[1]
        elif (
            excluded := frozenset() if _may_have_machine(lease) else self._kept(needs, is_wake)
        ) is not None:
            try:
                return await start(excluded)
            except CapacityUnavailable as full:
                if full.details.get("reason") == STOPPING and self._fleet.single_node and not given_s:
                    raise  # It would start after the next `space up`, when its caller has gone.
                if not timeout_s:
                    raise _no_room(full.message, full) from None
                refusal, self._width = full, 1
        if self._counts[operation.organization_id] >= limits.MAX_QUEUED_STARTS:
            raise _no_room(
                f"{limits.MAX_QUEUED_STARTS} of the organization's sandboxes already wait for room"
            )
        reason = refusal.message if refusal else _BEHIND
        waiter = NewWaiter(operation.id, lease.sandbox.generation, is_wake, needs, reason)
        return await self._wait(
            _Entry(operation.organization_id, waiter, time.monotonic() + timeout_s, refusal), start
        )

    def recheck(self) -> None:
        if self._entries:
            self._subscription.notified.set()

    async def run(self) -> None:
        with self._notifications.subscribe(_TOPIC) as self._subscription:
            while True:
                with logging_failure("cannot serve the queue"):
                    await self._write()
                    await self._give_turns()
                await asyncio.sleep(_BATCH_EVERY_S)
                is_idle = self._wanted == set() and not self._entries and not self._left
                await self._subscription.wait(_IDLE_EVERY_S if is_idle else _RETRY_EVERY_S)

    def _kept(self, needs: Needs, is_wake: bool) -> frozenset[str] | None:
        """Returns the nodes that a newcomer must leave to waiters, or None if it must wait too."""
        if not self._wanted:
            return None if self._wanted is None else frozenset()
        ahead = [self._nodes(other) for other_is_wake, other in self._wanted if other_is_wake or not is_wake]
        kept = frozenset[str]().union(*ahead)
        return None if self._nodes(needs) <= kept else kept & self._nodes(needs)

    def _nodes(self, needs: Needs) -> frozenset[str]:
        if only := self._fleet.single_node or needs.node:
            return frozenset([only])
        runtime_info = RuntimeInfo(needs.runtime, needs.isolation, "")
        names = frozenset(
            node.name
            for node in self._fleet.nodes.values()
            if node.is_schedulable
            and node.find_runtime(runtime_info)
            and node.record.capacity_mib >= needs.memory_mib
        )
        # Those that no node could run still keep their order, on a name that no node has.
        return names or frozenset([f"any for {needs.runtime}"])

    async def _wait(self, entry: _Entry, start: Start[T]) -> T:
        operation_id, keeps_place = entry.waiter.operation_id, False
        if earlier := self._entries.get(operation_id):
            earlier.turns.put_nowait(CapacityUnavailable("the operation's lease was taken over"))
        self._entries[operation_id] = entry
        self._counts[entry.owner] += 1
        self._left.pop(operation_id, None)
        if self._wanted is not None:
            self._wanted.add((entry.waiter.is_wake, entry.waiter.needs))
        try:
            return await self._take_turns(entry, start)
        except (ServiceUnavailable, asyncio.CancelledError):
            keeps_place = True  # The operation will be tried again, here or by another API server.
            raise
        finally:
            self._counts[entry.owner] -= 1
            self.recheck()
            if self._entries.get(operation_id) is entry:
                del self._entries[operation_id]
                if not keeps_place:
                    self._left[operation_id] = entry.waiter.generation
                    if self._wanted and not self._entries:  # Or newcomers would queue until the next read.
                        self._wanted = set(self._wanted_elsewhere)

    async def _take_turns(self, entry: _Entry, start: Start[T]) -> T:
        while True:
            self.recheck()
            if isinstance(turn := await entry.turns.get(), SpaceError):
                raise turn
            try:
                started = await start(turn.excluded_nodes)
            except CapacityUnavailable as full:
                if not entry.waiter.is_blocked:  # Or one full node would slow the starts on all others.
                    self._width = 1
                entry.refusal, entry.tries_since = full, None
                entry.retry_at = time.monotonic() + _RETRY_EVERY_S
                entry.update(is_starting=False, is_blocked=turn.is_first)
                continue
            self._width = min(2 * self._width, _MAX_WIDTH)
            self._served.add(entry.owner)
            return started

    async def _write(self) -> None:
        """Stores all that has changed here in one transaction, and tells the other API servers."""
        now = time.monotonic()
        for entry in self._entries.values():
            if (
                entry.tries_since
                and now > entry.tries_since + _ADMITTED_AFTER_S
                and not entry.waiter.is_starting
            ):
                entry.update(is_starting=True)
                self._served.add(entry.owner)
        changed = [
            (entry, entry.waiter) for entry in self._entries.values() if entry.waiter is not entry.stored
        ]
        left, served = dict(self._left), list(self._served)
        if not changed and not left:
            return
        self._served.clear()
        async with self._database.transaction() as connection:
            await waiters.delete(connection, left, served)
            await waiters.upsert(connection, {waiter: entry.deadline - now for entry, waiter in changed})
            await notify.send(connection, notify.OPERATION_ENDED, _TOPIC)
        for entry, waiter in changed:
            entry.stored = waiter
        self._left = dict(self._left.items() - left.items())

    async def _give_turns(self) -> None:
        async with self._database.connection() as connection:
            front = await waiters.list_front(connection, _MAX_WIDTH)
            abandoned = await waiters.list_abandoned(connection) if self._entries else {}
        front = [row for row in front if row.operation_id not in self._left]
        own = [entry.waiter for entry in self._entries.values() if not entry.waiter.is_starting]
        self._wanted_elsewhere = {
            (row.is_wake, row.needs) for row in front if row.operation_id not in self._entries
        }
        self._wanted = self._wanted_elsewhere | {(each.is_wake, each.needs) for each in own}
        nodes = cache(self._nodes)
        turns = queue.turns([self._in_line(row, nodes(row.needs)) for row in front], self._width)
        generations, now = {row.operation_id: row.generation for row in front}, time.monotonic()
        for operation_id, entry in self._entries.items():
            if entry.tries_since or entry.waiter is not entry.stored:
                continue
            turn = (
                turns.get(operation_id) if generations.get(operation_id) == entry.waiter.generation else None
            )
            if ending := self._ending(entry, abandoned.get(operation_id), may_try=bool(turn)):
                entry.turns.put_nowait(ending)
            elif turn and now >= entry.retry_at:
                entry.tries_since = now
                entry.turns.put_nowait(turn)

    def _in_line(self, row: WaiterRecord, nodes: frozenset[str]) -> queue.Waiter:
        served_at = math.inf if row.organization_id in self._served else row.served_at
        return queue.Waiter(
            row.operation_id,
            row.organization_id,
            row.position,
            row.is_wake,
            nodes,
            served_at,
            row.blocked_s,
            row.earlier_blocked_s,
        )

    def _ending(self, entry: _Entry, holds_up: OperationKind | None, *, may_try: bool) -> SpaceError | None:
        """Returns the error that ends the wait, if it is over."""
        if holds_up:
            return CapacityUnavailable(_ABANDONED[holds_up])
        node = self._fleet.nodes.get(entry.waiter.needs.node or "")
        if entry.refusal and node and node.record.is_evacuating:  # A waiting fork would hold up the drain.
            return entry.refusal
        if time.monotonic() >= entry.deadline and (entry.refusal or not may_try):
            why = entry.refusal.message if entry.refusal else _BEHIND
            return _no_room(f"there was no room within queue_timeout: {why}", entry.refusal)
        return None


def _may_have_machine(lease: OperationLease) -> bool:
    """If so it does not queue before it tries, since those ahead may be waiting for that machine's room."""
    return lease.is_retry or lease.from_state not in (State.CREATING, *WITHOUT_MACHINE)


def _no_room(message: str, refusal: CapacityUnavailable | None = None) -> CapacityUnavailable:
    return CapacityUnavailable(message, **(refusal.details if refusal else {}) | {"reason": NO_ROOM})
