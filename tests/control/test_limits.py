"""The control plane's limits, made small, on a database that no server uses."""

import asyncio
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest

from space.control.activity import ActivityTracker
from space.control.audit_log import AuditLog
from space.control.db import (
    api_keys,
    builds,
    egress_events,
    egress_profiles,
    nodes,
    operations,
    organizations,
    pending_uploads,
    ports,
    snapshots,
    volumes,
)
from space.control.db.database import Database
from space.control.db.schema import migrate
from space.control.records.builds import BuildState
from space.control.records.events import AuditedRequest, EgressFilter
from space.control.records.operations import NewOperation
from space.control.scheduler import pools
from space.control.services import pools as pool_service
from space.control.services.guests import GuestService
from space.dataplane import tunnels
from space.model import limits, tenancy
from space.model.errors import (
    FailedPrecondition,
    RateLimited,
    ServiceUnavailable,
    Unauthorized,
)
from space.model.ids import IdKind, uuid7
from space.model.lifecycle import OperationKind
from space.model.shape import DEFAULT_SHAPE
from space.model.tenancy import Role
from space.settings import PoolSetting
from tests.harness.postgres import external_database
from tests.harness.rows import new_caller, new_keyring, new_sandbox


@pytest.fixture(scope="module")
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture(scope="module")
def database(run, tmp_path_factory):
    with external_database() as url:
        stack = AsyncExitStack()
        opened = run(
            stack.enter_async_context(Database.open(url, new_keyring(tmp_path_factory.mktemp("keys"))))
        )
        run(migrate(opened))
        yield opened
        run(stack.aclose())


@pytest.fixture
def call(run, database):
    """Calls a function that takes a connection, in a transaction of its own, as a request does."""

    async def committed(function, *arguments, **options):
        async with database.transaction() as connection:
            return await function(connection, *arguments, **options)

    return lambda *arguments, **options: run(committed(*arguments, **options))


@pytest.fixture
def caller(call):
    return call(new_caller)


@pytest.fixture
def other(call):
    return call(new_caller)


