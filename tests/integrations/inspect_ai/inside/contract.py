"""What `self_check` leaves out, for a sandbox and for a container. `service` is BusyBox, run by `app`."""

import anyio
import pytest
from evals import eventually
from inspect_ai.util import SandboxTimeoutError, SandboxUserUnsupportedError
from inspect_ai.util._sandbox.limits import override_max_exec_output_size

__all__ = [
    "test_a_cancel_kills_the_command_and_not_its_daemons",
    "test_a_command_that_cannot_start_is_a_result",
    "test_a_timeout_kills_the_children_and_keeps_the_output",
    "test_long_output_keeps_its_end",
    "test_text_stays_text",
]


def gone(seconds):
    return f"! ps | grep -q 'slee[p] {seconds}'"


@pytest.mark.anyio
async def test_long_output_keeps_its_end(service):
    with override_max_exec_output_size(10):
        result = await service.exec(
            ["sh", "-c", "head -c 3000000 /dev/zero; echo -n 0123456789; echo no >&2"]
        )
    assert (result.stdout, result.stderr) == ("0123456789", "no\n")


@pytest.mark.anyio
async def test_a_timeout_kills_the_children_and_keeps_the_output(service):
    with pytest.raises(SandboxTimeoutError) as raised:
        await service.exec(["sh", "-c", "echo so far; setsid sleep 7001 & sleep 7001"], timeout=15)
    assert (raised.value.reason, raised.value.truncated_output) == ("command", "so far\n")
    await eventually(service, gone(7001))


@pytest.mark.anyio
async def test_a_cancel_kills_the_command_and_not_its_daemons(service):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(service.exec, ["sh", "-c", "setsid sleep 7002 >/dev/null 2>&1 & sleep 7003; :"])
        await eventually(service, "[ $(ps | grep -c ' slee[p] 700[23]$') = 2 ]")
        tasks.cancel_scope.cancel()
    await eventually(service, gone(7003))
    assert not (await service.exec(["sh", "-c", gone(7002)])).success


@pytest.mark.anyio
async def test_a_command_that_cannot_start_is_a_result(service):
    missing = await service.exec(["no-such-program"])
    assert (missing.returncode, missing.stdout, "no-such-program" in missing.stderr) == (127, "", True)
    lost = await service.exec(["pwd"], cwd="/no/such/directory")
    assert (lost.returncode, "/no/such/directory" in lost.stderr) == (126, True)
    assert (await service.exec(["echo", "x" * 200_000])).returncode == 126
    assert (await service.exec(["sh", "-c", "/etc/passwd"])).returncode == 126
    assert (await service.exec(["echo"], input=b"unread" * 2**20)).success
    with pytest.raises(SandboxUserUnsupportedError, match="nobody-here"):
        await service.read_file("/etc/passwd", user="nobody-here")


@pytest.mark.anyio
async def test_text_stays_text(service):
    text = "-a $(touch /tmp/ran) `b` \"c\" 'd'\r\n~"
    result = await service.exec(["env"], env={"PATH": "/bin", "DOCKER_HOST": text, "odd'name": "1"})
    assert f"DOCKER_HOST={text}\n" in result.stdout
    assert "odd'name=1\n" in result.stdout
    name = "/tmp/-$(b) 'c'\n*"
    await service.write_file(name, text)
    assert await service.read_file(name) == text
