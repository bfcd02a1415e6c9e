"""Docker in a sandbox, with a registry in the lab. Each runtime has one sandbox, since pulls are slow."""

import json
import os
import warnings
from contextlib import contextmanager

import pytest

from space import policy
from space.guest import protocol
from tests.harness.docker import IMAGE, SITE, docker_lab
from tests.harness.waiting import eventually

pytestmark = [pytest.mark.exhaustive, pytest.mark.timeout(3600)]

FETCH = f"curl -fsS https://{SITE}/v2/"
DOCKERFILE = f"""
FROM {IMAGE}
RUN {FETCH} >/fetched
RUN touch /etc/ca-certificates.conf && update-ca-certificates && {FETCH} >>/fetched && rm /emptied/new
"""
COMPOSE = f"""
services:
  web:
    image: {IMAGE}
    command: sh -c 'head -c 32 /dev/urandom | md5sum >/dev/shm/run; httpd -f -h /dev/shm'
    ports: ["8080:80"]
    restart: unless-stopped
    init: true
    deploy: {{resources: {{limits: {{cpus: "1", memory: 256M}}}}}}
  client:
    image: {IMAGE}
    working_dir: /out
    command: sh -c 'until curl -fs web/run >run; do sleep 1; done; {FETCH} >site; sleep 1d'
    volumes: ["./out:/out"]
    depends_on: [web]
    init: true
"""


@pytest.fixture(scope="module")
def docker_server(tmp_path_factory, data_dirs):
    with docker_lab(tmp_path_factory.mktemp("lab"), data_dirs()) as (lab, server), lab.host.entered():
        yield server


@pytest.fixture(
    scope="module", params=["gvisor", "qemu", pytest.param("firecracker", marks=pytest.mark.firecracker)]
)
def runtime(request, docker_server):
    if why := docker_server.runtimes().unavailable.get(request.param):
        pytest.skip(why)
    return request.param


@pytest.fixture(scope="module")
def sandbox(docker_server, runtime):
    with docker_server.client.create("docker", runtime=runtime, network_policy=policy([SITE])) as created:
        assert created.run("pgrep dockerd").exit_code == 1
        # An emulated guest can miss Docker's deadline for a TLS handshake.
        run(created, f"for try in 1 2 3 4 5; do docker pull {IMAGE} && exit; done; exit 1", user="user")
        yield created


def run(sandbox, script, **options):
    return sandbox.run(script, timeout=1800, **options).check().stdout


@contextmanager
def saved_only_files():
    """Yields a list, which then has the warnings that said so."""
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    said += [str(each.message) for each in caught if "processes" in str(each.message)]


def test_a_container_has_its_image_and_the_sandboxs_network_policy(sandbox):
    script = f"ls /emptied /removed /capable; {FETCH}; curl -sS https://forbidden.test; exit 7"
    done = sandbox.run(["docker", "run", "--rm", IMAGE, "sh", "-c", script], timeout=600)
    assert (done.exit_code, done.stdout.split()) == (7, ["/capable", "/emptied:", "new", "{}"])
    assert "Could not resolve host: forbidden.test" in done.stderr

    assert sandbox.run("docker pull other.test/tools", timeout=600).exit_code == 1
    eventually(
        lambda: {"forbidden.test", "other.test"} <= {e.name for e in sandbox.egress_events(decision="deny")},
        "the denials",
    )


def test_a_container_can_have_a_terminal_input_privileges_or_the_sandboxs_network(sandbox):
    def contained(options, script, **given):
        return run(sandbox, ["docker", "run", "--rm", *options, IMAGE, "sh", "-c", script], **given)

    devices = "head -c3 /dev/urandom | wc -c >/dev/stdout; test -t 1 && echo terminal; true >/dev/null"
    assert contained(["-t"], devices).split() == ["3", "terminal"]
    assert contained(["-i", "--user=1000"], f"cat; {devices}", input="typed ").split() == ["typed", "3"]
    assert contained(["--privileged", "--network=host"], FETCH) == "{}"
    loopback = "httpd -h /etc && curl -fsI localhost/hosts | head -1; grep -c eth /proc/net/dev; true"
    assert contained(["--network=none"], loopback).split()[1:] == ["200", "OK", "0"]


def test_a_builds_steps_trust_the_gateway_and_its_image_does_not(sandbox):
    sandbox.files.write("/build/Dockerfile", DOCKERFILE)
    run(sandbox, f"cd /build && docker build -t {SITE}/built . && docker push {SITE}/built")
    run(sandbox, f"docker create --name built {SITE}/built && docker export built | tar -x -C /build")
    assert run(sandbox, "docker rm built; cat /build/fetched; ls /build/emptied") == "built\n{}{}"
    line = run(sandbox, "sed -n 3p /usr/local/share/ca-certificates/space.crt").strip()
    left = sandbox.run(
        f"cd /build; grep -rlF {line} etc usr/local; find etc/ssl/certs -type l; ls etc/ssl/certs"
    )
    assert left.stdout == "ca-certificates.crt\n"


