"""Inspect's conformance suite, unchanged. Three checks expect a refusal that root never gets."""

import pytest
from evals import started
from inspect_ai.util import ComposeConfig
from inspect_ai.util._sandbox.self_check import *  # noqa: F403

pytestmark = pytest.mark.anyio

SERVICE = {"image": "space/base", "user": "user", "working_dir": "/home/user", "network_mode": "none"}
KINDS = {"own_sandbox": {}, "container": {"hostname": "needs-docker", "init": True}}


@pytest.fixture(scope="module", params=KINDS)
async def sandbox_env(request):
    async with started(ComposeConfig(services={"default": SERVICE | KINDS[request.param]})) as environments:
        yield environments["default"]
