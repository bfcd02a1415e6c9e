"""A task's network settings, in the lab."""

import json

import pytest

from tests.harness.harbor import IMAGE, Harbor, server_with_image, write_task
from tests.harness.lab import OTHER, RESOLVER, running_lab

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(900)]

SITES = ["https://allowed.test", "https://api.allowed.test", "https://forbidden.test", f"http://{OTHER}"]
# Where TLS is passed through, the guest sees the lab's authority, which it does not know.
PROBE = f'for url in {" ".join(SITES)}; do curl -fskm 30 "$url"; done; echo 1 >/logs/verifier/reward.txt'
ALL = ["allowed.test", "api.allowed.test", "forbidden.test", OTHER]
PHASES = {  # The settings, what the agent reaches, and what the verifier reaches.
    "default": ("[environment]", ALL, ALL),
    "legacy": ("[environment]\nallow_internet = false", [], []),
    "opened": ('[verifier]\nnetwork_mode = "public"\n[environment]\nnetwork_mode = "no-network"', [], ALL),
    "closed": ('[agent]\nnetwork_mode = "no-network"\n[environment]', [], ALL),
    "listed": (
        f'[verifier]\nnetwork_mode = "allowlist"\nallowed_hosts = ["*.allowed.test", "{OTHER}"]\n'
        '[environment]\nnetwork_mode = "allowlist"\nallowed_hosts = ["allowed.test"]',
        ["allowed.test"],
        ["api.allowed.test", OTHER],
    ),
}


@pytest.fixture(scope="module")
def lab(tmp_path_factory, requires_root):
    with running_lab(tmp_path_factory.mktemp("lab")) as made:
        yield made


@pytest.fixture(scope="module")
def server(lab, data_dirs, tmp_path_factory):
    settings = {"egress_resolvers": RESOLVER, "egress_ca_file": lab.authority}
    with server_with_image(data_dirs(), tmp_path_factory.mktemp("hub"), lab, **settings) as made:
        yield made


def write_probe(directory, settings, probe=PROBE):
    files = {"task.toml": f'{settings}\ndocker_image = "{IMAGE}"', "solution/solve.sh": probe}
    return write_task(directory, files | {"tests/test.sh": probe})


def reached_by(trial):
    assert trial.error is None
    return trial.read("agent/oracle.txt").split(), trial.read("verifier/test-stdout.txt").split()


@pytest.mark.parametrize("environment", ["space", "e2b"])
def test_each_phase_reaches_what_the_task_allows(framework, server, tmp_path, environment):
    for name, (settings, _, _) in PHASES.items():
        write_probe(tmp_path / name, settings)
    trials = Harbor(framework, server, environment).run("--path", tmp_path)
    assert {each.task: reached_by(each) for each in trials} == {
        name: each[1:] for name, each in PHASES.items()
    }


def test_a_credential_stays_outside_and_opens_no_host(framework, server, lab, tmp_path):
    value, hosts = "not-a-real-model-key", ["api.allowed.test", "forbidden.test"]
    server.client.set_secret("model", value, hosts=hosts)
    lab.reset()
    settings = (
        '[verifier]\nnetwork_mode = "allowlist"\nallowed_hosts = ["11.22.0.16/28"]\n'
        '[environment]\nnetwork_mode = "allowlist"\nallowed_hosts = ["*.allowed.test"]'
    )
    credentials = json.dumps([{"secret": "model", "host": host, "header": "X-Api-Key"} for host in hosts])
    task = write_probe(tmp_path, settings, f"env >/logs/artifacts/env; {PROBE}")
    [trial] = Harbor(framework, server, "space").run("--path", task, "--ek", f"credentials={credentials}")
    assert reached_by(trial) == (["api.allowed.test"], [OTHER])
    sent = {each["headers"]["host"]: each["headers"].get("x-api-key") for each in lab.seen("http")}
    assert sent == {"api.allowed.test": value, OTHER: None}
    assert value not in trial.read("artifacts/logs/artifacts/env")


def test_a_build_has_the_network_although_its_task_has_none_unless_the_user_says(framework, server, tmp_path):
    files = {
        "task.toml": '[environment]\nnetwork_mode = "no-network"',
        "environment/Dockerfile": f"FROM {IMAGE}\nRUN curl -fsSkm 60 https://allowed.test >/fetched",
        "tests/test.sh": "grep -c allowed /fetched >/logs/verifier/reward.txt",
    }
    task = write_task(tmp_path, files)
    [refused] = Harbor(framework, server, "space", job="closed").run("--path", task, "--ek", "build_allow=[]")
    assert refused.error["exception_type"] == "SandboxBuildFailedError"
    assert "allowed.test" in refused.read("trial.log")
    [built] = Harbor(framework, server, "space").run("--path", task)
    assert (built.reward, built.error) == (1, None)
