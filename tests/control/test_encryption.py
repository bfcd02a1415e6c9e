"""Users' variables in the database: encrypted as they are written, after an upgrade and after a rotation."""

import asyncio
import dataclasses
import json
import shutil
from datetime import UTC, datetime

import pytest

from space import credential, policy
from space.control.db import (
    build_logs,
    builds,
    encryption,
    idempotency,
    sandboxes,
    saved_commands,
    sessions,
    snapshots,
    templates,
)
from space.control.db.database import Database
from space.control.db.schema import MIGRATIONS_DIR, migrate
from space.control.keyring import Keyring
from space.control.records import encryption as fields
from space.control.records.callers import IdempotencyKey
from space.control.records.encryption import EVERYONE
from space.model import limits
from space.model.digests import digest_of
from space.model.errors import IdempotencyConflict, KeyMissing
from space.model.ids import IdKind, uuid7
from space.model.lifecycle import OperationKind
from space.model.template import Manifest, StartCommand
from space.rpc.agent.client import CommandSpec
from space.rpc.agent.history import CommandReport, HistoryQuery, OutputPiece
from space.rpc.agent.replies import CommandEntry
from tests.harness.postgres import external_database
from tests.harness.rows import DIGEST, new_caller, new_keyring, new_sandbox

ENV = {"TOKEN": "hunter2"}
MANIFEST = Manifest(1, "x86_64", DIGEST, 7, env=ENV, start=StartCommand(["env", "TOKEN=hunter2"]))
LOG = "ENV TOKEN=hunter2\nsecond\n"
POLICY = policy(credentials=[credential("token", "a.test", header="X-Own")])
STORED_COMMAND = {"argv": ["true"], "env": ENV, "cwd": None, "user": "root", "timeout_s": None}
REQUEST = digest_of(ENV)


@pytest.fixture(scope="module")
def url():
    with external_database() as made:
        yield made


@pytest.fixture
def keyring_file(tmp_path):
    return new_keyring(tmp_path)


@pytest.fixture
def run(url, keyring_file):
    """On an empty database."""

    async def opened(work):
        async with Database.open(url, keyring_file) as database, database.connection() as connection:
            await connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
            await work(database, connection)

    return lambda work: asyncio.run(opened(work))


async def dump(connection):
    tables = await connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    return str([await connection.fetch(f"SELECT t::text FROM {table} t") for (table,) in tables])


async def fill(connection):
    owner = (caller := await new_caller(connection)).organization_id
    sandbox = await new_sandbox(connection, caller, ENV)
    await snapshots.insert(connection, sandbox, OperationKind.CHECKPOINT, "named")
    key = IdempotencyKey(owner, caller.project_id, "route", "key", REQUEST)
    command = CommandSpec(["true"], ENV, None, "root", None)
    await sessions.insert(connection, sandbox, IdKind.SESSION, key, command=command)
    await templates.register(connection, {"mine:latest": "d"}, {"d": MANIFEST}, owner)
    await builds.insert(connection, owner, "build", "mine:latest", False)
    await build_logs.append(connection, "build", 1, LOG)
    return sandbox


async def assert_opens_and_is_hidden(database, connection, sandbox):
    stored = await dump(connection)
    assert "mine" in stored
    assert "hunter2" not in stored
    assert REQUEST not in stored
    owner, keyring = sandbox.organization_id, database.keyring()
    assert (await sandboxes.get(connection, sandbox.owner, sandbox.id)).variables(keyring) == ENV
    assert fields.ENV.decrypt(keyring, owner, await connection.fetchval("SELECT env FROM snapshots")) == ENV
    key = IdempotencyKey(owner, sandbox.project_id, "route", "key", REQUEST)
    session_id = await idempotency.claim(connection, key, "new")
    assert (await sessions.get(connection, sandbox, session_id)).command.env == ENV
    with pytest.raises(IdempotencyConflict):
        await idempotency.claim(connection, dataclasses.replace(key, request_digest=digest_of({})), "new")
    assert await templates.resolve(connection, "mine", owner) == ("d", MANIFEST)
    assert await connection.fetchval("SELECT min_disk_mib FROM templates WHERE digest = 'd'") == 7
    assert await build_logs.list_entries(connection, "build", 0) == [(1, LOG)]
    assert [line for _, line in await build_logs.list_lines(connection, "build", 1, 5)] == ["second"]


def test_variables_are_encrypted_and_a_rotation_leaves_none_under_the_old_key(run, keyring_file):
    async def work(database, connection):
        await migrate(database)
        sandbox = await fill(connection)
        await assert_opens_and_is_hidden(database, connection, sandbox)
        old = database.keyring()
        keyring_file.write_bytes(old.with_new_key().encode())
        await assert_opens_and_is_hidden(database, connection, sandbox)
        assert old.current in await dump(connection)
        assert await encryption.reencrypt_rows(database) == 0
        assert old.current not in await dump(connection)
        await assert_opens_and_is_hidden(database, connection, sandbox)

    run(work)