def test_exec_works_or_is_refused_with_the_cure(sandbox, runtime):
    run(sandbox, f"docker run -d --init --name idle {IMAGE} sleep 1d")
    done = sandbox.run(f"docker exec idle sh -c 'echo $PIP_CERT; {FETCH}'", timeout=600)
    run(sandbox, "docker stop idle")
    if runtime == "gvisor" and not os.environ.get("SPACE_GVISOR_DIR"):
        assert done.exit_code
        assert "gVisor 20250707 or later" in done.stdout + done.stderr
    else:
        assert done.check().stdout == "/etc/ssl/certs/ca-certificates.crt\n{}"
    assert "space.crt" not in run(sandbox, "docker diff idle && docker rm idle")


def test_a_container_is_within_the_workload_and_gets_nothing_from_the_agent(sandbox):
    sandbox.files.write("/request", protocol.encode_message({"call": protocol.Op.GET_ACTIVITY, "version": 1}))
    ask = f"(cat /request; sleep 3) | timeout 5 nc {protocol.GUEST_ADDRESS} {protocol.PORT}"
    options = ["--rm", "--volume=/request:/request", "--cgroup-parent=/outside", "--cgroupns=host"]
    script = f"{ask} | wc -c; cat /proc/self/cgroup"
    reply_bytes, groups = run(sandbox, ["docker", "run", *options, IMAGE, "sh", "-c", script]).split("\n", 1)
    assert reply_bytes == "0"
    assert ":/workload/docker/outside/" in groups


def test_a_container_that_takes_all_memory_costs_only_itself(sandbox):
    hog = "awk 'BEGIN { s = sprintf(\"%1000000s\", 1); while (1) kept[n++] = s n }'"
    assert sandbox.run(f"docker run --rm {IMAGE} {hog}", timeout=1800).exit_code == 137
    assert run(sandbox, "docker ps --all --quiet") == ""


def test_compose_comes_through_a_suspend_a_fork_and_a_stop(sandbox, runtime):
    def served(sandbox):
        """Each start of `web` serves another text."""
        return run(sandbox, "until curl -fs localhost:8080/run; do sleep 3; done")

    def assert_client_reaches_both(sandbox):
        run(sandbox, "cd /app && docker compose kill client; rm -f out/* && docker compose up -d")
        # It waits inside, since a command for each poll would starve an emulated guest.
        fetched = run(sandbox, "cd /app/out; until [ -s site ]; do sleep 1; done; cat run site")
        assert fetched == served(sandbox) + "{}"

    sandbox.files.write("/app/compose.yaml", COMPOSE)
    assert_client_reaches_both(sandbox)
    first, keeps_processes = served(sandbox), runtime != "gvisor"

    with saved_only_files() as said:
        [child] = sandbox.fork()
    with child:
        assert served(sandbox) == first
        assert (served(child) == first, not said) == (keeps_processes, keeps_processes)
        assert_client_reaches_both(child)

    with saved_only_files() as said:
        sandbox.suspend()
        sandbox.wake()
    assert keeps_processes or "Docker is in use" in said[0]
    assert ((woken := served(sandbox)) == first, not said) == (keeps_processes, keeps_processes)
    assert_client_reaches_both(sandbox)

    sandbox.stop()
    sandbox.start_from_disk()
    assert served(sandbox) != woken
    assert_client_reaches_both(sandbox)

    run(sandbox, "cd /app; docker compose down")
    process = sandbox.spawn("sleep 1d")
    with saved_only_files() as said:
        sandbox.suspend()
        sandbox.wake()
    assert not said
    assert [each.id for each in sandbox.processes()] == [process.id]
    process.kill()
    assert run(sandbox, f"docker run --rm {IMAGE} {FETCH}") == "{}"


def test_an_idle_daemon_lets_the_sandbox_be_suspended(docker_server, runtime):
    with docker_server.client.create("docker", runtime=runtime, idle_timeout="1h") as idle:
        run(idle, "docker info")
        idle.set_timeout(15)
        eventually(lambda: idle.info().state == "suspended", "the idle policy")
        idle.set_timeout("1h")
        assert run(idle, "docker ps --quiet") == ""


def test_a_daemon_that_cannot_start_says_why_and_is_tried_again(sandbox):
    sandbox.files.write("/etc/docker/daemon.json", json.dumps({"no-such-option": 1}))
    run(sandbox, "docker info; pkill dockerd; while pgrep -x dockerd; do sleep 0.2; done")
    eventually(lambda: "no-such-option" in sandbox.run("docker ps").stderr, "the daemon's complaint")
    sandbox.files.remove("/etc/docker/daemon.json")
    eventually(lambda: IMAGE in sandbox.run("docker images").stdout, "the daemon")
