"""What a task and a user can ask for, and what is refused."""

import asyncio

import pytest
from construction import IMAGE, environment_in, output_of, started
from harbor.environments.base import SandboxBuildFailedError
from harbor.models.task.config import NetworkPolicy

from space import Client
from space.integrations.harbor import SpaceEnvironment

pytestmark = pytest.mark.anyio

PREBUILT = {"docker_image": IMAGE}


@pytest.fixture
def client():
    with Client() as made:
        yield made


@pytest.mark.parametrize(
    ("config", "options", "cause"),
    [
        ({"gpus": 1}, {}, "GPU"),
        ({"tpu": {"type": "v4", "topology": "2x2"}}, {}, "TPU"),
        ({"os": "windows"}, {}, "Windows"),
        ({"cpus": 0.5}, {}, "whole CPU cores"),
        ({"docker_image": None}, {}, "no environment definition"),
        ({}, {"memory_enforcement_policy": "guarantee"}, "memory resource requests"),
        ({}, {"network_policy": NetworkPolicy(network_mode="allowlist", allowed_hosts=["::2"])}, "IPv6"),
        ({}, {"mounts": [{"type": "bind", "source": "/a", "target": "/b"}]}, "--mounts"),
        ({}, {"auto_mounting": True}, "host mounts"),
        ({}, {"stream": True}, "stream mode"),
        ({}, {"max_lifetime": "soon"}, "max_lifetime"),
        (
            {},
            {"credentials": [{"secret": "a", "host": "b", "format": "{}", "query_parameter": "k"}]},
            "format",
        ),
        ({}, {"runtme": "gvisor"}, "Unknown option 'runtme'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_a_start(tmp_path, config, options, cause):
    with pytest.raises((ValueError, RuntimeError, FileNotFoundError), match=cause):
        environment_in(tmp_path, None, PREBUILT | config, **options)


def test_a_wrong_key_stops_the_job_before_its_trials(monkeypatch):
    SpaceEnvironment.preflight({"max_lifetime": 60})
    monkeypatch.setenv("SPACE_API_KEY", "wrong")
    with pytest.raises(SystemExit, match="Cannot use Space"):
        SpaceEnvironment.preflight()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"Dockerfile": f"FROM {IMAGE}\nRUN exit 9"}, "line 2"),
        ({"docker-compose.yaml": f"services: {{main: {{image: '{IMAGE}', devices: [a]}}}}"}, "main.devices"),
    ],
)
async def test_a_definition_that_cannot_be_built_names_its_fault(tmp_path, client, files, cause):
    with pytest.raises(SandboxBuildFailedError, match=cause):
        await environment_in(tmp_path, files).start(False)
    assert client.list(metadata={"harbor_job": "job"}) == []


async def test_a_prebuilt_image_gets_the_tasks_files_in_a_new_workdir(tmp_path):
    async with started(
        environment_in(tmp_path, {"data": "1"}, PREBUILT | {"workdir": "/new"})
    ) as environment:
        await environment.download_file("data", tmp_path / "copy")
        assert (await output_of(environment, "pwd; cat data"), (tmp_path / "copy").read_text()) == (
            "/new\n1",
            "1",
        )


async def test_storage_is_room_beside_the_image_and_memory_is_a_limit(tmp_path, client):
    async with started(environment_in(tmp_path, None, PREBUILT | {"storage_mb": 64})) as environment:
        await output_of(environment, "head -c 48M /dev/urandom >/fits && sync /fits")
        assert (await environment.exec("head -c 1G /dev/urandom >/too-much && sync /too-much")).return_code
        await output_of(environment, "rm /too-much")
        assert (await environment.exec("""python -c 'b"x" * 2**31'""")).return_code
        await output_of(environment, """python -c 'b"x" * 2**27'""")


async def test_the_image_wins_unless_a_build_is_forced_and_files_may_come_from_windows(tmp_path):
    files = {
        "Dockerfile": f"\ufeffFROM {IMAGE}\r\nENV FROM=dockerfile",
        "docker-compose.yaml": "\ufeffservices:\r\n  main:\r\n    environment: [A=task, B=task]",
    }
    (extra := tmp_path / "extra.yaml").write_text("services: {main: {environment: {B: extra}}}")
    for is_forced, source in ((False, "image"), (True, "dockerfile")):
        made = environment_in(tmp_path, files, PREBUILT, extra_docker_compose=[extra])
        async with started(made, is_forced):
            assert await output_of(made, "echo ${FROM-image} $A $B") == f"{source} task extra\n"


async def test_a_build_goes_on_when_the_trial_that_began_it_gives_up(tmp_path, client):
    files = {"Dockerfile": f"FROM {IMAGE}\nRUN until [ -e /go ]; do sleep 0.2; done"}
    first, second = environment_in(tmp_path, files), environment_in(tmp_path, files)
    starts = [asyncio.ensure_future(each.start(False)) for each in (first, second)]
    try:
        while not (building := client.list(state="running")):
            assert not starts[1].done(), starts[1].exception()
            await asyncio.sleep(0.2)
        starts[0].cancel()
        await asyncio.wait(starts[:1])
        client.connect(building[0].id).files.write("/go", "")
        await asyncio.wait_for(starts[1], 120)
        await output_of(second, "test -f /go")
    finally:
        for start in starts:
            start.cancel()
        await asyncio.wait(starts)
        await second.stop(delete=True)


async def test_a_sandbox_that_is_not_to_be_deleted_keeps_its_files(tmp_path, client):
    environment = environment_in(tmp_path, None, PREBUILT)
    await environment.start(False)
    await output_of(environment, "echo kept >/file")
    await environment.stop(delete=False)
    [info] = client.list(metadata={"harbor_job": "job", "harbor_trial": "task__1"})
    with client.connect(info.id) as sandbox:
        assert info.state == "stopped"
        sandbox.start_from_disk()
        assert sandbox.files.read_text("/file") == "kept\n"