def test_a_saved_history_is_bounded_encrypted_and_rotated(run, keyring_file, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SAVED_COMMANDS", 2)
    ids, output = sorted(IdKind.SESSION.new() for _ in range(3)), [OutputPiece("stderr", 0, b"hunter2\0\xff")]

    def report(process_id):
        flags = dict.fromkeys(("has_terminal", "is_inherited"), False)
        entry = CommandEntry(
            type="command",
            process_id=process_id,
            pid=7,
            command=["echo", "hunter2\0"],
            cwd="/",
            user="root",
            exit=None,
            started_at=1.0,
            output_bytes=9,
            is_output_complete=process_id != ids[0],
            **flags,
        )
        return CommandReport(entry, output)

    async def work(database, connection):
        await migrate(database)
        sandbox = await new_sandbox(connection, await new_caller(connection), {})
        await saved_commands.save(connection, sandbox, list(map(report, ids)), datetime.now(UTC))
        old = database.keyring()
        keyring_file.write_bytes(old.with_new_key().encode())
        assert await encryption.reencrypt_rows(database) == 0
        stored = await dump(connection)
        assert not [text for text in (old.current, "hunter2", "aHVudGVy") if text in stored]
        listed = await saved_commands.list_page(connection, sandbox, HistoryQuery(9), are_frozen=True)
        # The oldest stays, since it can still print.
        assert [each.entry for each in listed] == [report(ids[2]).entry, report(ids[0]).entry]
        assert (await saved_commands.find(connection, sandbox, ids[0], are_frozen=True)).output == output

    run(work)


def test_an_upgrade_encrypts_the_rows_that_it_finds(run, tmp_path, monkeypatch):
    monkeypatch.setattr(encryption, "_ROWS_AT_A_TIME", 1)
    for path in MIGRATIONS_DIR.glob("000*"):
        shutil.copy(path, tmp_path)
    nil = f"'{EVERYONE}'"

    async def work(database, connection):
        await migrate(database, tmp_path)
        await connection.execute("INSERT INTO templates VALUES ('d', $1)", dataclasses.asdict(MANIFEST))
        owner = await connection.fetchval(
            "INSERT INTO organizations VALUES (gen_random_uuid(), 'o') RETURNING id"
        )
        await connection.execute(
            f"""
            INSERT INTO projects VALUES ({nil}, '{owner}', 'default');
            INSERT INTO template_names VALUES ('mine', 'd', '{owner}');
            INSERT INTO template_tags VALUES ('mine', 'latest', 'd', '{owner}');
            INSERT INTO sandboxes SELECT
                id, '{owner}', {nil}, NULL, 'mine', 'd', 'r', 'hardware-vm', 'e', '{{}}', 1, 1, 1,
                '{{"TOKEN": "hunter2"}}', '{{}}', 'running', 'running', NULL, 1
            FROM unnest(ARRAY['first', 'second']) AS id;
            UPDATE sandboxes SET network_policy = '{json.dumps(POLICY)}';
            INSERT INTO secrets (id, organization_id, name, key_id, sealed)
            SELECT gen_random_uuid(), '{owner}', name, '', '' FROM unnest(ARRAY['token', 'unused']) AS name;
            INSERT INTO snapshots VALUES (
                'snap', '{owner}', 'first', 'checkpoint', 'named', 'ready', 'mine', 'd', 'r',
                'hardware-vm', 'e',
                '{{}}', 1, 1, 1, '{{"TOKEN": "hunter2"}}'
            );
            INSERT INTO sessions VALUES ('proc_1', 'first', 'pending', '{json.dumps(STORED_COMMAND)}');
            INSERT INTO idempotency_keys
            VALUES ('{owner}', 'route', 'key', '{REQUEST}', 'proc_1', 'infinity');
            INSERT INTO builds VALUES ('build', '{owner}', 'mine:latest', false, 'succeeded');
            INSERT INTO build_logs VALUES ('build', 1, '{LOG}');
            """
        )
        await migrate(database)
        bound = await connection.fetch("SELECT hosts, headers FROM secrets ORDER BY name")
        assert list(map(tuple, bound)) == [(["a.test"], ["x-own"]), ([], [])]
        sandbox = await sandboxes.find(connection, "first")
        assert sandbox.variables(database.keyring()) == ENV
        assert await build_logs.list_entries(connection, "build", 0) == [(1, LOG)]
        assert await encryption.reencrypt_rows(database) == 0
        await idempotency.sign_plain_digests(connection)
        await assert_opens_and_is_hidden(database, connection, sandbox)

    run(work)


def test_a_lost_key_is_named_and_destroys_nothing(run, keyring_file):
    async def work(database, connection):
        await migrate(database)
        sandbox, lost = await fill(connection), database.keyring()
        await templates.register(connection, {"base:latest": "b"}, {"b": Manifest(1, "x86_64", DIGEST, 1)})
        await templates.add_tag(connection, sandbox.organization_id, "alias:latest", "b")
        keyring_file.write_bytes(Keyring().with_new_key().encode())
        with pytest.raises(KeyMissing, match=f"key {lost.current}, which is not in the server's keyring"):
            sandbox.variables(database.keyring())
        assert (await templates.resolve(connection, "base"))[0] == "b"
        listed = await templates.list_variants(connection, sandbox.organization_id, limit=9)
        assert [variant.name for variant in listed] == ["alias", "base", "mine"]
        assert await encryption.reencrypt_rows(database) == 5
        keyring_file.write_bytes(Keyring(lost.keys | database.keyring().keys).encode())
        await assert_opens_and_is_hidden(database, connection, sandbox)

    run(work)


def test_a_value_opens_only_for_its_organization_and_purpose():
    keyring, ours, theirs = Keyring().with_new_key(), uuid7(), uuid7()
    stored = fields.ENV.encrypt(keyring, ours, ENV)
    assert fields.ENV.decrypt(keyring, ours, stored) == ENV
    for column, owner in ((fields.ENV, theirs), (fields.COMMAND, ours)):
        with pytest.raises(KeyMissing, match="does not open"):
            column.decrypt(keyring, owner, stored)
