"""How the builder records the end of a build."""

import asyncio
from unittest.mock import AsyncMock, MagicMock

import pytest

from space.builds import builder
from space.builds.requests import BuildRequest, FromArchive
from space.control.services.builds import BuildService
from space.model.errors import OperationFailed, QuotaExceeded, ServiceUnavailable
from tests.harness.waiting import WAIT_TIMEOUT_S

OUTAGE = ServiceUnavailable("the database is unavailable")
BROKEN, FULL = OperationFailed("RUN exited with code 1"), QuotaExceeded("no room")


@pytest.mark.parametrize(
    ("outcome", "succeeding", "failing", "recorded"),
    [
        (BROKEN, [], [OUTAGE, OUTAGE, None], [BROKEN] * 3),
        ("digest", [OUTAGE, None], [], []),
        ("digest", [FULL, FULL], [OUTAGE, None], [FULL] * 2),
    ],
)
def test_the_last_write_is_repeated_through_an_outage(monkeypatch, outcome, succeeding, failing, recorded):
    monkeypatch.setattr(builder, "_RETRY_AFTER_S", 0)
    monkeypatch.setattr(builder.Builder, "_architecture", "amd64")
    monkeypatch.setattr(builder, "Job", lambda *_: MagicMock(run=AsyncMock(side_effect=[outcome])))
    monkeypatch.setattr(builder.BuildTurns, "wait", AsyncMock())
    services = AsyncMock()
    services.builds.succeed.side_effect, services.builds.fail.side_effect = succeeding, failing
    log = AsyncMock(run=asyncio.Event().wait)
    workspace = MagicMock(request=BuildRequest("mine:latest", FromArchive("upload")), log=log)
    asyncio.run(builder.Builder(services, None)._run(workspace, None))
    assert services.builds.succeed.await_count == len(succeeding)
    assert [call.args[1] for call in services.builds.fail.await_args_list] == recorded


def test_an_api_that_stops_waits_only_for_followers_of_builds_that_have_ended(monkeypatch):
    monkeypatch.setattr(builder, "_STOP_WITHIN_S", None)
    builds = BuildService(None, MagicMock(), None)
    builds.get = AsyncMock(side_effect=lambda _, build_id: MagicMock(completed_at=build_id == "ended"))

    async def check():
        with builds.following(None, "another api's"):
            with builds.following(None, "ended"):
                stopping = asyncio.ensure_future(builder.Builder(AsyncMock(builds=builds), None).stop())
                assert not (await asyncio.wait([stopping], timeout=0.05))[0]
            await asyncio.wait_for(stopping, WAIT_TIMEOUT_S)

    asyncio.run(check())
