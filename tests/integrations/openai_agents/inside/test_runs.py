"""Whole runs of a sandbox agent, with a scripted model."""

import asyncio
import json
import os
import re

import pytest
from agents import MaxTurnsExceeded, RunConfig, Runner, RunState, function_tool
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.sandbox.snapshot import LocalSnapshot
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from openai.types.responses import ResponseCustomToolCall

from space.integrations.openai_agents import SpaceSandboxClient, workspace

pytestmark = pytest.mark.anyio

PATCH = "*** Begin Patch\n*** Update File: sum.py\n@@\n-print(1 - 2)\n+print(1 + 2)\n*** End Patch\n"


def shell(call_id, cmd, **arguments):
    arguments = {"cmd": cmd, "yield_time_ms": 30_000} | arguments
    return [function_call("exec_command", arguments, call_id=call_id)]


def outputs(result):
    return [str(item.output) for item in result.new_items if item.type == "tool_call_output_item"]


def config(client, **sandbox):
    return RunConfig(sandbox=SandboxRunConfig(client=client, **sandbox), tracing_disabled=True)


async def test_an_agent_patches_a_file_and_runs_it(client, options):
    patch = ResponseCustomToolCall(type="custom_tool_call", name="apply_patch", call_id="patch", input=PATCH)
    steps = [[patch], shell("run", "python3 sum.py; exit 7"), [assistant_message("done")]]
    manifest = Manifest(entries={"sum.py": File(content=b"print(1 - 2)\n")})
    agent = SandboxAgent(name="coder", model=ScriptedModel(steps), default_manifest=manifest)
    result = await Runner.run(agent, "Mend it.", run_config=config(client, options=options()))
    assert result.final_output == "done"
    assert re.search(r"exited with code 7\nOutput:\n3\n$", outputs(result)[1])


@pytest.mark.parametrize("user", ["user", "newcomer"])
async def test_an_agent_runs_as_a_user_that_may_exist(client, options, user):
    agent = SandboxAgent(
        name="coder", model=ScriptedModel([shell("who", "whoami"), [assistant_message("")]]), run_as=user
    )
    result = await Runner.run(agent, "", run_config=config(client, options=options()))
    assert outputs(result)[0].endswith(f"\n{user}\n")


async def test_a_run_that_waits_for_approval_resumes_with_its_terminal(options, space, label):
    @function_tool(needs_approval=True)
    def deploy() -> str:
        return "deployed"

    def answer(call):
        session_id = int(re.search(r"session ID (\d+)", json.dumps(call.input))[1])
        arguments = {"session_id": session_id, "chars": "now\n", "yield_time_ms": 30_000}
        return [function_call("write_stdin", arguments, call_id="type")]

    def new_client():
        key, logins = os.environ["SPACE_API_KEY"], {"registry.test": ("me", "registry-login")}
        return SpaceSandboxClient(api_key=key, env={"TOKEN": "only-" + "in-env"}, logins=logins)

    steps = [
        shell("ask", 'kept=$$; read line; echo "$line $((kept - $$)) ${#TOKEN}"', tty=True, yield_time_ms=0),
        [function_call("deploy", {}, call_id="deploy")],
        ModelStep(responder=answer),
        [assistant_message("done")],
    ]
    agent = SandboxAgent(name="coder", model=ScriptedModel(steps), tools=[deploy])
    first = await Runner.run(agent, "", run_config=config(new_client(), options=options(on_exit="suspend")))
    assert [each.state for each in space.list(metadata=label)] == ["suspended"]
    saved = first.to_state().to_string()
    for secret in (os.environ["SPACE_API_KEY"], "only-in-env", "registry-login"):
        assert secret not in saved

    state = await RunState.from_string(agent, saved)
    state.approve(state.get_interruptions()[0])
    second = await Runner.run(agent, state, run_config=config(client := new_client()))
    assert "now 0 11" in outputs(second)[-1]
    await client.discard(
        client.deserialize_session_state(second.to_state().to_json()["sandbox"]["session_state"])
    )


