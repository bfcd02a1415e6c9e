"""The counters behind quotas, against the sums that they stand for."""

import asyncio
import itertools
import random
from contextlib import suppress

import pytest

from space.control.db import creates, leases, operations, quotas, sandboxes, snapshots, templates, volumes
from space.control.db.database import Database
from space.control.db.schema import migrate
from space.control.records.leases import Outcome
from space.control.records.operations import NewOperation
from space.control.records.sandboxes import NewSandboxRecord, SandboxConfig
from space.model.errors import SpaceError
from space.model.ids import IdKind
from space.model.lifecycle import TRANSITIONS, WITHOUT_MACHINE, OperationKind, State
from space.model.runtimes import Isolation
from space.model.template import Manifest
from space.model.tenancy import Quota
from space.rpc.worker.messages import StoredSnapshot
from tests.harness.postgres import postgres
from tests.harness.rows import DIGEST, new_caller, new_keyring, new_sandbox

SUMS = """
    WITH owned AS (
        SELECT vcpu, memory_mib, disk_mib, state <> ALL ($2) OR frozen_from IS NOT NULL OR EXISTS (
            SELECT FROM operations
            WHERE sandbox_id = sandboxes.id AND completed_at IS NULL AND kind = ANY ($3)
        ) AS is_live
        FROM sandboxes WHERE organization_id = $1 AND state <> 'deleted'
    ), stored AS (
        SELECT disk_mib AS mib FROM owned
        UNION ALL SELECT size_mib FROM volumes WHERE organization_id = $1 AND name IS NOT NULL
        UNION ALL SELECT coalesce(ceil(size_bytes / 1048576.0), memory_mib + disk_mib) FROM snapshots
        WHERE organization_id = $1 AND name IS NOT NULL AND state <> 'deleted'
        UNION ALL SELECT min_disk_mib FROM templates
        WHERE digest IN (SELECT digest FROM template_names WHERE organization_id = $1)
    )
    SELECT count(*) AS sandboxes, sum(vcpu) FILTER (WHERE is_live) AS vcpu,
        sum(memory_mib) FILTER (WHERE is_live) AS memory_mib, (SELECT sum(mib) FROM stored) AS storage_mib
    FROM owned
"""
STARTING = [kind for kind, transition in TRANSITIONS.items() if transition.target == State.RUNNING]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs `work(database)`."""
    keyring_file = new_keyring(tmp_path_factory.mktemp("keys"))

    async def opened(work):
        async with Database.open(server.url, keyring_file) as database:
            await migrate(database)
            await work(database)

    with postgres("-c fsync=off -c jit=off") as server:
        yield lambda work: asyncio.run(opened(work))


async def new_owner(connection):
    """It has one sandbox, and quotas that it never reaches."""
    await new_sandbox(connection, owner := await new_caller(connection))
    query = "UPDATE organizations SET quotas = $2 WHERE id = $1"
    await connection.execute(query, owner.organization_id, dict.fromkeys(Quota, 2**40))
    return owner


async def checked_usage(connection, owner):
    sums = await connection.fetchrow(SUMS, owner.organization_id, WITHOUT_MACHINE, STARTING)
    usage = await quotas.get_usage(connection, owner.organization_id)
    assert usage == {quota: sums[quota] or 0 for quota in Quota}
    return usage


async def name_template(connection, owner, name, number):
    manifest = Manifest(1, "x86_64", DIGEST, 100 + number)
    await templates.upsert_tag(connection, owner.organization_id, name, "latest", f"d{number}", manifest)


class Steps:
    """Each public method is a change that Space makes to an organization's rows."""

    def __init__(self, connection, owner, chance):
        self._connection, self._owner, self._chance = connection, owner, chance

    async def create(self):
        vcpu, memory_mib, disk_mib = (self._chance.randint(1, 999) for _ in range(3))
        isolation = Isolation.USERSPACE_KERNEL
        config = SandboxConfig(
            "base", DIGEST, "gvisor", isolation, "", {}, vcpu, memory_mib, disk_mib, {}, [], []
        )
        new, create = NewSandboxRecord(self._owner, config), NewOperation(OperationKind.CREATE)
        await creates.insert(self._connection, IdKind.SANDBOX.new(), new, create, "local")

    async def request(self):
        kind = self._chance.choice([kind for kind in OperationKind if kind is not OperationKind.CREATE])
        name = str(self._chance.random()) if kind is OperationKind.CHECKPOINT else None
        if sandbox := await sandboxes.find(self._connection, await self._pick("sandboxes")):
            await operations.enqueue(self._connection, sandbox, NewOperation(kind, snapshot_name=name))

    async def carry_out(self):
        connection = self._connection
        sandbox_id = await self._pick("operations", "completed_at IS NULL", "sandbox_id")
        if not (operation := await leases.find_next_operation(connection, sandbox_id)):
            return
        lease = await leases.claim(connection, operation)
        await checked_usage(connection, self._owner)
        state, error = TRANSITIONS[lease.kind].target, None
        if lease.from_state not in TRANSITIONS[lease.kind].during:
            state, error = None, SpaceError("an earlier operation failed")
        elif self._chance.random() < 0.2:
            state, error = (
                State.FAILED if lease.kind is OperationKind.CREATE else None,
                SpaceError("it failed"),
            )
        elif operation.snapshot_id:
            stored = StoredSnapshot(DIGEST, self._chance.choice([0, 2**20, 2**20 + 1, 2**33 - 1]))
            await snapshots.mark_ready(connection, operation.snapshot_id, lease.sandbox, stored)
        await leases.finish(connection, lease, state, Outcome(), error)

    async def lose_machine(self):
        change = self._chance.choice(["state = 'failed'", "state = 'stopped', frozen_from = state"])
        await self._change("sandboxes", change, "state IN ('running', 'paused')")

    async def regain_node(self):
        state = self._chance.choice(["frozen_from", "'stopped'"])
        await self._change("sandboxes", f"state = {state}, frozen_from = NULL", "frozen_from IS NOT NULL")

    async def adopt_template(self):
        await self._change("sandboxes", "disk_mib = disk_mib + 7")

    async def delete_snapshot(self):
        await snapshots.delete(
            self._connection, self._owner, await self._pick("snapshots", "name IS NOT NULL")
        )

    async def add_volume(self):
        name, size_mib = str(self._chance.random()), self._chance.randint(1, 999)
        await volumes.insert(self._connection, self._owner, IdKind.VOLUME.new(), name, size_mib)

    async def change_volume(self):
        await self._change("volumes", self._chance.choice(["size_mib = size_mib + 3", "name = NULL"]))

    async def add_template(self):
        await name_template(
            self._connection, self._owner, self._chance.choice("abc"), self._chance.randrange(3)
        )

    async def delete_template(self):
        await templates.delete(self._connection, self._owner.organization_id, self._chance.choice("abc"))

    async def collect_garbage(self):
        await snapshots.mark_garbage(self._connection)
        table = self._chance.choice(["sandboxes", "snapshots", "volumes"])
        await self._connection.execute(f"DELETE FROM {table} WHERE id = $1", await self._pick(table))

    async def enforce(self):
        await quotas.enforce(self._connection, self._owner.organization_id, *Quota)

    async def _pick(self, table, condition="true", column="id"):
        query = (
            f"SELECT {column} FROM {table} WHERE organization_id = $1 AND {condition} ORDER BY created_at, id"
        )
        rows = await self._connection.fetch(query, self._owner.organization_id)
        return self._chance.choice(rows)[0] if rows else ""

    async def _change(self, table, change, condition="true"):
        chosen = await self._pick(table, condition)
        await self._connection.execute(f"UPDATE {table} SET {change} WHERE id = $1", chosen)


