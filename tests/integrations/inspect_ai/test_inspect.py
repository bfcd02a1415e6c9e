"""Inspect AI, driven as its users drive it. The tests that import it are in `inside`."""

import os
import re
import signal

import pytest

from tests.harness.waiting import WAIT_TIMEOUT_S, eventually

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900)]

OURS = {"framework": "inspect"}
HAS_DOCKER_EXEC = bool(os.environ.get("SPACE_GVISOR_DIR"))  # Debian's gVisor lacks it.
DOCKER_TESTS = (  # In this order, since the first counts the checkpoints.
    {("test_docker.py", "not old_gvisor"): None, ("test_self_check.py", "container"): 50}
    if HAS_DOCKER_EXEC
    else {("test_docker.py", "old_gvisor"): 1}
)
TASK = """
from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

@solver
def run(script):
    async def solve(state, generate):
        await sandbox().exec(["sh", "-c", script])
        return state
    return solve

@task
def written_for_docker(script="true"):
    return Task([Sample("", id=name) for name in "ab"], solver=run(script), sandbox="docker")
"""
EVAL = ["inspect", "eval", "task.py", "--model=mockllm/model", "--display=plain", "--sandbox=space"]


@pytest.fixture(autouse=True)
def nothing_is_left(server):
    yield
    assert [each.id for each in server.client.list(metadata=OURS) if each.state != "deleted"] == []


def test_all_of_self_check_passes_in_a_sandbox(framework):
    framework.pytest("test_self_check.py", "-k", "own_sandbox").assert_all_passed(50)


def test_evals_in_sandboxes(framework):
    framework.pytest("test_evals.py").assert_all_passed()


@pytest.mark.parametrize("selection", DOCKER_TESTS, ids=" ".join)
def test_services_under_docker_or_the_cure(framework, server, selection):
    server.client.create("docker").delete()  # Here, since it can take longer than a test in `inside` may.
    file, expression = selection
    framework.pytest(file, "-k", expression).assert_all_passed(DOCKER_TESTS[selection])


def test_the_example(framework):
    assert framework.example("inspect_ai/task.py").splitlines()[-1] == "accuracy: 1.0"


def test_sandboxes_that_are_kept_can_be_entered_and_cleaned_up(framework, server):
    (framework.home / "task.py").write_text(TASK)
    said = framework.run(*EVAL, "--no-sandbox-cleanup", "-T", "script=touch /tmp/was-here").stdout
    kept = dict(re.findall(r"sample (\w), default: space shell .* (sbx_\S+)", said))
    assert kept.keys() == {"a", "b"}
    assert server.client.connect(kept["a"]).files.exists("/tmp/was-here")

    with server.client.create() as other:
        refusal = framework.run("inspect", "sandbox", "cleanup", "space", other.id, check=False)
        assert (refusal.returncode, "Inspect did not create" in refusal.stderr) == (1, True)
        assert framework.run("inspect", "sandbox", "cleanup", "space", kept["a"]).stdout.split()[1:] == [
            kept["a"]
        ]
        assert framework.run("inspect", "sandbox", "cleanup", "space").stdout.split()[1:] == [kept["b"]]
        assert other.info().state == "running"


def test_ctrl_c_leaves_no_sandbox(framework, server):
    def busy():
        running = server.client.list(state="running", metadata=OURS)
        return sum(server.client.connect(each.id).files.exists("/tmp/busy") for each in running)

    (framework.home / "task.py").write_text(TASK)
    with framework.spawn(
        *(*EVAL, "-T", "script=touch /tmp/busy; sleep 1d"),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
    ) as process:
        try:
            eventually(lambda: busy() == 2, "both samples")
            process.send_signal(signal.SIGINT)
            print(*process.communicate(timeout=WAIT_TIMEOUT_S))
        finally:
            process.kill()
