import asyncio
import itertools
import shutil

import asyncpg
import pytest

from space.control.db import api_keys, lineage, sandboxes, templates
from space.control.db.database import Database
from space.control.db.schema import MIGRATIONS_DIR, migrate
from space.control.records.callers import Caller, PageRequest
from space.control.records.encryption import EVERYONE
from space.control.records.sandboxes import SandboxFilter
from space.model.errors import HostError
from space.model.idle import IdlePolicy
from space.model.ids import uuid7
from tests.harness.postgres import PASSWORD, external_database
from tests.harness.rows import new_caller, new_sandbox


@pytest.fixture
def url():
    with external_database() as made:
        yield made


def with_database(url, work):
    async def opened():
        async with Database.open(url) as database:
            await work(database)
            async with database.connection() as connection:
                return await connection.fetchval("SELECT max(version) FROM migrations")

    return asyncio.run(opened())


def test_migrations_are_numbered_without_a_gap_or_a_repeat():
    numbers = [int(path.name.partition("_")[0]) for path in sorted(MIGRATIONS_DIR.glob("*.sql"))]
    assert numbers == list(range(1, len(numbers) + 1))


def test_migrations_run_once_and_all_or_nothing(url, tmp_path):
    current = with_database(url, lambda database: asyncio.gather(*(migrate(database) for _ in range(4))))
    later = shutil.copytree(MIGRATIONS_DIR, tmp_path / "later")
    (later / "9001_good.sql").write_text("CREATE TABLE added ()")
    (later / "9002_bad.sql").write_text("SELECT 1 / 0")
    with pytest.raises(asyncpg.DivisionByZeroError):
        with_database(url, lambda database: migrate(database, later))
    assert with_database(url, migrate) == current

    (later / "9002_bad.sql").unlink()
    assert with_database(url, lambda database: migrate(database, later)) == 9001
    with pytest.raises(HostError, match="from a later release"):
        with_database(url, migrate)


def test_a_page_of_a_list_reads_only_its_own_rows(url):
    copy = """
        INSERT INTO sandboxes
        SELECT (jsonb_populate_record(first, jsonb_build_object('id', id || lpad(number::text, 4, '0')))).*
        FROM sandboxes AS first, generate_series(1, 3000) AS number ORDER BY random()
    """
    read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'sandboxes'"
    lists = {sandboxes.list_page: SandboxFilter(), sandboxes.list_page_for_e2b: SandboxFilter(["running"])}

    async def check(database):
        await migrate(database)
        async with database.transaction() as connection:
            await new_sandbox(connection, owner := await new_caller(connection))
            await connection.execute(f"{copy}; ANALYZE sandboxes")
            for (function, wanted), plan in itertools.product(lists.items(), ("custom", "generic")):
                await connection.execute(f"SET plan_cache_mode = force_{plan}_plan")
                before = await connection.fetchval(read)
                page = await function(connection, owner, PageRequest(100), wanted)
                assert len(page) == 100
                assert await connection.fetchval(read) - before < 200, (function, plan)

    with_database(url, check)


def test_a_database_from_before_snapshots_opens_whole(url, tmp_path):
    for path in MIGRATIONS_DIR.glob("000[12]_*"):
        shutil.copy(path, tmp_path)
    key = "spk_" + "0" * 64

    async def upgrade(database):
        await migrate(database, tmp_path)
        async with database.connection() as connection:
            await connection.execute(
                f"""
                INSERT INTO organizations VALUES ('{EVERYONE}', 'ours');
                INSERT INTO projects VALUES ('{EVERYONE}', '{EVERYONE}', 'ours');
                INSERT INTO api_keys VALUES ('{EVERYONE}', '{EVERYONE}', 'ours', sha256('{key}'));
                INSERT INTO templates
                VALUES ('d', '{{"version": 1, "architecture": "a", "rootfs": "r", "min_disk_mib": 1}}');
                INSERT INTO template_names VALUES ('base', 'd');
                INSERT INTO template_tags VALUES ('base', 'latest', 'd');
                INSERT INTO sandboxes VALUES (
                    'sbx', '{EVERYONE}', '{EVERYONE}', 'kept', 'base', 'd', 'r', 'hardware-vm',
                    'e', '{{}}', 1, 1, 1,
                    '{{}}', '{{}}', 300, 'running', 'running', NULL, 1
                );
                """
            )
        await migrate(database)
        async with database.connection() as connection:
            sandbox = await sandboxes.get(connection, Caller(EVERYONE, EVERYONE), "sbx")
            assert (sandbox.name, sandbox.idle_policy) == ("kept", IdlePolicy.after(300))
            assert (sandbox.node, await connection.fetchval("SELECT sandbox_id FROM usage_spans")) == (
                "local",
                "sbx",
            )
            caller = await api_keys.authenticate(connection, key)
            assert (caller.role, caller.is_operator) == ("admin", False)
            assert (await templates.resolve(connection, "base", uuid7()))[0] == "d"

    assert with_database(url, upgrade) > 2


def test_an_upgrade_finds_families_in_the_operations(url, tmp_path):
    for path in MIGRATIONS_DIR.glob("000[1-7]_*"):
        shutil.copy(path, tmp_path)

    async def upgrade(database):
        await migrate(database, tmp_path)
        async with database.connection() as connection:
            await connection.execute(
                f"""
                ALTER TABLE operations DROP CONSTRAINT operations_sandbox_id_fkey;
                INSERT INTO operations (id, sandbox_id, arguments, organization_id, kind, state)
                SELECT name, name, arguments::jsonb, '{EVERYONE}', 'create_sandbox', 'succeeded' FROM (VALUES
                    ('a', '{{}}'), ('b', '{{"forked_from": "a"}}'), ('c', '{{"forked_from": "b"}}')
                ) AS given (name, arguments)
                """
            )
        await migrate(database)
        async with database.connection() as connection:
            found = [
                (each.sandbox_id, each.parent_id)
                for each in await lineage.list_page(connection, "c", PageRequest(9))
            ]
        assert found == [("a", None), ("b", "a"), ("c", "b")]

    with_database(url, upgrade)


@pytest.mark.exhaustive
def test_a_server_can_use_an_external_database(url, own_server):
    own_server.may_log_tracebacks = True
    own_server.configure(database_url=url.replace(PASSWORD, f"{PASSWORD}x"))
    refused = own_server.cli("up", "--detach", check=False)
    assert "password authentication failed" in refused.stderr

    own_server.configure(database_url=url)
    own_server.up()
    assert own_server.client.create().run("echo hi").stdout == "hi\n"
    assert not own_server.installation.database_dir.exists()
    assert PASSWORD not in refused.stderr + own_server.logs()
    own_server.down()
    own_server.up()
    assert [info.state for info in own_server.client.list()] == ["suspended"]
    own_server.down()
