"""The wait for Docker Compose, with a sandbox that gives scripted answers."""

import asyncio
import json
from unittest import mock

import pytest

from space import OperationFailed, Result, TemplateInfo, WaitTimedOut
from space.guest.docker import runc
from space.integrations.environments import load_compose
from space.integrations.environments.container_service import ContainerService
from space.integrations.environments.docker_project import bring_up
from space.integrations.environments.images import Image

BUSY = WaitTimedOut("it is still running")


def exited(code, output=""):
    return Result(code, "exited", None, False, output.encode(), b"")


def state(health, output=""):
    found = {"Running": True, "Health": {"Status": health, "Log": [{"ExitCode": -1, "Output": output}]}}
    return exited(0, f"/task-a-1 {json.dumps(found)}")


@pytest.fixture
def start(tmp_path):
    def start(*steps):
        """Each step is the outcome of a wait for `up`, and what Docker then says of the container."""
        project = load_compose([{"services": {"a": {"image": "i", "hostname": "a"}}}], directory=tmp_path)
        sandbox = mock.AsyncMock(files=mock.Mock(as_user=lambda _: mock.AsyncMock()))
        sandbox.spawn.return_value.wait.side_effect, sandbox.run.side_effect = zip(*steps, strict=True)
        image = Image(TemplateInfo("i", [], "sha256:0", 1, None, None))
        with mock.patch.object(ContainerService, "run", return_value=exited(0)):
            return asyncio.run(bring_up(project, {"a": image}, sandbox))

    return start


def test_it_waits_for_compose_and_then_for_health(start):
    done = exited(0)
    assert list(start((BUSY, exited(1)), (done, state("starting")), (done, state("healthy")))) == ["a"]


def test_composes_own_failure_is_reported(start):
    with pytest.raises(OperationFailed, match="up failed: why"):
        start((BUSY, exited(1)), (exited(1, "why"), exited(1)))


def test_a_check_that_gvisor_cannot_run_ends_the_wait_before_its_retries(start):
    with pytest.raises(OperationFailed, match=r"service a: .*install gVisor"):
        start((BUSY, state("starting", f"OCI runtime exec failed: {runc._NO_EXEC}: unknown")))
