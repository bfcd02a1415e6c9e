"""Whole jobs of Harbor's command line, through the integration and through Harbor's own E2B environment."""

import json
import os
import re
import signal
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.harness.harbor import IMAGE, OFFLINE, TASKS, Harbor, server_with_image, write_task
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900)]

HAS_DOCKER_EXEC = bool(os.environ.get("SPACE_GVISOR_DIR"))
"""Debian's gVisor cannot run a command in a container."""
SINGLE_TASKS = ["count-errors", "open-vault", "sum-invoices"]


@pytest.fixture(scope="module")
def hub_server(data_dirs, tmp_path_factory):
    with server_with_image(data_dirs(), tmp_path_factory.mktemp("hub")) as server:
        yield server


@pytest.fixture
def server(hub_server):
    yield hub_server
    left = hub_server.client.list()
    for info in left:
        hub_server.client.connect(info.id).delete()
    assert left == []


@pytest.fixture(params=["space", "e2b"])
def environment(request):
    return request.param


@pytest.fixture
def harbor(framework, server, environment):
    return Harbor(framework, server, environment)


def build_docker(server):
    """It can take longer than a trial may wait for its environment."""
    server.client.create("docker").delete()


def builds_of(server):
    return Counter(row["template"] for row in server.sql("SELECT template FROM builds"))


@pytest.mark.timeout(1500)
@pytest.mark.parametrize(("agent", "reward"), [("oracle", 1), ("nop", 0)])
def test_twenty_trials_at_once(harbor, server, environment, agent, reward, tmp_path):
    tasks = SINGLE_TASKS * 7
    if environment == "space" and HAS_DOCKER_EXEC:  # Harbor's E2B environment has no Compose.
        tasks.append("restock")  # Only once, since Docker under gVisor takes a minute of a core to start it.
        build_docker(server)
    count, before = len(tasks), builds_of(server)
    (config := tmp_path / "job.json").write_text(
        json.dumps({"tasks": [{"path": str(TASKS / each)} for each in tasks]})
    )
    trials = harbor.run(
        *(
            "--config",
            config,
            "--agent",
            agent,
            "--plugin",
            "together:Together",
            "--n-concurrent",
            str(count),
        ),
        *("--environment-build-timeout-multiplier", "1.5"),
    )
    outcomes = Counter((trial.task, trial.reward, trial.error and str(trial.error)) for trial in trials)
    assert outcomes == Counter((task, reward, None) for task in tasks)
    assert int((harbor.job / "together.txt").read_text()) == count >= 20
    assert set((builds_of(server) - before).values()) <= {1}
    for trial in trials:
        if trial.task == "restock":
            assert trial.read("artifacts/tmp/orders.txt") == "nuts\nwashers\n" * reward


def test_compose_runs_or_is_refused_with_the_cure(framework, server):
    build_docker(server)
    [trial] = Harbor(framework, server, "space").run("--path", TASKS / "restock")
    if HAS_DOCKER_EXEC:
        assert (trial.reward, trial.error) == (1, None)
    else:
        assert "gVisor is too old" in trial.error["exception_message"]


