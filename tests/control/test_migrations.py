"""Rows as schema 9 held them, and what later migrations make of them."""

import asyncio
import shutil
from datetime import UTC, datetime

import pytest

from space.control.database import Database
from space.control.schema import MIGRATIONS_DIR, migrate
from space.model.idle import Action, IdlePolicy
from space.model.ids import uuid7
from tests.harness.postgres import external_database

ORGANIZATION, DEFAULT, WEB = uuid7(), uuid7(), uuid7()
NOW = datetime.now(UTC)
LINEAGE = {
    **dict.fromkeys(("template", "template_digest", "runtime", "isolation", "environment"), "d"),
    **dict.fromkeys(("vcpu", "memory_mib", "disk_mib"), 1),
    "requested": {},
    "env": {},
}


def row(table, **columns):
    return table, {"organization_id": ORGANIZATION} | columns


def sandbox(name, project=DEFAULT, **columns):
    usual = {"metadata": {}, "desired_state": "running", "state": "running", "generation": 1}
    return row("sandboxes", id=name, project_id=project, **LINEAGE | usual | columns)


@pytest.fixture
def upgraded(shared_server, tmp_path):  # That server's set-up installs PostgreSQL.
    """Stores the rows, migrates, and gives each query's two columns as a dictionary."""
    for path in MIGRATIONS_DIR.glob("000*"):
        shutil.copy(path, tmp_path)
    first = [
        ("organizations", {"id": ORGANIZATION, "name": "acme"}),
        row("projects", id=DEFAULT, name="default"),
        row("projects", id=WEB, name="web"),
        ("templates", {"digest": "d", "manifest": {}}),
    ]

    async def upgrade(url, rows, queries):
        async with Database.open(url) as database:
            await migrate(database, tmp_path)
            async with database.connection() as connection:
                for table, columns in (*first, *rows):
                    places = ", ".join(f"${number + 1}" for number in range(len(columns)))
                    query = f"INSERT INTO {table} ({', '.join(columns)}) VALUES ({places})"
                    await connection.execute(query, *columns.values())
            await migrate(database)
            async with database.connection() as connection:
                return [dict(map(tuple, await connection.fetch(query))) for query in queries]

    with external_database() as url:
        yield lambda rows, *queries: asyncio.run(upgrade(url, rows, queries))


def test_only_spaces_own_sandboxes_become_helpers(upgraded):
    of_build, of_volume = {"template_build": "bld"}, {"volume_caretaker": "vol"}
    mounts = [{"volume_id": "vol", "path": "/volume"}]
    never, soon = IdlePolicy(()).encode(), IdlePolicy.after(5, Action.DELETE).encode()
    helpers, metadata = upgraded(
        [
            row("builds", id="bld", template="app", is_stock=False, state="building"),
            sandbox("builder", metadata=of_build, idle_policy=never, ends_at=NOW),
            sandbox("caretaker", metadata=of_volume, idle_policy=soon, mounts=mounts),
            sandbox("a user's", metadata=of_build),
            sandbox("a writer", metadata=of_volume, mounts=mounts),
        ],
        "SELECT id, helper_for FROM sandboxes WHERE helper_for IS NOT NULL",
        "SELECT id, metadata FROM sandboxes WHERE metadata <> '{}'",
    )
    assert helpers == {"builder": "bld", "caretaker": "vol"}
    assert metadata == {"a user's": of_build, "a writer": of_volume}
