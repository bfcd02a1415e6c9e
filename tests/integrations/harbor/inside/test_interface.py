"""What agents and verifiers call. LAYOUT says whether `main` is a sandbox, or a container beside another."""

import asyncio
import os

import pytest
from construction import IMAGE, environment_in, output_of, started

from space.integrations.environments import ServiceDown

pytestmark = pytest.mark.anyio

HAS_DOCKER = os.environ["LAYOUT"] == "docker"
DOCKERFILE = f"""
FROM {IMAGE}
WORKDIR /app
USER nobody
ENTRYPOINT ["sh", "-c", "echo $GIVEN $* >/tmp/entry; exec \\"$@\\"", "entry"]
CMD ["false"]
"""
COMPOSE = f"""
services:
  other:
    image: {IMAGE}
    command: sleep infinity
    init: true
    environment: ["SEEN=${{GIVEN}} ${{MEMORY}} ${{HOME:-unset}}"]
    volumes: ["${{HOST_AGENT_LOGS_PATH}}:/shared"]
"""


@pytest.fixture(scope="module")
async def environment(tmp_path_factory):
    files = {"Dockerfile": DOCKERFILE} | ({"docker-compose.yaml": COMPOSE} if HAS_DOCKER else {})
    async with started(
        environment_in(tmp_path_factory.mktemp("task"), files, {"env": {"GIVEN": "$a"}})
    ) as made:
        yield made


async def until(environment, condition):
    await output_of(environment, f"until {condition}; do sleep 0.2; done")


async def test_the_entrypoint_runs_with_the_tasks_variables_and_without_the_cmd(environment):
    await until(environment, "[ -s /tmp/entry ]")
    assert await output_of(environment, "cat /tmp/entry") == "$a sh -c sleep infinity\n"


async def test_a_command_has_its_streams_and_exit_code(environment):
    result = await environment.exec(r"[[ -n $BASH ]] && printf 'out\xff'; echo err >&2; exit 7")
    assert (result.stdout, result.stderr, result.return_code) == ("out\ufffd", "err\n", 7)


async def test_users_directories_and_variables_take_harbors_precedence(environment):
    report = "echo $(id -u) $PWD $GIVEN"
    assert await output_of(environment, report) == "65534 /app $a\n"
    with environment.with_default_user(1234):
        assert await output_of(environment, report, cwd="/tmp", env={"GIVEN": "b"}) == "1234 /tmp b\n"
        with environment.scoped_exec_env({"GIVEN": "c"}):
            assert await output_of(environment, report, user=0, env={"GIVEN": "b"}) == "0 /app c\n"


async def test_output_is_streamed_in_whole_characters(environment):
    pieces = []

    async def take(text, stream):
        pieces.append((stream, text))
        await environment.exec("touch /tmp/taken")

    command = r"printf 'a\xc3'; until [ -e /tmp/taken ]; do sleep 0.1; done; printf '\xa9'"
    with environment.scoped_output_callback(take):
        assert await output_of(environment, command) == "aé"
    assert pieces == [("stdout", "a"), ("stdout", "é")]


async def test_a_timeout_ends_the_command(environment):
    with pytest.raises(RuntimeError, match="timed out after 1 seconds"):
        await environment.exec("sleep 3001; true", timeout_sec=1)
    await until(environment, "! pgrep -fx 'sleep 3001'")


async def test_an_agent_that_runs_out_of_time_ends_and_its_daemon_stays_for_the_verifier(environment):
    agent = asyncio.ensure_future(environment.exec("setsid -f sleep 3002 &>/dev/null; sleep 3003; true"))
    await until(environment, "pgrep -fx 'sleep 3002' && pgrep -fx 'sleep 3003'")
    agent.cancel()
    await asyncio.wait([agent])
    await until(environment, "! pgrep -fx 'sleep 3003'")
    assert await output_of(environment, "pgrep -cfx 'sleep 3002'") == "1\n"


async def test_a_command_returns_although_its_server_holds_its_output(environment):
    assert await output_of(environment, "sleep 3004 & echo started") == "started\n"
    await until(environment, "pgrep -fx 'sleep 3004'")


async def test_uploads_keep_modes_and_leave_the_targets_own(environment, tmp_path):
    (script := tmp_path / "run it").write_text("#!/bin/sh\necho ran")
    script.chmod(0o755)
    (tmp_path / "empty").mkdir()
    await environment.upload_dir(tmp_path, "/logs/artifacts")
    for target in ("/new/name", "/new/dir/", "/new"):
        await environment.upload_file(script, target)
    ran = "/new/name; '/new/dir/run it'; '/new/run it'; '/logs/artifacts/run it'; stat -c %a /logs/artifacts"
    assert await output_of(environment, ran) == "ran\n" * 4 + "777\n"
    await output_of(environment, "test -d /logs/artifacts/empty")


async def test_downloads_merge_and_bring_no_link_to_the_users_files(environment, tmp_path):
    script = (
        "echo hi >file; chmod 600 file; ln -s file near; ln -s /etc/passwd far; ln -s ../x up; mkfifo pipe"
    )
    await output_of(environment, script, cwd="/logs/verifier", user="root")
    (tmp_path / "mine").touch()
    await environment.download_dir("/logs/verifier", tmp_path)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["file", "mine", "near"]
    await environment.download_file("/logs/verifier/near", tmp_path / "copy")
    assert (tmp_path / "copy").read_text() == "hi\n"
    with pytest.raises(FileNotFoundError):
        await environment.download_file("/missing", tmp_path / "missing")


async def test_another_service_outlives_main_or_is_not_there(environment, tmp_path):
    if not HAS_DOCKER:
        with pytest.raises(ServiceDown, match="other is not running"):
            await environment.service_exec("true", service="other")
        return
    await output_of(environment, "echo from main >/logs/agent/note")
    await environment.stop_service("main")
    with environment.with_default_user("nobody"):
        report = await output_of(environment, "echo $(id -u) $PWD $SEEN ${GIVEN-none}", service="other")
    assert report == "0 / $a 512M unset none\n"
    await environment.service_download_dir("/shared", tmp_path, service="other")
    assert (tmp_path / "note").read_text() == "from main\n"
    with pytest.raises(ServiceDown):
        await environment.exec("true")