@contextmanager
def vault_model():
    """Yields the URL of a chat API that plays Terminus's part, from what it sees on the screen."""

    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
            seen, said = (
                " ".join(str(each["content"]) for each in messages if each["role"] == role)
                for role in ("user", "assistant")
            )
            keys = "" if "vault" in said else "vault\n"
            if (asked := re.search(r"twice (\d+)\?", seen)) and f'"{2 * int(asked[1])}' not in said:
                keys = f"{2 * int(asked[1])}\n"
            step = {"analysis": "", "plan": "", "commands": [{"keystrokes": keys, "duration": 1}]}
            content = json.dumps(step | {"task_complete": "The vault is open." in seen})
            choice = {
                "index": 0,
                "finish_reason": "stop",
                "message": {"role": "assistant", "content": content},
            }
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"id": "1", "model": "scripted", "choices": [choice]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as model:
        threading.Thread(target=model.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{model.server_port}/v1"
        finally:
            model.shutdown()


def test_terminus_drives_a_task_through_tmux(harbor):
    with vault_model() as url:
        [trial] = harbor.run(
            *("--path", TASKS / "open-vault", "--agent", "terminus-2", "--model", "openai/scripted"),
            *("--ak", f"api_base={url}"),
            env={"OPENAI_API_KEY": "none"},  # pragma: allowlist secret
        )
    assert (trial.reward, trial.error) == (1, None)
    assert "The vault is open." in trial.read("agent/terminus_2.pane")
    assert "What is twice" in trial.read("agent/recording.cast")


SETTINGS = """
artifacts = ["/srv/made", { source = "/srv/tree", exclude = ["*.tmp"] }]
[agent]
user = "nobody"
[verifier]
user = 0
env = { ONLY = "verifier" }
[environment]
cpus = 2
memory_mb = 640
network_mode = "no-network"
env = { GIVEN = "${FROM_HOST}", PLAIN = "a $b 'c'" }
"""
REPORT = 'echo "$(id -un) $PWD $BAKED $GIVEN $PLAIN ${ONLY-} ${PATH%%:*} $(nproc)"'


def test_a_task_has_its_users_variables_size_logs_and_artifacts(harbor, server, tmp_path):
    task = {
        "task.toml": SETTINGS,
        "environment/Dockerfile": f"FROM {IMAGE}\nENV BAKED=in PATH=/opt/bin:$PATH\n"
        "WORKDIR /srv\nRUN chmod 777 .",
        "solution/solve.sh": f"{REPORT}; echo 1 >made; mkdir tree; touch tree/kept tree/left.tmp\n"
        f"ln -s {tmp_path}/victim /logs/agent/exit-code.txt; exit 3",
        "tests/test.sh": f"{REPORT}; cp made /logs/verifier/reward.txt",
    }
    [trial] = harbor.run("--path", write_task(tmp_path / "task", task), env={"FROM_HOST": "h$st"})
    assert (trial.reward, trial.error) == (1, None)
    assert trial.read("agent/oracle.txt") == "nobody /srv in h$st a $b 'c'  /opt/bin 2\n"
    assert trial.read("verifier/test-stdout.txt") == "root /srv in h$st a $b 'c' verifier /opt/bin 2\n"
    assert trial.read("artifacts/srv/made") == "1\n"
    assert [each.name for each in (trial.directory / "artifacts/srv/tree").iterdir()] == ["kept"]
    assert not (trial.directory / "agent/exit-code.txt").is_symlink()
    [last] = server.sql("SELECT vcpu, memory_mib FROM sandboxes ORDER BY created_at DESC LIMIT 1")
    assert tuple(last) == (2, 640)


def test_an_interrupted_job_leaves_no_sandbox(harbor, server, tmp_path):
    task = {"task.toml": f'[environment]\ndocker_image = "{IMAGE}"', "solution/solve.sh": "sleep 3000"}

    def agents():
        listed = [info for info in server.client.list(state="running") if "harbor" in str(info.metadata)]
        commands = (each.command for info in listed for each in server.client.connect(info.id).processes())
        return sum("solve.sh" in command[-1] and "chmod" not in command[-1] for command in commands)

    with harbor.spawn(
        *("--path", write_task(tmp_path, task), "--n-attempts", "2"),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        try:
            eventually(lambda: agents() == 2, "both agents")
            job.send_signal(signal.SIGINT)
            print(*job.communicate(timeout=WAIT_TIMEOUT_S))
        finally:
            job.kill()
    eventually(lambda: not server.client.list(), "the sandboxes to go")


@pytest.mark.parametrize("layout", ["sandbox", "docker"][: 1 + HAS_DOCKER_EXEC])
def test_the_environments_interface(framework, server, layout):
    if layout == "docker":
        build_docker(server)
    framework.pytest("test_interface.py", env=OFFLINE | {"LAYOUT": layout}).assert_all_passed()


def test_what_a_task_can_define(framework):
    framework.pytest("test_definitions.py", env=OFFLINE).assert_all_passed()
