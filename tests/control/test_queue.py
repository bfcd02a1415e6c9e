"""The queues of two API servers on a real database. A number stands in for a worker's free memory."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from itertools import cycle
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from space.control.db import creates, leases, operations, waiters
from space.control.db.database import Database
from space.control.db.schema import migrate
from space.control.notifications import Notifications
from space.control.records.leases import Outcome
from space.control.records.operations import NewOperation, OperationArguments, OperationCause
from space.control.records.sandboxes import NewSandboxRecord
from space.control.records.waiters import Needs
from space.control.scheduler import queue
from space.control.services.guests import GuestService
from space.model import limits
from space.model.errors import QUEUED, STOPPING, CapacityUnavailable, Conflict, NotReady, ServiceUnavailable
from space.model.idle import ActivitySource
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind, State
from space.tasks import Tasks
from tests.harness.postgres import external_database
from tests.harness.rows import new_caller, new_keyring, new_sandbox
from tests.harness.waiting import WAIT_TIMEOUT_S, until

ONE_HOST = SimpleNamespace(single_node="local", nodes={})


class Host:
    def __init__(self, database, tasks):
        self.database, self.tasks = database, tasks
        self.free, self.started, self.failure = 0, [], None
        self.may_finish = asyncio.Event()
        self.may_finish.set()
        self.queues = [self.new_queue(), self.new_queue()]
        self._next_queue = cycle(self.queues)

    def new_queue(self):
        notifications = Notifications(self.database)
        made = queue.Queue(self.database, ONE_HOST, notifications, 600)
        self.tasks.start(notifications.run(), "notifications")
        self.tasks.start(made.run(), "queue")
        return made

    async def lease(self, caller, **arguments):
        async with self.database.connection() as connection:
            new = NewSandboxRecord(caller, replace(await new_sandbox(connection, caller), env={}))
            create = NewOperation(OperationKind.CREATE, OperationArguments(**arguments))
            return await creates.insert(connection, IdKind.SANDBOX.new(), new, create, None, takes_lease=True)

    def admit(self, lease, name, size=1, through=None):
        async def start(excluded):
            if self.failure:
                raise self.failure
            if size > self.free:
                raise CapacityUnavailable("the host is full")
            self.free -= size
            self.started.append(name)
            await self.may_finish.wait()

        needs = Needs("gvisor", lease.sandbox.isolation, size, None)
        return self.tasks.start((through or next(self._next_queue)).admit(lease, needs, start), name)

    async def enqueue(self, caller, name, size=1, through=None, **arguments):
        """Returns once both servers know that it waits."""
        lease = await self.lease(caller, **arguments)
        wait = self.admit(lease, name, size, through)
        await until(lambda: self.database.run(waiters.find, lease.operation.id))
        await self.wait_for(lambda: all(each._wanted for each in self.queues))
        return lease, wait

    async def wait_for(self, condition):
        async def probe():
            return condition()

        await until(probe)

    async def wait_blocked(self, lease):
        """Until it has been refused at the front, a waiter may share its turn with those behind."""
        query = "SELECT true FROM waiters WHERE operation_id = $1 AND blocked_at IS NOT NULL"
        async with self.database.connection() as connection:
            await until(lambda: connection.fetchval(query, lease.operation.id))


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    @asynccontextmanager
    async def running():
        async with asyncio.timeout(WAIT_TIMEOUT_S), Database.open(url, keyring) as database:
            await migrate(database)
            await database.run(lambda connection: connection.execute("DELETE FROM operations"))
            try:
                yield Host(database, tasks := Tasks()), await database.run(new_caller)
            finally:
                await tasks.aclose()

    async def run(check):
        async with running() as (host, caller):
            await check(host, caller)

    keyring = new_keyring(tmp_path_factory.mktemp("keys"))
    with external_database() as url:
        yield lambda check: asyncio.run(run(check))


@pytest.fixture(autouse=True)
def pace(monkeypatch):
    monkeypatch.setattr(queue, "_RETRY_EVERY_S", 0.05)
    monkeypatch.setattr(queue, "_IDLE_EVERY_S", 0.5)  # A server may not be listening yet.
    monkeypatch.setattr(queue, "_ADMITTED_AFTER_S", 3600)


def test_organizations_take_turns_across_servers(scenario, monkeypatch):
    monkeypatch.setattr(queue, "_MAX_WIDTH", 1)

    async def check(host, caller):
        other = await host.database.run(new_caller)
        for owner, name in [(caller, "a1"), (caller, "a2"), (caller, "a3"), (other, "b1"), (other, "b2")]:
            await host.enqueue(owner, name)
        host.free = 5
        await host.wait_for(lambda: not host.free)
        assert host.started == ["a1", "b1", "a2", "b2", "a3"]

    scenario(check)


def test_small_ones_and_newcomers_leave_the_room_to_a_large_one(scenario):
    async def check(host, caller):
        other = await host.database.run(new_caller)
        large, _ = await host.enqueue(caller, "large", size=3)
        await host.wait_blocked(large)
        host.free = 2
        _, small = await host.enqueue(other, "small")
        for through in host.queues:
            with pytest.raises(CapacityUnavailable, match="others are ahead"):
                await host.admit(await host.lease(caller, queue_timeout_s=0), "hasty", through=through)
        host.free = 4
        await small
        assert host.started == ["large", "small"]

    scenario(check)


def test_an_organization_does_not_renew_its_hold_by_asking_again(scenario):
    async def check(host, caller):
        first, _ = await host.enqueue(caller, "first", size=9)
        await host.wait_blocked(first)
        _, again = await host.enqueue(caller, "again", size=9)
        _, small = await host.enqueue(await host.database.run(new_caller), "small")
        async with host.database.connection() as connection:
            earlier = timedelta(seconds=limits.MAX_QUEUE_HOLD_S)
            await connection.execute("UPDATE waiters SET blocked_at = blocked_at - $1::interval", earlier)
            await operations.insert(connection, first.sandbox, NewOperation(OperationKind.DELETE))
            query = "SELECT blocked_s FROM queue_turns WHERE organization_id = $1"
            await until(lambda: connection.fetchval(query, caller.organization_id))
            host.free = 1
            await small
            host.free = 9
            await again
            await until(lambda: connection.fetchval(f"SELECT ({query}) = 0", caller.organization_id))

    scenario(check)


def test_many_start_together_when_room_appears(scenario):
    async def check(host, caller):
        waits = [(await host.enqueue(caller, str(each), through=host.queues[0]))[1] for each in range(12)]
        host.free, finish = 12, host.may_finish
        finish.clear()
        for started in (1, 3, 11, 12):
            await host.wait_for(lambda started=started: len(host.started) >= started)
            finish.set()
            finish.clear()
        await asyncio.gather(*waits)

    scenario(check)


def test_a_slow_start_does_not_hold_up_the_next(scenario, monkeypatch):
    async def check(host, caller):
        for name in "ab":
            await host.enqueue(caller, name)
        monkeypatch.setattr(queue, "_ADMITTED_AFTER_S", 0.05)
        host.free = 2
        host.may_finish.clear()
        await host.wait_for(lambda: len(host.started) == 2)

    scenario(check)


def test_with_nobody_waiting_a_start_makes_no_query(scenario):
    async def check(host, caller):
        _, first = await host.enqueue(caller, "first")
        host.free = 2
        await first
        lease, needs = await host.lease(caller), Needs("gvisor", None, 1, None)

        async def start(excluded):
            return "started"

        with pytest.raises(StopIteration, match="started"):  # It never even yields to the loop.
            host.queues[0].admit(lease, needs, start).send(None)

    scenario(check)


def test_a_waiter_keeps_its_place_through_an_outage_and_a_takeover(scenario, monkeypatch):
    monkeypatch.setattr(queue, "_MAX_WIDTH", 1)

    async def check(host, caller):
        first, wait = await host.enqueue(caller, "first")
        _, second = await host.enqueue(caller, "second")
        host.failure = ServiceUnavailable("the worker is restarting")
        with pytest.raises(ServiceUnavailable):
            await wait
        host.failure, host.free = None, 3
        _, third = await host.enqueue(caller, "third")
        again = replace(first, is_retry=True, sandbox=replace(first.sandbox, generation=2))
        await asyncio.gather(host.admit(again, "first", through=host.new_queue()), second, third)
        assert host.started == ["first", "second", "third"]

    scenario(check)


def test_a_wait_ends_at_its_timeout_a_delete_a_shutdown_or_the_limit(scenario, monkeypatch):
    async def check(host, caller):
        with pytest.raises(CapacityUnavailable, match="no room within queue_timeout: the host is full"):
            await host.admit(await host.lease(caller, queue_timeout_s=0.01), "brief")
        shutdown = NewOperation(OperationKind.SUSPEND, OperationArguments(OperationCause.SHUTDOWN))
        parent = await host.database.run(new_sandbox, caller)
        for later, words in (
            (NewOperation(OperationKind.DELETE), "deleted"),
            (shutdown, "server was stopped"),
        ):
            lease, wait = await host.enqueue(caller, words, forked_from=parent.id)
            await host.database.run(operations.insert, parent if later is shutdown else lease.sandbox, later)
            with pytest.raises(CapacityUnavailable, match=words):
                await wait
        await host.wait_for(lambda: not any(each._wanted for each in host.queues))
        host.failure = CapacityUnavailable("the server is being stopped", reason=STOPPING)
        with pytest.raises(CapacityUnavailable, match=r"^the server is being stopped"):
            await host.admit(await host.lease(caller), "late")
        host.failure = None
        monkeypatch.setattr(limits, "MAX_QUEUED_STARTS", 1)
        _, kept = await host.enqueue(caller, "kept", through=(through := host.queues[0]))
        with pytest.raises(CapacityUnavailable, match="1 of the organization's sandboxes already wait"):
            await host.admit(await host.lease(caller), "excess", through=through)
        _, others = await host.enqueue(await host.database.run(new_caller), "other", through=through)
        host.free = 2
        await asyncio.gather(kept, others)

    scenario(check)


def test_a_call_is_told_that_its_sandbox_waits_and_then_why_it_did_not_start(scenario, monkeypatch):
    async def check(host, caller):
        lease, _ = await host.enqueue(caller, "wake")
        restoring = replace(lease.sandbox, state=State.RESTORING)
        notifications = Notifications(host.database)
        guests = GuestService(host.database, None, None, notifications, Mock())
        with monkeypatch.context() as brief:
            brief.setattr(limits, "DEFAULT_WAIT_S", 1)
            brief.setattr(limits, "MAX_E2B_QUEUE_S", 1)
            with pytest.raises(NotReady, match="waiting for room") as raised:
                await guests.wake_on_use(restoring, ActivitySource.ACCESS)
        assert raised.value.details["reason"] == QUEUED
        monkeypatch.setattr(limits, "DEFAULT_WAIT_S", WAIT_TIMEOUT_S)
        monkeypatch.setattr(limits, "MAX_E2B_QUEUE_S", WAIT_TIMEOUT_S)
        call = host.tasks.start(guests.wake_on_use(restoring, ActivitySource.ACCESS), "call")
        await host.wait_for(lambda: notifications._subscriptions)
        failure = CapacityUnavailable("there was no room")
        await host.database.run(leases.finish, lease, State.SUSPENDED, Outcome(), failure)
        notifications.publish(restoring.id)
        with pytest.raises(Conflict, match="could not be woken: there was no room"):
            await call

    scenario(check)
