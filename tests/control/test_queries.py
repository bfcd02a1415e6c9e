"""What mypy cannot check in control/db: the SQL, its parameters, and the JSON that records are stored as."""

import ast
import asyncio
import importlib
import itertools
import json
import shutil
from pathlib import Path
from types import NoneType, UnionType
from typing import get_args, get_type_hints
from unittest.mock import MagicMock

import asyncpg
import pytest

from space.control import db
from space.control.db import builds, operations, sandboxes, sql
from space.control.db.database import Database, record_to_json
from space.control.db.schema import MIGRATIONS_DIR, migrate
from space.control.records.e2b import E2bSettings
from space.control.records.encryption import EVERYONE
from space.control.records.errors import ErrorRecord
from space.control.records.events import AuditedRequest
from space.control.records.leases import OperationLease
from space.control.records.operations import NewOperation, OperationArguments, OperationCause, ResultRecord
from space.control.records.sandboxes import StoredPolicy
from space.model.errors import Conflict
from space.model.lifecycle import OperationKind
from space.model.shape import ResourceRequest
from tests.harness.postgres import external_database

LAST_RELEASES_MIGRATIONS = "000[1-8]_*"
# Their text comes from a loop's variable. test_encryption.py and the tests of tenancy run them.
BUILT_IN_A_LOOP = {
    "encryption._reencrypt_page",
    "expiry.delete_expired",
    "organizations.delete",
    "organizations.require_empty",
}


@pytest.fixture(scope="module")
def run():
    """Runs `work(database, connection)` on an empty database."""

    async def opened(work):
        async with Database.open(url) as database, database.connection() as connection:
            await connection.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
            await work(database, connection)

    with external_database() as url:
        yield lambda work: asyncio.run(opened(work))


def texts_of(node, function, names):
    """Returns every text that the expression can have."""
    match node:
        case ast.IfExp():
            return texts_of(node.body, function, names) + texts_of(node.orelse, function, names)
        case ast.FormattedValue():
            return texts_of(node.value, function, names)
        case ast.JoinedStr():
            parts = [texts_of(part, function, names) for part in node.values]
            return list(map("".join, itertools.product(*parts)))
        case ast.Name() if node.id not in names:
            earlier = [
                each
                for each in ast.walk(function)
                if isinstance(each, ast.Assign)
                and ast.unparse(each.targets[0]) == node.id
                and each.lineno < node.lineno
            ]
            return texts_of(max(earlier, key=lambda each: each.lineno).value, function, names)
    return [str(eval(ast.unparse(node), names))]


def calls():
    """Yields each call that runs a statement, with its module, its function and the module's names."""
    for path in sorted(Path(db.__file__).parent.glob("[a-z]*.py")):
        names = vars(importlib.import_module(f"{db.__name__}.{path.stem}"))
        for function in ast.parse(path.read_text()).body:
            for call in ast.walk(function):
                match call:
                    case ast.Call(ast.Attribute(ast.Name(runner)), [ast.Name("connection"), _, *_]):
                        if names.get(runner) is sql or isinstance(names.get(runner), sql.RowMapper):
                            yield path.stem, function, call, names


def check_fields(hint, path):
    """Requires the type to have that field or property, and that the next, as in `$lease.sandbox.id`."""
    for record in set(get_args(hint)) - {NoneType} if isinstance(hint, UnionType) else [hint]:
        if path:
            found = getattr(record, path[0], None)
            hints = get_type_hints(found.fget if isinstance(found, property) else record)
            field = "return" if isinstance(found, property) else path[0]
            assert field in hints, f"{record} has no {path[0]}"
            check_fields(hints[field], path[1:])


async def check_call(connection, function, call, names):
    given, used, runner = {}, set(), names[call.func.value.id]
    for keyword in call.keywords:
        keys = [keyword.arg] if keyword.arg else names[keyword.value.func.id](MagicMock())
        given |= dict.fromkeys(keys, ast.unparse(keyword.value))
    for query in texts_of(call.args[1], function, names):
        text, parameters = sql.to_positional(query)
        columns = [column.name for column in (await connection.prepare(text)).get_attributes()]
        assert runner is sql or columns == runner.names
        for name, *fields in (parameter.split(".") for parameter in parameters):
            used.add(name)
            if fields:
                # So a record whose fields a statement names must come from the function's own arguments.
                argument, *path = given[name].split(".")
                check_fields(get_type_hints(names[function.name])[argument], [*path, *fields])
    assert call.func.attr == "execute_many" or used == given.keys() - {"timeout_s"}


