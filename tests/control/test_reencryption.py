"""When a rotation says that it is done. The database is real, and the worker notes what it is asked."""

import logging
from types import SimpleNamespace

import pytest

from space.control.controllers.reencryption import Reencryption
from space.control.db import secrets, volumes
from space.control.db.database import Database
from space.control.db.schema import migrate
from space.control.keyring import Keyring
from space.control.records.secrets import SecretLocation, SecretValue
from space.host import keys
from space.model.errors import FailedPrecondition, HostError
from space.rpc.worker import calls
from tests.control.test_encryption import keyring_file, run, url  # noqa: F401
from tests.harness.rows import new_caller, new_sandbox

# ruff: noqa: F811


class Api:
    def __init__(self, database):
        self.done, self.during, self.claims = [], None, False
        self.loop = Reencryption(database, SimpleNamespace(any_node=lambda _: SimpleNamespace(worker=self)))

    async def call(self, call):
        if isinstance(call, calls.ReencryptVolume):
            self.done.append(call.keys.current)
            if during := self.during:
                self.during = None
                await during()
        elif isinstance(call, calls.ReencryptTemplate) and self.claims:
            raise FailedPrecondition("v1/claims/theirs", reason="template_claimed")


async def let_time_pass(connection):
    await connection.execute(
        """
        UPDATE seen_keys SET other_key_used_at = other_key_used_at - interval '1 min';
        UPDATE operations SET started_at = started_at - interval '1 min';
        UPDATE reencryptions SET due_at = now() WHERE name LIKE 'sha256:%'
        """
    )


async def rotated(database, connection, keyring_file):
    await migrate(database)
    caller = await new_caller(connection)
    await volumes.insert(connection, caller, "vol_1", "data", 64)
    place = SecretLocation(caller.organization_id, None, None, "token")
    await secrets.upsert(connection, place, SecretValue("value", ["a.test"]), None)
    added = keys.add_to_file(keyring_file)
    return caller, added


@pytest.mark.parametrize("late", ["save", "operation", "api"])
def test_it_goes_over_everything_again_once_nothing_uses_the_old_key(run, url, keyring_file, caplog, late):
    caplog.set_level(logging.INFO)

    async def work(database, connection):
        caller, new = await rotated(database, connection, keyring_file)
        (stale_file := keyring_file.with_name("stale")).write_bytes(keyring_file.read_bytes())
        api, saving = Api(database), database.saving(caller.organization_id)
        if late == "save":
            saving.__enter__()
        elif late == "operation":
            await connection.execute(
                """
                INSERT INTO operations (id, organization_id, sandbox_id, kind, state, started_at)
                VALUES ('op', $1, $2, 'suspend_sandbox', 'running', now())
                """,
                caller.organization_id,
                (await new_sandbox(connection, caller)).id,
            )
        keys.use_in_file(keyring_file, new)
        async with Database.open(url, stale_file if late == "api" else keyring_file) as others:
            for _ in range(2):
                await api.loop.report_keys()
                await Api(others).loop.report_keys()
                await api.loop.catch_up()
                await let_time_pass(connection)
        assert (api.done, "every stored object" in caplog.text) == ([new], False)

        if late == "save":
            saving.__exit__(None, None, None)
        await connection.execute("UPDATE operations SET completed_at = now()")
        for _ in range(2):
            await api.loop.report_keys()
            await api.loop.catch_up()
        assert api.done == [new, new]
        assert caplog.text.count(f"every stored object is now encrypted under key {new}") == 1
        assert await connection.fetchval("SELECT key_id FROM secrets") == new

    run(work)


def test_an_answer_from_the_first_pass_does_not_count_for_the_later_one(run, keyring_file):
    async def work(database, connection):
        keys.use_in_file(keyring_file, (await rotated(database, connection, keyring_file))[1])
        api, other = Api(database), Api(database)

        async def away():
            raise HostError("away")

        async def begin_later_pass():
            await let_time_pass(connection)
            other.during = away
            await other.loop.catch_up()

        api.during = begin_later_pass
        await api.loop.catch_up()
        assert await connection.fetchval("SELECT name FROM reencryptions") == "vol_1"

    run(work)


def test_claimed_plaintext_is_named_and_holds_back_only_the_last_line(run, keyring_file, caplog):
    caplog.set_level(logging.INFO)

    async def work(database, connection):
        caller, new = await rotated(database, connection, keyring_file)
        await new_sandbox(connection, caller)
        keys.use_in_file(keyring_file, new)
        (api := Api(database)).claims = True
        for _ in range(2):
            await api.loop.catch_up()
            await let_time_pass(connection)
        assert api.done == [new, new]
        assert "v1/claims/theirs" in caplog.text
        assert "every stored object" not in caplog.text
        api.claims = False
        await api.loop.catch_up()
        assert "every stored object" in caplog.text

    run(work)


def test_a_key_that_is_added_to_a_file_encrypts_only_once_it_is_used(keyring_file):
    keyring_file.chmod(0o600)
    old, new = Keyring.read(keyring_file), keys.add_to_file(keyring_file)
    added = Keyring.read(keyring_file)
    assert (added.current, added.keys) == (old.current, old.keys | {new: added.keys[new]})
    with pytest.raises(HostError, match="has no key other"):
        keys.use_in_file(keyring_file, "other")
    keys.use_in_file(keyring_file, new)
    used = Keyring.read(keyring_file)
    assert (used.current, used.keys, keyring_file.stat().st_mode & 0o777) == (new, added.keys, 0o600)
