"""An agent leaves a Python prompt open. Two later runs each go on from a checkpoint of it.

The model is scripted, so this needs no model service. See docs/integrations/openai-agents.md.
"""

import asyncio
import json
import re

from agents import RunConfig, Runner, set_tracing_disabled
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call

from space.integrations.openai_agents import SpaceSandboxClient, SpaceSandboxClientOptions


def agent_that(first_tool, arguments):
    """Calls a tool, waits for the prompt to print a total, and answers with it."""

    def respond(call):
        printed = "".join(item.get("output", "") for item in call.input)
        if total := re.search(r"total=(\d+)\s", printed):
            return [assistant_message(total[1])]
        poll = {"session_id": int(re.search(r"session ID (\d+)", printed)[1])}
        return [function_call("write_stdin", poll, call_id=f"poll-{len(call.input)}")]

    steps = [[function_call(first_tool, arguments, call_id="first")], *[ModelStep(responder=respond)] * 9]
    return SandboxAgent(name="analyst", model=ScriptedModel(steps))


async def main():
    set_tracing_disabled(True)
    client = SpaceSandboxClient()
    options = SpaceSandboxClientOptions(on_exit="checkpoint", metadata={"example": "openai-agents"})
    manifest = Manifest(entries={"load.py": File(content=b"total = 41\nprint(f'{total=}')\n")})

    async with await client.create(manifest=manifest, options=options) as session:
        agent = agent_that("exec_command", {"cmd": "python3 -i load.py", "tty": True, "yield_time_ms": 500})
        config = RunConfig(sandbox=SandboxRunConfig(session=session))
        print("first run:", (await Runner.run(agent, "Load the data.", run_config=config)).final_output)
    saved = json.dumps(client.serialize_session_state(session.state))  # It holds no key.

    # Each resume is a new sandbox in which the prompt still runs, and `total` is still 41.
    state = client.deserialize_session_state(json.loads(saved))
    [prompt] = state.commands
    for number in range(2):
        async with await client.resume(state) as retry:
            agent = agent_that(
                "write_stdin", {"session_id": prompt, "chars": "total += 1; print(f'{total=}')\n"}
            )
            config = RunConfig(sandbox=SandboxRunConfig(session=retry))
            print(f"retry {number}:", (await Runner.run(agent, "Add one.", run_config=config)).final_output)
        await client.discard(retry.state)
    await client.discard(state)


asyncio.run(main())
