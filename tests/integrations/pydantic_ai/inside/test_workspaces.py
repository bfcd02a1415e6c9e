"""What the conformance suite leaves out."""

import asyncio
import errno
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from pydantic_ai import Agent, AgentSpec, RunContext
from pydantic_ai.models.test import TestModel
from pydantic_ai.workspaces import Workspace, WorkspaceRef, WorkspaceTimeoutError, WorkspaceUnavailableError

from space import Client, Sandbox, policy
from space.integrations.pydantic_ai import SpaceSandbox, SpaceSandboxBackend

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def workspace(space):
    return Workspace(space.backend())


def counting_agent(capability):
    agent = Agent(TestModel(), capabilities=[capability])

    @agent.tool
    async def count(ctx: RunContext) -> str:
        return (await ctx.workspace.run("echo >>count; wc -l <count", shell=True)).stdout.strip()

    return agent


def ids():
    return {info.id for info in Client().list()}


async def test_the_next_turn_wakes_the_conversations_sandbox(space):
    agent = counting_agent(space)
    first = await agent.run("count")
    await (await first.workspace.backend.sandbox()).suspend()
    second = await agent.run("count", workspace=first.workspace.ref)
    other = await agent.run("count")
    assert [run.output for run in (first, second, other)] == [f'{{"count":"{n}"}}' for n in (1, 2, 1)]
    continued = await agent.run("go on", message_history=first.all_messages())
    assert continued.workspace.ref == first.workspace.ref


async def test_leaving_the_block_deletes_its_sandboxes_even_when_cancelled(workspace):
    await workspace.working_dir()
    before = ids()
    with anyio.CancelScope() as scope:
        async with SpaceSandbox() as space:
            await space.fork((await counting_agent(space).run("count")).workspace.ref)
            await space.backend(workspace.ref).working_dir()
            assert len(ids() - before) == 2
            scope.cancel()
            await anyio.sleep_forever()
    assert ids() == before


async def test_options_reach_the_sandbox():
    options = {"metadata": {"team": "a"}, "max_lifetime": "1h"}
    allowed = policy(["example.com"])
    async with SpaceSandbox(
        env={"A": "1", "B": "1"}, working_dir="/srv/new", network_policy=allowed, options=options
    ) as space:
        result = await (backend := space.backend()).run('echo "$A$B $PWD"', shell=True, env={"B": "2"})
        assert result.stdout == "12 /srv/new\n"
        assert (await (sandbox := await backend.sandbox()).info()).metadata["team"] == "a"
        assert "example.com" in str(await sandbox.network_policy())


async def test_there_is_no_network_by_default(workspace):
    assert await (await workspace.backend.sandbox()).network_policy() is None


async def test_a_timeout_keeps_the_output(workspace):
    with pytest.raises(WorkspaceTimeoutError) as raised:
        await workspace.run("echo so far; sleep 1000", shell=True, timeout=12)
    assert raised.value.stdout == "so far\n"


async def test_a_signal_is_a_result(workspace):
    assert (await workspace.run("kill -9 $$", shell=True)).exit_code == 137


async def test_links_are_followed_except_by_remove(workspace):
    await workspace.run("printf 12345 >file; ln -s file link; ln -s no dangling; ln -s loop loop", shell=True)
    await workspace.run(["ln", "-s", ".", "here"])
    assert (await workspace.stat("link")).size == 5
    assert [await workspace.exists(name) for name in ("link", "dangling", "loop")] == [True, False, False]
    with pytest.raises(OSError, match="loop") as raised:
        await workspace.stat("loop")
    assert raised.value.errno == errno.ELOOP
    await workspace.run(["ln", "-s", "..", "up"])
    with pytest.raises(ValueError, match="working directory"):
        await workspace.remove("up/user")
    for name in ("here", "up", "dangling"):
        await workspace.remove(name)
    assert await workspace.read_text("file") == "12345"


async def test_bad_arguments_are_value_errors(workspace):
    for call in (workspace.read_bytes("a\0b"), workspace.run(["echo", "a\0b"])):
        with pytest.raises(ValueError, match="NUL"):
            await call


async def test_a_ref_is_an_id_and_never_a_name(space):
    with Sandbox.create(name="precious") as sandbox:
        for unknown in ("precious", "../x", ""):
            with pytest.raises(WorkspaceUnavailableError):
                await space.backend(WorkspaceRef(provider="space", id=unknown)).working_dir()
        backend = space.backend(WorkspaceRef(provider="space", id=sandbox.id))
        assert await backend.working_dir() == "/home/user"
        for action, state in ((sandbox.pause, "paused"), (sandbox.stop, "stopped")):
            action()
            with pytest.raises(WorkspaceUnavailableError, match=state):
                await backend.run(["true"])


async def test_mistakes_are_named(space):
    with pytest.raises(WorkspaceUnavailableError, match="no-such-template"):
        await SpaceSandboxBackend("no-such-template").working_dir()
    with pytest.raises(ValueError, match="absolute"):
        SpaceSandbox(working_dir="src")
    with pytest.raises(TypeError, match="memory_mb"):
        SpaceSandbox(options={"memory_mb": 1})
    with pytest.raises(ValueError, match="e2b"):
        await space.destroy(WorkspaceRef(provider="e2b", id="x"))
    with pytest.raises(ValueError, match="None"):
        await space.fork(None)
    assert space.get_workspace(None, ref=WorkspaceRef(provider="e2b", id="x")) is None


def test_an_agents_spec_can_name_it():
    spec = {"model": "test", "capabilities": [{"SpaceSandbox": {"user": "user", "authority": "none"}}]}
    result = Agent.from_spec(spec, custom_capability_types=[SpaceSandbox]).run_sync("hello")
    assert isinstance(result.workspace.backend, SpaceSandboxBackend)
    assert (result.workspace.authority, result.workspace.ref) == ("none", None)
    assert "network_policy" in str(AgentSpec.model_json_schema_with_capabilities([SpaceSandbox]))


def test_a_backend_outlasts_an_event_loop():
    def in_new_loop(work):
        with ThreadPoolExecutor() as pool:
            return pool.submit(asyncio.run, work).result()

    backend = SpaceSandboxBackend()
    in_new_loop(backend.write_bytes("/tmp/note", b"kept"))
    assert in_new_loop(backend.read_bytes("/tmp/note")) == b"kept"
    Sandbox.connect(backend.ref.id).delete()