def test_postgresql_accepts_every_statement_and_each_gets_its_parameters(run):
    async def work(database, connection):
        await migrate(database)
        failures, checked = [], 0
        for module, function, call, names in calls():
            if f"{module}.{function.name}" not in BUILT_IN_A_LOOP:
                checked += 1
                try:
                    await check_call(connection, function, call, names)
                except (asyncpg.PostgresError, AssertionError) as error:
                    failures.append(f"{module}.py:{call.lineno}: {error}")
        assert failures == []
        assert checked > 200

    run(work)


def test_a_field_that_a_record_lacks_is_noticed():
    check_fields(OperationLease | None, ["sandbox", "owner", "only_project"])
    with pytest.raises(AssertionError, match="has no project"):
        check_fields(OperationLease | None, ["sandbox", "project"])


def test_a_shutdown_works_on_the_schema_of_the_last_release(run, tmp_path):
    for path in MIGRATIONS_DIR.glob(LAST_RELEASES_MIGRATIONS):
        shutil.copy(path, tmp_path)

    async def work(database, connection):
        await migrate(database, tmp_path)
        await connection.execute(
            f"""
            INSERT INTO organizations VALUES ('{EVERYONE}', 'ours');
            INSERT INTO projects VALUES ('{EVERYONE}', '{EVERYONE}', 'ours');
            INSERT INTO templates VALUES ('d', '{{}}');
            INSERT INTO sandboxes VALUES (
                'sbx', '{EVERYONE}', '{EVERYONE}', NULL, 'base', 'd', 'r', 'hardware-vm', 'e', '{{}}',
                1, 1, 1, '{{}}', '{{}}', 'running', 'running', NULL, 1
            );
            """
        )
        assert await builds.fail_all(connection) == []
        [sandbox] = await sandboxes.lock_for_shutdown(connection)
        assert sandbox.helper_for is None
        arguments = OperationArguments(OperationCause.SHUTDOWN)
        operation = await operations.enqueue(
            connection, sandbox, NewOperation(OperationKind.SUSPEND, arguments)
        )
        assert (await operations.reload(connection, operation)).arguments == arguments

    run(work)


E2B = {"version": 1, "has_internet": None, "outward": {}, "inward": {}, "pauses_with_memory": False}
AUDITED = {
    "action": "create_sandbox",
    "method": "POST",
    "path": "/v1/sandboxes",
    "subject": None,
    "status": 403,
    "actor": "acme/web/ci",
    "key_id": "00000000-0000-0000-0000-000000000001",
    "by_console": False,
    "address": None,
    "request_id": "r",
}


@pytest.mark.parametrize(
    ("record", "stored"),
    [
        (OperationArguments, {}),
        (OperationArguments, {"cause": "idle", "trace": {"request_id": "r"}}),
        (OperationArguments, {"queue_timeout_s": 1.5, "build_id": "bld_1"}),
        (OperationArguments, {"sandbox_ids": ["a", "b"], "needs_processes": True}),
        (OperationArguments, {"forked_from": "a"}),
        (OperationArguments, {"offer": {"runtime": "r", "isolation": "hardware-vm", "environment": "e"}}),
        (ResultRecord, {"state": "running", "controller_response": {"start": "pool"}}),
        (ResultRecord, {"state": "running", "controller_response": {"disk": "own", "warning": "w"}}),
        (ResultRecord, {"state": "paused", "controller_response": {"snapshot_id": "snap_1"}}),
        (ErrorRecord, Conflict("no", reason="volume_in_use").to_json()),
        (ResourceRequest, {"memory_mib": 128}),
        (StoredPolicy, {"egress": {}}),
        (AuditedRequest, AUDITED),
        (E2bSettings, E2B),
        (E2bSettings, E2B | {"snapshot": "a:b", "paused": {"snapshot_id": "s", "has_memory": True}}),
    ],
)
def test_a_record_is_stored_as_the_json_that_it_was_read_from(record, stored):
    decoded = record.decode(stored) if hasattr(record, "decode") else record(**stored)
    assert json.loads(json.dumps(decoded, default=record_to_json)) == stored
