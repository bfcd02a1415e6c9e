"""Builds whose api ends."""

import asyncio
import os
import signal
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from space.control.controllers import build_recovery
from space.control.db import builds
from space.model.errors import ServiceUnavailable
from space.model.ids import IdKind, uuid_of
from tests.harness.http import events
from tests.harness.waiting import eventually


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda how: how.name)
def test_a_build_fails_as_its_api_ends_and_is_cleared_up(server, how):
    body = {"template": "orphan", "dockerfile": "FROM tiny\nRUN sleep 1000"}
    build_id = server.http.post("/v1/template-builds", json=body).json()["id"]
    eventually(lambda: server.client.list(state="running"), "its sandbox")
    old = server.pid("api")
    if how == signal.SIGTERM:
        with server.http.stream("GET", f"/v1/template-builds/{build_id}/logs") as response:
            os.kill(old, how)
            assert "was stopped" in list(events(response))[-1]["build"]["error"]["message"]
    else:
        server.kill("api")

    # The next api's first answer.
    with server.http_with(None) as http:
        path = f"/templates/orphan/builds/{uuid_of(build_id)}/status"
        eventually(lambda: server.pid("api") not in (None, old), "the next api")
        status = http.get(path, headers={"X-API-Key": server.api_key}).json()
    assert status["status"] == "error"
    assert "was stopped" in status["reason"]["message"]
    eventually(lambda: server.client.list() == [], "its sandbox to go")


def test_down_tells_a_builds_follower_and_keeps_none_of_its_sandboxes(server, tmp_path):
    (tmp_path / "Dockerfile").write_text("FROM tiny\nRUN echo begun; sleep 1000")
    with server.spawn("template", "build", "cut", tmp_path, text=True) as follower:
        assert "begun" in (line.strip() for line in follower.stderr)
        server.down()
        said = follower.stderr.read()
    server.up()
    assert (follower.returncode, said) == (
        125,
        "space: the server was stopped during the build; start it again\n",
    )
    eventually(lambda: server.client.list() == [], "its sandbox to go")


def test_another_apis_build_is_failed_once_that_has_gone_and_not_before(server):
    """The test's connection is the other api. Its builds' leases never run out, so only the lock tells."""
    [(organization_id,)] = server.sql("SELECT id FROM organizations WHERE name = 'default'")
    living, dead = IdKind.BUILD.new(), IdKind.BUILD.new()

    def state(build_id):
        return server.http.get(f"/v1/template-builds/{build_id}").json()["state"]

    async def other_api(connection):
        await builds.lock_runner(connection, 1)
        for build_id, runner in ((living, 1), (dead, 2)):
            await builds.insert(connection, organization_id, build_id, "other:latest", False, runner)
        await connection.execute("UPDATE builds SET alive_at = now() + '1 day' WHERE runner IN (1, 2)")
        eventually(lambda: state(dead) == "failed", "the build whose lock nobody holds to fail")
        assert state(living) == "building"

    server.with_database(other_api)
    eventually(lambda: state(living) == "failed", "the other to fail")


def test_after_an_outage_of_the_database_other_apis_get_time_to_come_back(monkeypatch):
    sweeps = []

    @asynccontextmanager
    async def connection():
        yield None

    async def list_orphaned(connection, runner):
        sweeps.append("look")
        if len(sweeps) == 3:
            raise ServiceUnavailable("the database is unavailable")
        if len(sweeps) == 6:
            monkeypatch.setattr(
                build_recovery, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 31)
            )
        if len(sweeps) == 8:
            raise asyncio.CancelledError
        return []

    async def fail_abandoned(connection, build_ids):
        sweeps.append("fail")

    monkeypatch.setattr(build_recovery, "_SWEEP_EVERY_S", 0)
    monkeypatch.setattr(builds, "list_orphaned", list_orphaned)
    monkeypatch.setattr(builds, "fail_abandoned", fail_abandoned)
    for name in ("lock_runner", "list_needing_cleanup"):
        monkeypatch.setattr(builds, name, AsyncMock(return_value=[]))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(build_recovery.BuildRecovery(SimpleNamespace(connection=connection), None, None).run())
    assert sweeps == ["look", "fail", "look", "look", "look", "look", "fail", "look"]
