"""Builds that wait for their turn in two API servers, on a real database."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from space.builds.log import BuildLog
from space.builds.turns import BuildTurns
from space.control.db import build_logs, builds
from space.control.db.database import Database
from space.control.db.schema import migrate
from space.control.notifications import Notifications
from space.control.services.builds import BuildService
from space.model import limits
from space.model.errors import CapacityUnavailable, Conflict, OperationFailed
from space.model.ids import IdKind
from space.tasks import Tasks
from tests.harness.postgres import external_database
from tests.harness.rows import new_caller, new_keyring
from tests.harness.waiting import until


class Servers:
    def __init__(self, database, tasks):
        self.database, self.service = database, BuildService(database, Notifications(database), None)
        self._tasks = tasks
        self._turns = [BuildTurns(self.service, tasks) for _ in range(2)]

    async def add(self, caller, template="own:latest", is_stock=False):
        """Returns the build's id and its wait, which is in the other server than the previous one's."""
        async with self.database.transaction() as connection:
            owner = caller.organization_id
            build = await builds.insert(connection, owner, IdKind.BUILD.new(), template, is_stock)
        self._turns.reverse()
        waiting = self._turns[0].wait(owner, build.id, BuildLog(self.service, build.id))
        return build.id, self._tasks.start(waiting, "wait")

    async def first_line(self, build_id):
        return (await until(lambda: self.database.run(build_logs.list_entries, build_id, 0)))[0][1]


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    @asynccontextmanager
    async def running():
        async with asyncio.timeout(120), Database.open(url, keyring) as database:
            await migrate(database)
            try:
                yield Servers(database, tasks := Tasks()), await database.run(new_caller)
            finally:
                await tasks.aclose()

    keyring = new_keyring(tmp_path_factory.mktemp("keys"))
    with external_database() as url:
        yield running


@pytest.fixture(autouse=True)
def one_at_once(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUILDS_AT_ONCE", 1)


def test_builds_take_turns_in_order_and_hold_up_only_their_own_kind_and_organization(servers):
    async def check():
        async with servers() as (both, caller):
            ids, waits = zip(*[await both.add(caller) for _ in range(4)], strict=True)
            await waits[0]
            for ahead in (1, 2, 3):
                assert f"Waiting for {ahead} of" in await both.first_line(ids[ahead])
            await (await both.add(await both.database.run(new_caller)))[1]
            await (await both.add(caller, "docker.io/a/b:1"))[1]
            await (await both.add(caller, "python", is_stock=True))[1]
            await both.service.cancel(caller, ids[1])
            with pytest.raises(Conflict, match="canceled"):
                await waits[1]
            assert not waits[2].done()
            await both.service.fail(ids[0], OperationFailed("over"))
            await waits[2]
            assert not waits[3].done()
            await both.service.fail(ids[2], OperationFailed("over"))
            await waits[3]

    asyncio.run(check())


def test_a_waiting_build_is_not_taken_for_abandoned_and_its_wait_is_bounded(servers, monkeypatch):
    async def check():
        async with servers() as (both, caller):
            await (await both.add(caller))[1]
            build_id, _ = await both.add(caller)
            await both.first_line(build_id)
            async with both.database.connection() as connection:
                await connection.execute("UPDATE builds SET alive_at = '2000-01-01'")
                query = "SELECT alive_at > '2001-01-01' FROM builds WHERE id = $1"
                await until(lambda: connection.fetchval(query, build_id))
            monkeypatch.setattr(limits, "MAX_BUILD_WAIT_S", 0.1)
            with pytest.raises(CapacityUnavailable, match="earlier builds"):
                await (await both.add(caller))[1]

    asyncio.run(check())
