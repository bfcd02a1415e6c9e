"""What the operator decides, and what is left afterwards."""

import asyncio
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from unittest.mock import AsyncMock

import pytest
from mcp import Client

from space import AsyncClient, policy
from space.client.sandboxes import ON_QUEUED
from space.mcp.config import ServerConfig
from space.mcp.server import create_server
from space.mcp.workspace import Workspace
from space.model.errors import CapacityUnavailable, HostError, NotReady
from space.tasks import Tasks
from tests.harness.mcp import TOKEN, listening, over_http, over_stdio, text_of
from tests.harness.waiting import WAIT_TIMEOUT_S, eventually, until

pytestmark = pytest.mark.anyio

OURS = {"made_by": "space mcp"}


def checkpoints(server):
    return [snapshot.name for snapshot in server.client.snapshots() if snapshot.name]


async def test_the_operators_flags_hold_in_forks_too_and_all_is_gone_at_exit(server):
    flags = ("-t", "base", "--allow", "example.com", "-e", "MODE=test", "--user", "user")
    async with over_stdio(server, *flags, mode="legacy") as agent:
        await agent.client.list_tools()
        assert server.client.list(metadata=OURS) == []
        await agent.call("checkpoint", name="first")
        await agent.call("fork")
        assert await agent.output("echo $MODE $(id -un)", sandbox="fork-1") == "test user"
        assert "Permission denied" in await agent.refused("write_file", path="/etc/x", content="")
        with server.client.create(network_policy=policy(["example.com"])) as same:
            made = [server.client.connect(info.id) for info in server.client.list(metadata=OURS)]
            assert [each.network_policy() for each in made] == [same.network_policy()] * 2
    eventually(lambda: not server.client.list(metadata=OURS), "the sandboxes to go")
    assert checkpoints(server) == []


async def test_a_kept_sandbox_can_be_given_to_the_next_server_which_leaves_it(server):
    async with over_stdio(server, "-t", "base", "--keep", "--max-forks", "0") as agent:
        assert "fork" not in [tool.name for tool in (await agent.client.list_tools()).tools]
        await agent.call("write_file", path="note", content="kept")
        await agent.call("checkpoint", name="old")
    (kept,), (old,) = server.client.list(metadata=OURS), checkpoints(server)

    async with over_stdio(server, "--sandbox", kept.id) as agent:
        assert await agent.call("read_file", path="note") == "kept"
        assert "no checkpoint" in await agent.refused("rollback", checkpoint=old)
        assert "has no code interpreter" in await agent.refused("run_code", code="1")
        await agent.call("checkpoint", name="old")
    assert [info.state for info in server.client.list(metadata=OURS)] == ["running"]
    assert checkpoints(server) == [old]


@pytest.mark.slow
async def test_an_operations_warning_is_in_the_tools_result(server):
    server.client.volumes.create("warned", size_mib=64)
    with server.client.create(volumes={"/data": "warned"}) as given:
        async with over_stdio(server, "--sandbox", given.id) as agent:
            assert "Warning: a new sandbox has only a copy of volume warned" in text_of(
                await agent.result("fork")
            )
            assert "Warning" not in text_of(await agent.result("list_files"))
    server.client.volumes.delete("warned")


async def test_what_a_killed_server_made_does_not_last(server):
    with server.client.create() as sandbox:
        own = sandbox.checkpoint("space-mcp-temporary.0123abcd.mine")
    with listening(server, "-t", "base", "--orphan-timeout", "16s") as (process, url):
        async with over_http(url) as agent:
            await agent.call("run_command", command="sleep 1000", background=True)
            await agent.call("checkpoint", name="left")
        deadlines = set()

        def is_renewed_twice():
            [info] = server.client.list(metadata=OURS)
            assert info.state == "running"
            deadlines.add(info.expires_at)
            return len(deadlines) > 3  # One change may be the command's own activity, which is written late.

        eventually(is_renewed_twice, "the server to renew its sandbox")
        assert len(checkpoints(server)) == 2
        process.kill()
    eventually(lambda: not server.client.list(metadata=OURS), "the orphan to go")
    eventually(lambda: checkpoints(server) == [own.name], "its checkpoint to go, and no other")
    server.client.delete_snapshot(own)