def test_a_sandbox_with_too_many_unfinished_operations_can_still_be_deleted(call, caller, monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNFINISHED_OPERATIONS", 2)
    busy = call(new_sandbox, caller)
    call(operations.enqueue, busy, NewOperation(OperationKind.PAUSE))
    call(operations.enqueue, busy, NewOperation(OperationKind.WAKE))
    with pytest.raises(RateLimited, match="already has 2 unfinished operations"):
        call(operations.enqueue, busy, NewOperation(OperationKind.PAUSE))
    call(operations.enqueue, call(new_sandbox, caller), NewOperation(OperationKind.PAUSE))
    call(operations.enqueue, busy, NewOperation(OperationKind.DELETE))


def test_only_named_snapshots_count(call, caller, other, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SNAPSHOTS", 2)
    first, second = call(new_sandbox, caller), call(new_sandbox, caller)
    call(snapshots.insert, first, OperationKind.SUSPEND)
    for name in "ab":
        call(snapshots.insert, first, OperationKind.CHECKPOINT, name)
    with pytest.raises(FailedPrecondition, match="may have 2 named snapshots"):
        call(snapshots.insert, second, OperationKind.CHECKPOINT, "c")
    call(snapshots.insert, second, OperationKind.SUSPEND)
    call(snapshots.insert, call(new_sandbox, other), OperationKind.CHECKPOINT, "c")


def test_volumes_are_refused_until_one_is_deleted(call, caller, other, monkeypatch):
    monkeypatch.setattr(limits, "MAX_VOLUMES", 2)

    def add(owner, name):
        call(volumes.insert, owner, IdKind.VOLUME.new(), name, 16)

    add(caller, "a")
    add(caller, "b")
    with pytest.raises(FailedPrecondition, match="may have 2 volumes"):
        add(caller, "c")
    add(other, "c")
    call(volumes.delete, call(volumes.get, caller, "a").id)
    add(caller, "c")


def test_imports_have_a_limit_of_their_own(call, caller, other, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUILDS_UNDER_WAY", 1)
    monkeypatch.setattr(limits, "MAX_IMPORTS_UNDER_WAY", 2)

    def add(owner, template):
        return call(builds.insert, owner.organization_id, IdKind.BUILD.new(), template, False)

    for template in ("docker.io/a/b:1", "own:latest", "docker.io/a/b:2"):
        add(caller, template)
    with pytest.raises(RateLimited, match="concurrent imports: 2 are"):
        add(caller, "docker.io/a/b:3")
    add(other, "docker.io/a/b:3")


def test_builds_under_way_leave_out_stock_and_finished_ones(call, caller, other, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BUILDS_UNDER_WAY", 2)

    def add(owner, template, is_stock=False):
        return call(builds.insert, owner.organization_id, IdKind.BUILD.new(), template, is_stock)

    add(caller, "python", is_stock=True)
    first, _ = add(caller, "a"), add(caller, "b")
    with pytest.raises(RateLimited, match="maximum number of concurrent builds: 2 are"):
        add(caller, "c")
    add(caller, "browser", is_stock=True)
    add(other, "c")
    call(builds.finish, first.id, BuildState.CANCELED, None, None)
    add(caller, "c")


@pytest.mark.parametrize(
    ("what", "announce", "rest"),
    [("builds", pending_uploads.insert_build, ([], {})), ("uploads", pending_uploads.upsert_upload, ())],
)
def test_what_an_organization_announces_is_limited(call, caller, other, monkeypatch, what, announce, rest):
    monkeypatch.setattr(limits, "MAX_PENDING_UPLOADS", 2)
    for name in "ab":
        call(announce, caller.organization_id, name, *rest)
    with pytest.raises(RateLimited, match=f"may announce 2 {what} in a week"):
        call(announce, caller.organization_id, "c", *rest)
    call(announce, other.organization_id, "c", *rest)


def test_an_upload_may_be_announced_again_at_the_limit(call, caller, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PENDING_UPLOADS", 1)
    first = call(pending_uploads.upsert_upload, caller.organization_id, "a")
    assert call(pending_uploads.upsert_upload, caller.organization_id, "a") == first


def test_a_full_cluster_may_invite_a_node_again_but_no_new_one(call, monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODES", 2)
    for name in "abb":
        call(nodes.invite, name)
    with pytest.raises(FailedPrecondition, match="may have 2 nodes"):
        call(nodes.invite, "c")


def test_a_port_keeps_its_latest_tokens(call, caller, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PORT_TOKENS", 2)
    sandbox_id = call(new_sandbox, caller).id
    opened = [call(ports.upsert, sandbox_id, port, False, caller.principal) for port in (81, 80, 80, 80)]
    _, oldest = opened.pop(1)
    with pytest.raises(Unauthorized, match="needs its token"):
        call(ports.authenticate, sandbox_id, 80, oldest)
    for exposure, token in opened:
        assert call(ports.authenticate, sandbox_id, exposure.port, token).id == sandbox_id


def test_an_egress_log_keeps_the_latest_of_each_sort_while_they_are_young(call, caller, monkeypatch):
    monkeypatch.setattr(limits, "MAX_EVENTS_PER_SANDBOX", 2)
    sorts = [(True, "http", ["token"]), (True, "http", []), (False, "http", []), (True, "dns", [])]

    async def add(connection, sandbox_id, is_allowed, kind, secrets, age=timedelta(0)):
        return await connection.fetchval(
            """
            INSERT INTO egress_events (organization_id, sandbox_id, at, count, is_allowed, event)
            VALUES ($1, $2, now() - $3::interval, 1, $4, $5) RETURNING id
            """,
            caller.organization_id,
            sandbox_id,
            age,
            is_allowed,
            {"kind": kind, "secrets": secrets},
        )

    call(add, "quiet", *sorts[0], timedelta(days=2))
    quiet = call(add, "quiet", *sorts[0])
    latest = [call(add, "busy", *sort) for sort in sorts * 3][len(sorts) :]
    call(egress_events.prune, timedelta(days=1))
    kept = call(egress_events.list_page, EgressFilter(replace(caller, role=Role.ADMIN)), 0, 100)
    assert [row.id for row in kept] == [quiet, *latest]


def test_organizations_are_limited(call, monkeypatch):
    most = call(lambda connection: connection.fetchval("SELECT count(*) FROM organizations")) + 1
    monkeypatch.setattr(tenancy, "MAX_ORGANIZATIONS", most)
    call(organizations.insert, "last")
    with pytest.raises(FailedPrecondition, match=f"may be {most} organizations"):
        call(organizations.insert, "excess")


def test_an_organizations_projects_are_limited(call, caller, other, monkeypatch):
    monkeypatch.setattr(tenancy, "MAX_PROJECTS", 2)
    call(organizations.insert_project, caller.organization_id, "second")
    with pytest.raises(FailedPrecondition, match="may have 2 projects"):
        call(organizations.insert_project, caller.organization_id, "third")
    call(organizations.insert_project, other.organization_id, "second")


def test_keys_count_across_an_organizations_projects(call, caller, other, monkeypatch):
    monkeypatch.setattr(tenancy, "MAX_KEYS", 2)
    project = call(organizations.insert_project, caller.organization_id, "second")
    call(api_keys.insert, project.id, "second", Role.MEMBER, False, None)
    with pytest.raises(FailedPrecondition, match="may have 2 API keys"):
        call(api_keys.insert, project.id, "third", Role.MEMBER, False, None)
    call(api_keys.insert, other.project_id, "second", Role.MEMBER, False, None)


def test_a_key_keeps_its_latest_sign_ins(call, caller, other, monkeypatch):
    monkeypatch.setattr(tenancy, "MAX_SIGN_INS", 2)
    others, oldest, *latest = [
        call(api_keys.insert_sign_in_code, owner)[0] for owner in (other, caller, caller, caller)
    ]
    with pytest.raises(Unauthorized, match="has expired"):
        call(api_keys.redeem_sign_in_code, oldest)
    for code in (others, *latest):
        call(api_keys.redeem_sign_in_code, code)


def test_at_the_limit_a_profile_may_be_replaced_but_not_added(call, monkeypatch):
    monkeypatch.setattr(tenancy, "MAX_STORED_PROFILES", 2)
    for name in "abb":
        call(egress_profiles.upsert, name, [])
    with pytest.raises(FailedPrecondition, match="may be 2 egress profiles"):
        call(egress_profiles.upsert, "c", [])


def test_at_the_limit_a_pool_may_be_replaced_but_not_added(run, call, database, monkeypatch):
    async def resolve(connection, fleet, settings, owner, setting):
        return pools.WantedPool(
            setting.template, SimpleNamespace(runtime="gvisor"), DEFAULT_SHAPE, setting.size
        )

    monkeypatch.setattr(tenancy, "MAX_POOLS", 2)
    for module in (pools, pool_service):
        monkeypatch.setattr(module, "resolve", resolve)  # It would ask a worker what it offers.
    service = pool_service.PoolService(database, None, None, SimpleNamespace(pool_size=0, pools=[]))
    owner = call(organizations.insert, "owner")
    for name in "abb":
        run(service.put(owner, PoolSetting(template=name, size=1), may_replace=True))
    with pytest.raises(FailedPrecondition, match="may be 2 pools"):
        run(service.put(owner, PoolSetting(template="c", size=1), may_replace=True))


def test_a_full_audit_trail_refuses_until_it_is_written(run, database, monkeypatch):
    monkeypatch.setattr(tenancy, "MAX_UNWRITTEN_AUDIT_EVENTS", 2)
    audit_log = AuditLog(database)
    request = AuditedRequest("action", "POST", "/", None, 200, "actor", str(uuid7()), False, None, "request")
    for _ in range(2):
        audit_log.require_room()
        audit_log.record(uuid7(), request)
    with pytest.raises(ServiceUnavailable, match="audit trail"):
        audit_log.require_room()
    run(audit_log.flush())
    audit_log.require_room()


def test_connections_to_a_sandboxs_ports_are_refused_until_one_closes(run, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PORT_CONNECTIONS", 2)
    agent = SimpleNamespace(tunnel=lambda *_: nullcontext())
    guests = GuestService(None, None, None, None, ActivityTracker(is_shared=False))
    guests.running_agent = mock.AsyncMock(return_value=agent)
    busy, quiet = SimpleNamespace(id="busy"), SimpleNamespace(id="quiet")

    async def dial(sandbox):
        async with tunnels.open_tunnel(guests, sandbox, 82):
            pass

    async def check():
        async with tunnels.open_tunnel(guests, busy, 80):
            async with tunnels.open_tunnel(guests, busy, 81):
                with pytest.raises(RateLimited, match="already has 2 connections"):
                    await dial(busy)
                await dial(quiet)
            await dial(busy)

    run(check())
