"""Evals whose services are sandboxes of their own."""

import anyio
import pytest
from contract import *  # noqa: F403
from evals import answers, evaluate, live_sandboxes, started, write
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.solver import solver
from inspect_ai.util import ComposeConfig, SandboxUnavailableError, sandbox
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

from space import Client, policy

DOCKERFILE = """
FROM tools
RUN head -c 16 /dev/urandom | md5sum >/built
WORKDIR /work
COPY data .
ENV WHO=image
"""
ONE_SERVICE = """
services:
  agent:
    x-default: true
    image: greeter
    command: sh -c 'sleep 2; touch /tmp/healthy; sleep 999'
    environment:
      GREETING: ${SAMPLE_METADATA_GREETING:-none}
    env_file: vars
    user: app:staff
    working_dir: /new/place
    network_mode: none
    init: true
    cpus: 0.5
    mem_limit: 256m
    healthcheck:
      test: test -e /tmp/healthy
      interval: 60s
  judge:
    image: tools
    network_mode: none
    deploy: {resources: {limits: {cpus: "1", memory: 256M}}}
"""


@pytest.fixture(scope="module")
async def service():
    config = ComposeConfig(services={"default": {"image": "tools", "user": "app", "network_mode": "none"}})
    async with started(config) as environments:
        yield environments["default"]


@pytest.fixture
def no_new_sandboxes():
    before = {each.id for each in live_sandboxes()}
    yield
    assert {each.id for each in live_sandboxes()} <= before


@solver
def calling(function):
    async def solve(state, generate):
        state.output.completion = str(await function())
        return state

    return solve


def own():
    return sandbox().as_type(registry_find_sandboxenv("space")).sandbox


def builds():
    with Client() as client:
        return {each.digest for each in client.templates.list() if each.name.startswith("task-test-a-docker")}


def test_a_dockerfile_is_built_once_and_again_only_after_a_change(tmp_path, capfd, no_new_sandboxes):
    def built():
        samples = [Sample("Go.", files={"given": f"{n} "}, setup="#!/bin/sh\necho set >up") for n in range(3)]
        # Its logs change the build's context as it runs.
        said = answers(
            evaluate(
                tmp_path / "logs", path, "cat given up data; echo $WHO; pwd; cat /built", samples=samples
            )
        )
        assert capfd.readouterr().err.count("FROM tools") == 1
        assert len({each[2:] for each in said}) == 1
        assert [each[0] for each in said] == ["0", "1", "2"]
        return said[0].split()[1:], builds()

    path = write(tmp_path, Dockerfile=DOCKERFILE, data="first\n")
    first, templates = built()
    assert first[:4] == ["set", "first", "image", "/work"]
    assert built() == (first, templates)
    write(tmp_path, data="second\n")
    assert built()[0] == ["set", "second", *first[2:]]


def test_a_compose_files_settings_apply(tmp_path, no_new_sandboxes):
    path = write(tmp_path, compose=ONE_SERVICE, vars="\ufeffFROM_FILE=yes\r\n")
    script = "cat /tmp/started; ls /tmp/healthy; id -un; id -gn; pwd; echo $FROM_FILE"
    samples = [Sample("Go.", metadata={"greeting": word}) for word in ("hello", "bye")]
    said = answers(evaluate(tmp_path, path, script, ("judge", "id -un; pwd; ls /tmp"), samples=samples))
    assert said == [
        f"{word} sh -c sleep 2; touch /tmp/healthy; sleep 999\n"
        "/tmp/healthy\napp\nstaff\n/new/place\nyes\nroot\n/\n"
        for word in ("hello", "bye")
    ]

    async def size():
        return [(await own().info()).resources[key] for key in ("vcpu", "memory_mib")]

    assert answers(evaluate(tmp_path, path, solver=calling(size))) == ["[1, 256]"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("devices: [/dev/kvm]", "cannot honour these Compose keys: services.default.devices"),
        (
            "healthcheck: {test: echo ill; exit 3, interval: 1s}",
            "is unhealthy: its check exited with code 3: ill",
        ),
        (
            "command: sh -c 'echo no; exit 4'\n    healthcheck: {test: exit 1}",
            "default exited with code 4: no",
        ),
        ("x-local: true", "cannot honour services.default.x-local"),
        ("\nx-inspect_docker_sandbox: {unsafe_allow_writable_host_mounts: true}", "cannot honour x-inspect"),
        ("platform: linux/s390x", "services.default.platform"),
        ("user: nobody-here", "nobody-here"),
    ],
)
def test_a_service_that_cannot_work_fails_the_eval_with_the_cause(tmp_path, keys, message, no_new_sandboxes):
    path = write(tmp_path, compose=f"services:\n  default:\n    image: tools\n    {keys}")
    log = evaluate(tmp_path, path)
    assert log.status == "error"
    assert message in log.error.message