@pytest.mark.slow
async def test_it_starts_the_local_server_and_writes_only_protocol(own_server):
    request = (
        b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"list_files","_meta":%s}}\n'
        % (
            b'{"io.modelcontextprotocol/protocolVersion":"2026-07-28",'
            b'"io.modelcontextprotocol/clientCapabilities":{}}'
        )
    )
    with own_server.spawn("mcp", "-t", "base", stdin=subprocess.PIPE, bufsize=0) as process:
        line = b"Not yet"
        while b"Not yet" in line:
            process.stdin.write(request)
            line = process.stdout.readline()
            assert line.startswith(b'{"jsonrpc"')
        assert b'"isError":false' in line
        process.send_signal(signal.SIGTERM)  # With its input still open.
        assert process.stdout.read() == b""
        assert b"Space is up" in process.stderr.read()
    assert process.returncode == -signal.SIGTERM
    assert own_server.cli("ls", "-q").stdout == ""


async def test_a_slow_start_reports_progress_and_then_asks_for_another_call(monkeypatch):
    monkeypatch.setattr("space.mcp.server._PROGRESS_INTERVAL_S", 0.1)
    released, starts, messages = threading.Event(), [], []

    def ensure_server():
        starts.append(1)
        released.wait()
        raise HostError("the disk is full", hint="Free some.")

    async def on_progress(progress, total, message):
        messages.append(message)

    plan = ServerConfig(
        "base", {}, None, None, False, 60, 60, 1000, 1000, 0, 0, ensure_server, startup_wait_s=2.3
    )
    async with Workspace(plan) as workspace, Client(create_server(workspace, Tasks())) as client:
        first = await client.call_tool("list_files", progress_callback=on_progress)
        released.set()
        second = await client.call_tool("list_files")
    assert messages[-1] == "starting Space"
    assert first.is_error
    assert "repeat this call" in text_of(first)
    assert "the disk is full Free some." in text_of(second)
    assert starts == [1]


def hasty(**options):
    return ServerConfig(
        "base", options, None, None, False, 600, 60, 1000, 1000, 2, 0, lambda: None, startup_wait_s=0.1
    )


async def test_a_call_says_that_its_sandbox_waits_for_room(api, organization, monkeypatch):
    monkeypatch.setenv("SPACE_API_URL", api.url)
    monkeypatch.setenv("SPACE_API_KEY", organization.admin["key"])
    async with (
        asyncio.timeout(WAIT_TIMEOUT_S),
        Workspace(hasty(queue_timeout="1h")) as workspace,
        Client(create_server(workspace, Tasks())) as client,
    ):
        while "Now at: waiting for room" not in (said := text_of(await client.call_tool("list_files"))):
            assert "repeat this call" in said
    eventually(lambda: not organization.client.list(), "the sandbox to go")


async def test_a_fork_does_not_wait_long_for_room_since_no_other_can_be_discarded_meanwhile(monkeypatch):
    async def fork(*_, **__):
        ON_QUEUED.get()("waiting for room: the host is full")
        await asyncio.Event().wait()

    async def fork_once_open():
        with suppress(NotReady):
            return await workspace.fork("main", 1)

    sandbox, client = AsyncMock(fork=fork), AsyncMock(AsyncClient)
    sandbox.info.return_value.metadata, client.create.return_value = {}, sandbox
    monkeypatch.setattr("space.mcp.workspace.AsyncClient", lambda: client)
    async with asyncio.timeout(WAIT_TIMEOUT_S), Workspace(hasty()) as workspace:
        with pytest.raises(CapacityUnavailable, match="too long waiting for room"):
            await until(fork_once_open)
    sandbox.delete.assert_awaited_once()


@pytest.mark.parametrize(
    ("flags", "token", "complaint"),
    [
        ("--http", "", "needs a token"),
        ("--http", "too-short", "needs a token"),
        ("--port 0", TOKEN, "needs --http"),
        ("--sandbox work --deny example.com", "", "cannot go with --sandbox"),
        ("--policy -", "", "carries the protocol"),
    ],
)
def test_flags_that_would_not_do_what_they_say_are_refused(api, flags, token, complaint):
    done = api.cli("mcp", *flags.split(), SPACE_MCP_TOKEN=token)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


def test_other_commands_do_not_load_it():
    script = (
        "import sys; from space.cli.main import build_app; build_app(); "
        "sys.exit(bool({'mcp', 'space.mcp'} & {*sys.modules}))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