@pytest.mark.parametrize("seed", range(2))
def test_the_counters_equal_the_sums_after_any_changes(run, seed):
    chance = random.Random(seed)
    names = [name for name in vars(Steps) if not name.startswith("_")] + ["request", "carry_out"] * 5

    async def work(database):
        async with database.connection() as connection:
            owners = [await new_owner(connection) for _ in range(2)]
            for _ in range(300):
                steps = Steps(connection, owner := chance.choice(owners), chance)
                with suppress(SpaceError):
                    async with connection.transaction():
                        for name in chance.choices(names, k=chance.randint(1, 3)):
                            await getattr(steps, name)()
                        await checked_usage(connection, owner)
                        if chance.random() < 0.1:
                            raise SpaceError("roll back")
                for each in owners:
                    await checked_usage(connection, each)

    run(work)


def test_no_transaction_waits_for_the_counters_of_another(run):
    """One task drives all of them, so a wait would never end."""

    async def work(database):
        owner = await database.run(new_owner)
        await database.run(name_template, owner, "old", 0)
        for _ in range(3):
            async with database.transaction() as first, database.transaction() as second:
                await second.execute("SET LOCAL lock_timeout = '20s'")
                for connection in (first, second):
                    await new_sandbox(connection, owner)
                await name_template(first, owner, "new", 1)
                await templates.delete(second, owner.organization_id, "old")
                await quotas.enforce(first, owner.organization_id, *Quota)  # It still sees both templates.
                await checked_usage(second, owner)
            assert (usage := await database.run(checked_usage, owner))[Quota.STORAGE] == 101 + usage[
                "sandboxes"
            ]
            await database.run(name_template, owner, "old", 0)
        async with database.connection() as connection:
            query = "SELECT count(*) FROM quota_usage WHERE organization_id = $1"
            assert await connection.fetchval(query, owner.organization_id) == 2

    run(work)