@pytest.mark.parametrize("on_exit", ["delete", "suspend", "checkpoint"])
async def test_a_cancelled_run_leaves_nothing(client, options, space, label, on_exit):
    agent = SandboxAgent(name="coder", model=ScriptedModel([shell(str(n), "sleep 3600") for n in range(9)]))
    snapshots = space.snapshots()
    run = asyncio.ensure_future(
        Runner.run(agent, "", run_config=config(client, options=options(on_exit=on_exit)))
    )

    def is_sleeping():
        running = space.list(metadata=label, state="running")
        return running and any(
            "sleep 3600" in each.command for each in space.connect(running[0].id).processes()
        )

    while not run.done() and not await asyncio.to_thread(is_sleeping):  # noqa: ASYNC110
        await asyncio.sleep(0.1)
    run.cancel()
    with pytest.raises(asyncio.CancelledError):
        await run
    assert space.list(metadata=label) == []
    assert [each for each in space.snapshots() if each not in snapshots] == []


@pytest.mark.parametrize("on_exit", ["suspend", "checkpoint"])
async def test_a_run_that_raises_keeps_only_what_an_earlier_state_names(
    client, options, space, label, on_exit
):
    def run(steps, **sandbox):
        agent = SandboxAgent(name="coder", model=ScriptedModel(steps))
        return Runner.run(agent, "", max_turns=1, run_config=config(client, **sandbox))

    def kept():
        return {
            each.id for each in (*space.list(metadata=label), *(it for it in space.snapshots() if it.name))
        }

    before = kept()
    try:
        await run([shell("1", "true")], options=options(on_exit=on_exit))
    except MaxTurnsExceeded:
        assert kept() == before
        # A retry that succeeds, though an exception is being handled.
        result = await run([[assistant_message("done")]], options=options(on_exit=on_exit))
    state = client.deserialize_session_state(result.to_state().to_json()["sandbox"]["session_state"])
    with pytest.raises(MaxTurnsExceeded):
        await run([shell("1", "true")], session_state=state)
    assert kept() - before == {state.sandbox_id or state.checkpoint_id}
    await client.discard(state)


async def test_a_workspace_that_is_too_large_for_a_tar_is_still_suspended(
    client, options, monkeypatch, caplog
):
    monkeypatch.setattr(workspace, "MAX_ARCHIVE_BYTES", 1)
    agent = SandboxAgent(name="coder", model=ScriptedModel([[assistant_message("done")]]))
    result = await Runner.run(agent, "", run_config=config(client, options=options(on_exit="suspend")))
    state = client.deserialize_session_state(result.to_state().to_json()["sandbox"]["session_state"])
    assert state.sandbox_id
    assert "the workspace has over" in caplog.text
    await client.discard(state)


async def test_a_snapshot_store_that_fails_costs_no_sandbox(client, options, monkeypatch, caplog):
    async def persist(*_, **__):
        raise OSError("no space left on device")

    monkeypatch.setattr(LocalSnapshot, "persist", persist)
    agent = SandboxAgent(name="coder", model=ScriptedModel([[assistant_message("done")]]))
    result = await Runner.run(agent, "", run_config=config(client, options=options(on_exit="suspend")))
    state = client.deserialize_session_state(result.to_state().to_json()["sandbox"]["session_state"])
    assert state.sandbox_id
    assert "no space left" in caplog.text
    await client.discard(state)


async def test_a_streamed_run_that_raises_has_a_state_for_its_sandbox(client, options, space, label):
    agent = SandboxAgent(name="coder", model=ScriptedModel([shell("1", "true")]))
    run_config = config(client, options=options(on_exit="suspend"))
    result = Runner.run_streamed(agent, "", max_turns=1, run_config=run_config)
    with pytest.raises(MaxTurnsExceeded):
        async for _ in result.stream_events():
            pass
    state = client.deserialize_session_state(result.to_state().to_json()["sandbox"]["session_state"])
    assert [(each.id, each.state) for each in space.list(metadata=label)] == [(state.sandbox_id, "suspended")]
    await client.discard(state)
