"""A Pydantic AI agent works in a sandbox, and then tries two changes, each in a fork of it.

Needs `pip install ".[pydantic-ai]"`. The model is scripted: replace it with a real one's name.
"""

import asyncio

from pydantic_ai import Agent, ModelResponse, RunContext, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from space.integrations.pydantic_ai import SpaceSandbox


def scripted(messages, info):
    """Runs the prompt as a command, and answers with its output."""
    last = messages[-1].parts[-1]
    if isinstance(last, ToolReturnPart):
        return ModelResponse([TextPart(last.content.strip())])
    return ModelResponse([ToolCallPart("shell", {"command": last.content})])


async def shell(ctx: RunContext, command: str) -> str:
    """Runs a shell command."""
    result = await ctx.workspace.run(command, shell=True, timeout=60)
    return result.stdout + result.stderr


async def main():
    async with SpaceSandbox(working_dir="/work") as space:
        agent = Agent(FunctionModel(scripted), tools=[shell], capabilities=[space])
        first = await agent.run("echo 'print(6 * 7)' >answer.py; python3 answer.py")
        print("wrote:", first.output)

        history = first.all_messages()
        for change in ("sed -i s/6/7/ answer.py", "sed -i s/7/8/ answer.py"):
            fork = await space.fork(first.workspace.ref)
            attempt = await agent.run(f"{change}; python3 answer.py", message_history=history, workspace=fork)
            print(f"attempt {change!r}:", attempt.output)

        # The history names the first sandbox, which the forks have not changed.
        print("original:", (await agent.run("python3 answer.py", message_history=history)).output)


asyncio.run(main())
