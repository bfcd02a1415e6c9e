"""What a create commits, and when that is durable. The service and the reconciler are real."""

import asyncio
from types import SimpleNamespace

import pytest

from space.control.db import creates, templates
from space.control.db.database import Database
from space.control.db.schema import migrate
from space.control.notifications import Notifications
from space.control.reconciler.loop import Reconciler
from space.control.records.callers import IdempotencyKey
from space.control.records.leases import Outcome
from space.control.services import sandboxes
from space.control.services.sandboxes import SandboxRequest, SandboxService
from space.model.errors import ServiceUnavailable
from space.model.runtimes import Isolation, RuntimeInfo
from space.model.template import Manifest
from space.tasks import Tasks
from tests.harness.postgres import postgres
from tests.harness.rows import DIGEST, new_caller, new_keyring

NEVER_S = 3600


class Controller:
    def __init__(self, database, connection, caller, tasks):
        self.connection, self._caller = connection, caller
        self.may_start, self.has_begun, self.is_observed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        fleet = SimpleNamespace(
            single_node="local",
            choose_runtime=lambda *_: RuntimeInfo("gvisor", Isolation.USERSPACE_KERNEL, ""),
            on_change=lambda _: self.is_observed.set(),
        )
        notifications = Notifications(database)
        reconciler = Reconciler(database, fleet, SimpleNamespace(execute=self._start), notifications, tasks)
        self._service = SandboxService(database, fleet, reconciler, notifications, None, {})

    async def create(self, *, caller_waits=True):
        caller, request = self._caller, SandboxRequest("base", caller_waits=caller_waits)
        key = IdempotencyKey(caller.organization_id, caller.project_id, "route", "key", DIGEST)
        return (await self._service.create(caller, request, key=key))[0]

    async def at_commit(self, statement):
        """Runs the statement as part of each commit that writes an operation."""
        await self.connection.execute(
            f"""
            CREATE OR REPLACE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN {statement}; RETURN NULL; END $$
            """
        )

    async def commits(self):
        """Whether each of them waited for the disk."""
        return [row[0] for row in await self.connection.fetch("SELECT waited FROM commits ORDER BY lsn")]

    async def is_on_disk(self):
        return await self.connection.fetchval("SELECT min(lsn) <= pg_current_wal_flush_lsn() FROM commits")

    async def _start(self, _lease):
        self.has_begun.set()
        await self.may_start.wait()
        return Outcome()


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs `work(controller)`, for a new organization."""
    keyring_file = new_keyring(tmp_path_factory.mktemp("keys"))

    async def opened(work):
        async with Database.open(server.url, keyring_file) as database, database.connection() as connection:
            await migrate(database)
            await templates.register(
                connection, {"base:latest": DIGEST}, {DIGEST: Manifest(1, "", DIGEST, 1)}
            )
            controller = Controller(database, connection, await new_caller(connection), tasks := Tasks())
            await controller.at_commit(
                "INSERT INTO commits VALUES "
                "(pg_current_wal_insert_lsn(), current_setting('synchronous_commit') = 'on')"
            )
            await connection.execute(
                """
                DROP TABLE IF EXISTS commits; CREATE TABLE commits (lsn pg_lsn, waited boolean);
                DROP TRIGGER IF EXISTS at_commit ON operations;
                CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT OR UPDATE ON operations
                DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION at_commit()
                """
            )
            try:
                await work(controller)
            finally:
                await tasks.aclose()

    # So that the log reaches the disk when a commit asks for that, and seldom otherwise.
    with postgres("-c wal_writer_delay=10s -c wal_writer_flush_after=1GB -c fsync=off") as server:
        yield lambda work: asyncio.run(opened(work))


def test_a_quick_create_waits_for_the_disk_once(run, monkeypatch):
    monkeypatch.setattr(sandboxes, "_FLUSH_AFTER_S", NEVER_S)

    async def work(controller):
        controller.may_start.set()
        assert (await controller.create()).state == "succeeded"
        assert await controller.commits() == [False, True]
        assert await controller.is_on_disk()

    run(work)


@pytest.mark.parametrize(("caller_waits", "commits"), [(True, [False, True]), (False, [True])])
def test_an_unfinished_create_is_durable_when_it_is_acknowledged(run, caller_waits, commits):
    async def work(controller):
        assert (await controller.create(caller_waits=caller_waits)).state == "running"
        assert await controller.commits() == commits
        assert await controller.is_on_disk()

    run(work)


def test_a_repeat_makes_the_first_request_durable(run, monkeypatch):
    monkeypatch.setattr(sandboxes, "_FLUSH_AFTER_S", NEVER_S)

    async def work(controller):
        async with asyncio.TaskGroup() as tasks:
            first = tasks.create_task(controller.create())
            await controller.has_begun.wait()
            repeat = await controller.create()
            assert await controller.is_on_disk()
            controller.may_start.set()
        assert first.result().id == repeat.id

    run(work)


def test_a_create_that_the_database_lost_is_not_acknowledged_and_its_node_is_checked(run):
    async def work(controller):
        await controller.at_commit("DELETE FROM sandboxes WHERE id = NEW.sandbox_id")
        with pytest.raises(ServiceUnavailable, match="before it had stored"):
            await controller.create()
        assert not controller.is_observed.is_set()
        controller.may_start.set()
        await controller.is_observed.wait()

    run(work)


def test_a_short_outage_does_not_refuse_a_create_that_is_on_record(run, monkeypatch):
    flush = creates.flush

    async def fail_once(*_):
        monkeypatch.setattr(creates, "flush", flush)
        raise ConnectionResetError

    monkeypatch.setattr(creates, "flush", fail_once)

    async def work(controller):
        assert (await controller.create()).state == "running"
        assert await controller.commits() == [False, True]

    run(work)
