"""Rows as schema 9 held them, and what later migrations make of them."""

import asyncio
import shutil
from datetime import UTC, datetime

import pytest

from space import credential, policy
from space.control.db.database import Database
from space.control.db.schema import MIGRATIONS_DIR, migrate
from space.model.egress.policy import Policy
from space.model.errors import HostError
from space.model.idle import IdleAction, IdlePolicy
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
def upgraded(tmp_path):
    """Stores the rows, migrates, and gives each query's two columns as a dictionary."""
    for path in MIGRATIONS_DIR.glob("000*"):
        shutil.copy(path, tmp_path)
    first = [
        ("organizations", {"id": ORGANIZATION, "name": "acme"}),
        row("projects", id=DEFAULT, name="default"),
        row("projects", id=WEB, name="web"),
        ("templates", {"digest": "d", "manifest": {"min_disk_mib": 1}}),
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
    never, soon = IdlePolicy(()).encode(), IdlePolicy.after(5, IdleAction.DELETE).encode()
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


def test_of_sandboxes_that_share_a_name_the_newest_keeps_it(upgraded):
    def named(sandbox_id, name, *project, **columns):
        table, usual = sandbox(sandbox_id, *project, **columns)
        return table, usual | {"name": name}

    [names] = upgraded(
        [
            named("a", "work", state="suspended"),
            named("b", "work"),
            named("c", "work"),
            named("d", "work", WEB),
            named("e", "work", desired_state="deleted", state="deleting"),
            named("f", "work", state="deleted"),
            named("g", "work-a"),
            *(named(each, "x" * 256) for each in "hi"),
            *(named(each, "") for each in "jk"),
        ],
        "SELECT id, name FROM sandboxes",
    )
    renamed = {"a": "work-a-a", "b": "work-b", "h": "x" * 256 + "-h", "j": None, "k": None}
    assert names == renamed | dict.fromkeys("cdef", "work") | {"g": "work-a", "i": "x" * 256}


def test_what_had_no_project_gets_that_of_its_sandbox(upgraded):
    def snapshot(of):
        return row("snapshots", id=of, sandbox_id=of, made_by="checkpoint", state="ready", **LINEAGE)

    def mount(volume, is_read_only=False):
        return {"volume_id": volume, "is_read_only": is_read_only}

    def descent(child, parent):
        return "descents", {"sandbox_id": child, "parent_id": parent, "root_id": "a"}

    def key(role, project):
        columns = {"id": (key_id := uuid7()), "project_id": project, "name": role, "role": role}
        token = {"fingerprint": key_id.bytes, "sandbox_id": "b", "port": 80, "key_id": key_id}
        return ("api_keys", columns | {"fingerprint": key_id.bytes}), ("port_tokens", token)

    created = {"action": "create_sandbox", "subject": "audited", "actor": "acme/web/ci"}
    logged = {"at": NOW, "count": 1, "is_allowed": True, "event": {}}
    replay = {"route": "r", "key": "k", "request_digest": "d", "expires_at": NOW}
    snapshots, volumes, log, replays, roots, tokens = upgraded(
        [
            sandbox("a", mounts=[mount("written")]),
            sandbox("b", WEB, mounts=[mount("shared")]),
            sandbox("c", WEB, mounts=[mount("written"), mount("read", True)]),
            sandbox("d", mounts=[mount("shared", True)]),
            row("audit_events", id=uuid7(), at=NOW, event=created),
            *map(snapshot, ("b", "audited", "forgotten")),
            row("volumes", id="written", name="written", size_mib=1, writer_id="a"),
            *(row("volumes", id=name, name=name, size_mib=1) for name in ("shared", "read", "unused")),
            *(row("egress_events", sandbox_id=name, **logged) for name in ("b", "forgotten")),
            row("idempotency_keys", resource_id="b", **replay),
            *(descent(*pair) for pair in ("ba", "cb", "da")),
            ("ports", {"sandbox_id": "b", "port": 80, "is_public": False}),
            *(*key("member", DEFAULT), *key("admin", DEFAULT), *key("member", WEB)),
        ],
        "SELECT id, project_id FROM snapshots",
        "SELECT id, project_id FROM volumes",
        "SELECT sandbox_id, project_id FROM egress_events",
        "SELECT resource_id, project_id FROM idempotency_keys",
        "SELECT sandbox_id, root_id FROM descents",
        "SELECT (role, project_id), true FROM port_tokens JOIN api_keys ON id = key_id",
    )
    assert snapshots == {"b": WEB, "audited": WEB, "forgotten": DEFAULT}
    assert volumes == {"written": DEFAULT, "shared": WEB, "read": WEB, "unused": DEFAULT}
    assert (log, replays) == ({"b": WEB, "forgotten": None}, {"b": WEB})
    assert roots == {"c": "b", "d": "a"}
    assert set(tokens) == {("admin", DEFAULT), ("member", WEB)}


def test_a_secret_is_bound_to_the_hosts_that_policies_already_send_it_to(upgraded):
    def secret(label, name, **scope):
        return row("secrets", id=uuid7(), name=name, key_id=label, sealed=b"", **scope)

    def sending(name, host, port=443):
        return Policy.model_validate(policy(credentials=[credential(name, host, port=port)])).model_dump()

    manifest = {"min_disk_mib": 1, "network_policy": sending("token", "template.test")}
    hosts, inline = upgraded(
        [
            sandbox("a", network_policy=sending("token", "a.test"), state="deleted"),
            sandbox("b", network_policy=sending("token", "b.test", 8443)),
            sandbox("c", WEB, network_policy=sending("token", "c.test")),
            sandbox("d", network_policy=sending("e2b-header-first-0", "d.test")),
            sandbox("e"),
            ("templates", {"digest": "own", "manifest": manifest}),
            row("template_names", name="own", digest="own"),
            secret("the organization's", "token"),
            secret("web's", "token", project_id=WEB),
            secret("a header's", "e2b-header-first-0", project_id=DEFAULT, sandbox_id="d"),
            secret("unused", "e2b-header-first-0", project_id=DEFAULT),
        ],
        "SELECT key_id, hosts FROM secrets",
        "SELECT key_id, true FROM secrets WHERE is_inline",
    )
    assert hosts == {
        "the organization's": ["a.test", "b.test:8443", "template.test"],
        "web's": ["c.test", "template.test"],
        "a header's": ["d.test"],
        "unused": [],
    }
    assert list(inline) == ["a header's"]


def test_two_migrations_with_one_number_are_refused(tmp_path):
    for name in ("0001_a.sql", "0002_b.sql", "0002_c.sql"):
        (tmp_path / name).touch()
    with pytest.raises(HostError, match=r"0002_b\.sql and 0002_c\.sql have the same number"):
        asyncio.run(migrate(None, tmp_path))


def test_usage_is_counted_from_the_rows_that_are_there(upgraded):
    def snapshot(number, **columns):
        usual = {"sandbox_id": "running", "made_by": "checkpoint_sandbox", "name": number, "state": "ready"}
        return row("snapshots", id=number, **LINEAGE | usual | columns)

    [usage] = upgraded(
        [
            sandbox("running", vcpu=2, memory_mib=200, disk_mib=2),
            sandbox("frozen", state="stopped", frozen_from="paused", vcpu=4, memory_mib=400, disk_mib=4),
            sandbox("suspended", state="suspended", vcpu=8, memory_mib=800, disk_mib=8),
            sandbox("deleted", state="deleted", vcpu=16, memory_mib=1600, disk_mib=16),
            row("volumes", id="kept", name="kept", size_mib=32),
            row("volumes", id="deleted", size_mib=64),
            snapshot("1", size_bytes=127 * 2**20 + 1),
            snapshot("2", state="creating", memory_mib=200, disk_mib=56),
            snapshot("3", state="deleted", size_bytes=2**30),
            snapshot("4", name=None, size_bytes=2**30),
        ],
        "SELECT organization_id, ARRAY[sandboxes, vcpu, memory_mib, storage_mib] FROM quota_usage",
    )
    assert usage == {ORGANIZATION: [3, 2 + 4, 200 + 400, 2 + 4 + 8 + 32 + 128 + 256]}
