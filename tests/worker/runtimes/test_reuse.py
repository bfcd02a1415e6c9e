"""Connections to the agent and its file helpers serve one call after another, and carry nothing over."""

import asyncio

import pytest

from space import Forbidden
from space.rpc.agent import pool
from space.rpc.agent.client import AgentClient, CommandSpec
from space.rpc.agent.files import FilesClient
from tests.harness.waiting import WAIT_TIMEOUT_S


def helper_of(files):
    return int(files.read("/proc/self/stat").split()[0])


def test_each_call_has_its_users_current_groups_and_no_others(sandbox):
    root, user = sandbox.files, sandbox.files.as_user("user")
    sandbox.run("echo ours >/ours; chown 0:4321 /ours; chmod 640 /ours").check()
    groups = root.read("/etc/group")
    with pytest.raises(Forbidden):
        user.read("/ours")
    root.write("/etc/group", groups + b"team:x:4321:user\n")
    assert user.read("/ours") == b"ours\n"
    with pytest.raises(Forbidden):
        root.as_user("nobody").read("/ours")
    root.write("/etc/group", groups)
    with pytest.raises(Forbidden):
        user.read("/ours")
    assert root.read("/ours") == b"ours\n"
    with pytest.raises(Forbidden):
        user.read("/proc/self/mem")


def test_an_idle_helper_is_out_of_the_way_and_is_replaced_if_root_kills_it(sandbox):
    user = sandbox.files.as_user("user")
    assert "workload" in user.read_text("/proc/self/cgroup")
    pid = helper_of(user)
    assert "workload" not in sandbox.run(["cat", f"/proc/{pid}/cgroup"]).check().stdout
    assert sandbox.run(["readlink", f"/proc/{pid}/cwd"]).stdout == "/\n"
    assert "not permitted" in sandbox.run(f"kill -9 {pid}", user="user").stderr
    assert sandbox.processes() == []
    sandbox.run(f"kill -9 {pid}; while kill -0 {pid}; do sleep 0.1; done", timeout=WAIT_TIMEOUT_S)
    assert helper_of(user) != pid


def test_calls_share_a_connection_and_a_helper_until_a_save(server, create, monkeypatch):
    monkeypatch.setattr(pool, "KEPT_S", 3600)
    sandbox, connections = create(), []

    def connect():
        connections.append(None)
        return server.worker.connect(sandbox.id)

    # Nobody tells this client of the save, as if the worker's word were late.
    agent = AgentClient(connect, pool=pool.ConnectionPool())
    workers_agent = AgentClient(lambda: server.worker.connect(sandbox.id))

    async def work(user):
        """Returns the helper's pid."""
        files, command = FilesClient(agent, user), CommandSpec(["true"], {}, None, user, None)
        await files.write("small", b"data")
        await files.write("large", bytes(3_000_000))
        async with agent.attach(f"{user}-{len(connections)}", command) as attachment:
            assert (await attachment.wait_exit()).exit_code == 0
        async with files.read("/proc/self/stat") as (_, parts):
            return b"".join([part async for part in parts]).split()[0]

    async def check():
        helper = await work("root")
        assert (await work("user"), len(connections)) == (helper, 1)
        assert not await workers_agent.is_empty()  # Or the worker would throttle the next call.
        await asyncio.to_thread(sandbox.checkpoint, "cut")
        assert (await work("user") != helper, len(connections)) == (True, 2)
        agent.set_keeps_connections(False)
        async with asyncio.timeout(WAIT_TIMEOUT_S):
            while not await workers_agent.is_empty():  # noqa: ASYNC110
                await asyncio.sleep(0.05)

    asyncio.run(check())