def test_a_quota_check_reads_none_of_the_rows_that_it_counts(run):
    read = """
        SELECT sum(seq_tup_read + idx_tup_fetch) FROM pg_stat_xact_user_tables
        WHERE relname IN ('sandboxes', 'operations', 'snapshots', 'volumes', 'templates', 'template_names')
    """

    async def work(database):
        async with database.transaction() as connection:
            owner = await new_owner(connection)
            sandbox = await new_sandbox(connection, owner)
            await snapshots.insert(connection, sandbox, OperationKind.CHECKPOINT, "named")
            await volumes.insert(connection, owner, IdKind.VOLUME.new(), "named", 1)
            await operations.insert(connection, sandbox, NewOperation(OperationKind.WAKE))
            for table in ("sandboxes", "snapshots", "volumes"):
                await connection.execute(
                    f"""
                    INSERT INTO {table} SELECT (jsonb_populate_record(
                        first, jsonb_build_object('id', id || number, 'name', number::text)
                    )).*
                    FROM {table} AS first, generate_series(1, 500) AS number
                    WHERE id = (SELECT min(id) FROM {table} WHERE organization_id = $1)
                    """,
                    owner.organization_id,
                )
            await connection.execute(
                f"""
                INSERT INTO templates (digest, manifest, min_disk_mib)
                SELECT 'many' || number, '{{}}', 1 FROM generate_series(1, 500) AS number;
                INSERT INTO template_names
                SELECT digest, digest, '{owner.organization_id}' FROM templates WHERE digest LIKE 'many%';
                INSERT INTO operations (id, organization_id, sandbox_id, kind, state, completed_at)
                SELECT id, organization_id, id, 'wake_sandbox', 'succeeded', now() FROM sandboxes;
                ANALYZE
                """
            )
            await quotas.enforce(connection, owner.organization_id, *Quota)
            for plan, _ in itertools.product(("custom", "generic"), range(2)):
                await connection.execute(f"SET LOCAL plan_cache_mode = force_{plan}_plan")
                await new_sandbox(connection, owner)
                before = await connection.fetchval(read)
                await quotas.enforce(connection, owner.organization_id, *Quota)
                assert await connection.fetchval(read) - before < 50, plan
            assert (await checked_usage(connection, owner))[Quota.SANDBOXES] == 506

    run(work)
