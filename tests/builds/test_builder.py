"""How the builder records the end of a build."""

import asyncio
from unittest.mock import AsyncMock, MagicMock

import pytest

from space.builds import builder
from space.builds.requests import BuildRequest, FromArchive
from space.model.errors import OperationFailed, QuotaExceeded, ServiceUnavailable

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
    services = AsyncMock()
    services.builds.succeed.side_effect, services.builds.fail.side_effect = succeeding, failing
    log = AsyncMock(run=asyncio.Event().wait)
    workspace = MagicMock(request=BuildRequest("mine:latest", FromArchive("upload")), log=log)
    asyncio.run(builder.Builder(services, None)._run(workspace, None))
    assert services.builds.succeed.await_count == len(succeeding)
    assert [call.args[1] for call in services.builds.fail.await_args_list] == recorded
