"""The tool that runs commands in a shell that lasts."""

import asyncio
from contextlib import suppress
from functools import partial

from mcp import types
from pydantic import Field

from space.client import AsyncSandbox
from space.mcp.commands import capture, exit_summary, sections
from space.mcp.config import ServerConfig
from space.mcp.tool import TimedArguments, Tool, reply
from space.mcp.workspace import Workspace
from space.model.errors import FailedPrecondition, NotFound

_STATE_IS_LOST = "A new one is open, without the old one's directory, variables and functions"


class RunInShellArguments(TimedArguments):
    command: str = Field(min_length=1, description="A shell command line, or a script of several lines.")
    restart: bool = Field(False, description="First replace the shell with a new one.")


def tool(config: ServerConfig) -> Tool[RunInShellArguments]:
    return Tool(
        "run_in_shell",
        "Run a command in the persistent shell",
        "Like run_command, but in one shell that lasts: `cd`, variables, functions and an activated virtual "
        "environment carry over to the next call, also through a checkpoint, a rollback or a fork. "
        f"Calls run one at a time, and get no input. One is stopped after {config.timeout_s:g} seconds "
        "unless you give timeout_seconds, and the shell keeps its state. Under bash, `exit` and a failure "
        "under `set -e` end only the call. For a server or a long job, write "
        "`COMMAND >/tmp/NAME.log 2>&1 &`.",
        RunInShellArguments,
        partial(_run, asyncio.Lock()),
        destructive=True,
        open_world=True,
    )


async def _run(
    opening: asyncio.Lock, workspace: Workspace, arguments: RunInShellArguments
) -> types.CallToolResult:
    timeout_s = arguments.timeout_seconds or workspace.config.timeout_s
    sandbox = await workspace.sandbox(arguments.sandbox)
    shell, notes = sandbox.shell(workspace.shell_name), []
    async with opening:
        if arguments.restart:
            with suppress(NotFound):
                await shell.close()
        try:
            why = await _replace_if_ended(workspace, sandbox)
        except NotFound:
            await sandbox.open_shell(shell.name, user=workspace.config.user)
            why, notes = None, ["This is a new shell."]
    if why and not arguments.restart:  # The command may rely on the old directory.
        raise FailedPrecondition(f"nothing was run, since the shell had ended: {why}. {_STATE_IS_LOST}")

    result, shown = await capture(
        workspace, sandbox, shell.stream(arguments.command, timeout=timeout_s), timeout_s
    )
    async with opening:
        if why := await _replace_if_ended(workspace, sandbox):
            notes.append(f"The shell has ended: {why}. {_STATE_IS_LOST}.")
    summary = exit_summary(result, timeout_s, "run it with &")
    return reply("\n".join([summary, *notes, *sections(shown)]), is_error=result.status == "timed_out")


async def _replace_if_ended(workspace: Workspace, sandbox: AsyncSandbox) -> str | None:
    """Returns why it had ended."""
    if why := (await sandbox.shell(workspace.shell_name).info()).end_reason:
        await sandbox.open_shell(workspace.shell_name, user=workspace.config.user)
    return why