@pytest.mark.parametrize(
    ("keys", "variable", "allowed"),
    [
        ("", "", []),
        ("", "a.test b.test", ["a.test", "b.test"]),
        ("\nx-space: {allow: [c.test]}", "", ["c.test"]),
        ("\nx-space: {allow: [c.test]}", "a.test", ["a.test"]),
        ("\n    network_mode: none\nx-space: {allow: [c.test]}", "a.test", []),
        ("\n    networks: [in]\nnetworks: {in: {internal: true}}", "a.test", []),
    ],
)
def test_the_network_is_closed_unless_it_is_opened(tmp_path, monkeypatch, keys, variable, allowed):
    async def hosts():
        egress = (await own().network_policy())["egress"]
        return egress["default_action"], [each["domain"] for each in egress["allow"]]

    monkeypatch.setenv("INSPECT_SPACE_ALLOW", variable)
    path = write(tmp_path, compose=f"services:\n  default:\n    image: tools{keys}")
    assert answers(evaluate(tmp_path, path, solver=calling(hosts))) == [str(("deny", allowed))]


def test_our_configuration_comes_back_from_a_log_and_a_solver_can_roll_back(tmp_path, no_new_sandboxes):
    from space.integrations.inspect_ai import SpaceSandboxConfig

    async def retry():
        await sandbox().write_file("state", "before")
        checkpoint = await own().checkpoint(temporary=True)
        await sandbox().write_file("state", "after")
        await own().rollback(checkpoint)
        return await sandbox().read_file("/root/state"), len(
            (await own().network_policy())["egress"]["allow"]
        )

    config = SpaceSandboxConfig(template="base", network_policy=policy(["a.test"]))
    log = evaluate(tmp_path, config, solver=calling(retry))
    assert answers(log) == ["('before', 1)"]
    assert read_eval_log(log.location).eval.sandbox.config == config


def test_inspects_injected_tools_work(tmp_path, no_new_sandboxes):
    async def remote():
        return (await sandbox().exec_remote(["echo", "injected"], stream=False)).stdout

    assert answers(evaluate(tmp_path, None, solver=calling(remote))) == ["injected\n"]


@pytest.mark.anyio
async def test_a_connection_has_the_ports_and_ends_with_the_sandbox():
    keys = {"image": "tools", "command": "httpd -f -h /etc", "ports": ["8080:80"]}
    keys["healthcheck"] = {"test": "wget -qO- localhost/group || wget -qO- 127.0.0.1/group"}
    async with started(ComposeConfig(services={"default": keys})) as environments:
        service = environments["default"]
        connection = await service.connection(user="app")
        assert connection.command == f"space shell --cwd=/ --user=app {service.sandbox.id}"
        [port] = connection.ports
        async with await anyio.connect_tcp(port.mappings[0].host_ip, port.mappings[0].host_port) as stream:
            await stream.send(b"GET /group HTTP/1.0\r\n\r\n")
            assert b"staff" in b"".join([part async for part in stream])

        await service.sandbox.delete()
        with pytest.raises(ConnectionError):
            await service.connection()
        for call in (service.exec(["echo"]), service.read_file("/etc/group"), service.write_file("a", "")):
            with pytest.raises(SandboxUnavailableError):
                await call


@pytest.mark.anyio
async def test_a_start_that_is_cancelled_leaves_nothing_even_before_the_runs_end(no_new_sandboxes):
    keys = {"image": "tools", "healthcheck": {"test": "exit 1", "interval": "1h"}}
    provider, before = registry_find_sandboxenv("space"), len(live_sandboxes())
    with anyio.fail_after(120):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(provider.sample_init, "test", ComposeConfig(services={"default": keys}), {})
            while len(live_sandboxes()) == before:  # noqa: ASYNC110
                await anyio.sleep(0.01)
            tasks.cancel_scope.cancel()
        while len(live_sandboxes()) > before:  # noqa: ASYNC110
            await anyio.sleep(0.2)
