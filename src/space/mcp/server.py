"""Offers the tools, and is the one place where an error becomes a tool's result."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from pydantic import ValidationError

from space import __version__
from space.client.sandboxes import ON_WARNING
from space.mcp import code, commands, file_tools, files, lifecycle, processes, shells
from space.mcp.config import ServerConfig
from space.mcp.tool import Tool, reply
from space.mcp.workspace import Workspace
from space.model.errors import NotReady, SpaceError
from space.model.text import printable
from space.tasks import Tasks

_PROGRESS_INTERVAL_S = 2


def create_server(workspace: Workspace, calls: Tasks) -> Server[Any]:
    config = workspace.config
    offered: list[Tool[Any]] = [
        commands.tool(config),
        shells.tool(config),
        processes.LIST,
        processes.KILL,
        *code.tools(config),
        files.READ,
        files.WRITE,
        file_tools.EDIT,
        files.LIST,
        file_tools.GLOB,
        file_tools.GREP,
        *lifecycle.tools(config),
    ]
    tools = {tool.name: tool for tool in offered}

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[tool.listing() for tool in offered])

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if not (tool := tools.get(params.name)):
            raise MCPError(types.INVALID_PARAMS, f"there is no such tool; there are {', '.join(tools)}")
        # A task of its own: anyio cancels every await of a handler, even those with which the SDK cleans up.
        call, began = calls.start(_call(workspace, tool, params.arguments or {}), tool.name), time.monotonic()
        try:
            while not (await asyncio.wait([call], timeout=_PROGRESS_INTERVAL_S))[0]:
                await context.session.report_progress(time.monotonic() - began, message=workspace.preparing)
        finally:
            if tool.interruptible:
                call.cancel()
        return call.result()

    return Server(
        "space",
        version=__version__,
        instructions=_instructions(config),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def _call(workspace: Workspace, tool: Tool[Any], given: dict[str, Any]) -> types.CallToolResult:
    try:
        # Some models send null for what they mean to leave out.
        arguments = tool.arguments.model_validate(
            {name: value for name, value in given.items() if value is not None}
        )
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        return reply(f"Wrong arguments. {printable('; '.join(problems))}", is_error=True)
    warnings: list[str] = []
    ON_WARNING.set(warnings.append)  # Each call has a task, and so a context, of its own.
    try:
        await workspace.sync()
        result = await tool.call(workspace, arguments)
        await workspace.sync()
    except NotReady as error:
        return reply(f"Not yet: {error.message}", is_error=True)
    except SpaceError as error:
        message = f"Failed: {printable(error.message.strip(), 2000)}"
        with suppress(SpaceError):
            if outcome := await workspace.recover(arguments.sandbox):
                message += f"\n{outcome}"
        return reply(message, is_error=True)
    result.content += reply(*(f"Warning: {printable(warning, 2000)}" for warning in warnings)).content
    return result


def _instructions(config: ServerConfig) -> str:
    lifetime = (
        "" if config.keep or config.sandbox_id else " It is deleted, with its files, when this server exits."
    )
    return (
        "These tools work in a Linux sandbox that is isolated from the user's machine, and has none of its "
        f"files unless they were put there.{lifetime} Its network reaches only what the operator has "
        "allowed, which may be nothing. No tool or command can change that: if a host that you need is "
        "refused, tell the user."
    )
