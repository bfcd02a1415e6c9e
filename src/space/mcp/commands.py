"""The tool that runs commands."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from mcp import types
from pydantic import Field

from space.client import AsyncProcess, AsyncSandbox, Result
from space.client.options import Argv
from space.mcp.config import ServerConfig
from space.mcp.output import Capture, scratch_path
from space.mcp.tool import TimedArguments, Tool, reply
from space.mcp.workspace import Workspace
from space.model.errors import GuestError, SpaceError

# The agent's own, so that these need nothing of the template.
_BUSYBOX = "/.space/bin/busybox"
_IN_BEST_SHELL = 'for s in /bin/bash /bin/sh; do [ -x $s ] && exec $s -c "$1"; done; exec "$0" sh -c "$1"'
# Left behind by a command that ends, it does not count as activity, and so cannot keep an orphan alive.
_IN_BACKGROUND = """
log=$1; shift
"$0" mkdir -p /tmp && : >"$log" || exit
"$0" setsid "$0" sh -c '"$@"; echo "[ended with exit code $?]"' sh "$@" >>"$log" 2>&1 &
echo "It was started in the background. Its output goes to $log. To stop it, run: kill -- -$!"
"$0" sleep 1
echo "Its first second of output:"
"$0" head -c 4000 "$log"
"""
_GRACE_S = 30


class RunCommandArguments(TimedArguments):
    command: str = Field(min_length=1, description="A shell command line, or a script of several lines.")
    cwd: str | None = Field(None, description="The directory to run it in.")
    background: bool = Field(
        False, description="Leave it running with no timeout, and return the path of its log. For servers."
    )


def tool(config: ServerConfig) -> Tool[RunCommandArguments]:
    return Tool(
        "run_command",
        "Run a command",
        "Runs a shell command in an isolated Linux sandbox, and returns its exit code and output. "
        "Files last between calls, but each call has a new shell (bash, if installed), so `cd` and "
        "variables do not; run_in_shell keeps them. "
        f"It gets no input, and is killed after {config.timeout_s:g} seconds unless you "
        "give timeout_seconds. For a server or a long job, set background. "
        f"Output over {config.max_output_bytes} bytes is cut in the middle, and saved to a file.",
        RunCommandArguments,
        _run,
        destructive=True,
        open_world=True,
    )


async def _run(workspace: Workspace, arguments: RunCommandArguments) -> types.CallToolResult:
    config = workspace.config
    command: Argv = arguments.command
    timeout_s = arguments.timeout_seconds or config.timeout_s
    if arguments.background:
        in_shell = [_BUSYBOX, "sh", "-c", _IN_BEST_SHELL, _BUSYBOX, arguments.command]
        command = [_BUSYBOX, "sh", "-c", _IN_BACKGROUND, _BUSYBOX, scratch_path("log"), *in_shell]
        timeout_s = _GRACE_S
    sandbox = await workspace.sandbox(arguments.sandbox)
    starting = sandbox.stream(command, cwd=arguments.cwd, user=config.user, timeout=timeout_s)
    result, shown = await capture(workspace, sandbox, starting, timeout_s)
    if arguments.background and not result.exit_code:
        return reply("".join(shown.values()))
    summary = exit_summary(result, timeout_s, "set background")
    return reply("\n".join([summary, *sections(shown)]), is_error=result.status == "timed_out")


async def capture(
    workspace: Workspace, sandbox: AsyncSandbox, starting: Awaitable[AsyncProcess], timeout_s: float
) -> tuple[Result, dict[str, str]]:
    """Returns the command's result, and what to show of each stream that had output."""
    captures = {name: Capture(workspace.config.max_output_bytes) for name in ("stdout", "stderr")}
    try:
        # The guest enforces the timeout, and may be paused or lying.
        async with asyncio.timeout(timeout_s + _GRACE_S):
            result = await _follow(starting, captures)
    except TimeoutError:
        raise GuestError(
            f"the command timed out after {timeout_s:g} seconds, and the sandbox did not end it"
        ) from None
    files = sandbox.files.as_user(workspace.config.user)
    return result, {name: await each.shown(files) for name, each in captures.items() if each.size_bytes}


def sections(shown: dict[str, str]) -> list[str]:
    return [f"{name}:\n{text.removesuffix(chr(10))}" for name, text in shown.items()]


def exit_summary(result: Result, timeout_s: float, to_avoid_timeout: str) -> str:
    if result.status == "timed_out":
        advice = f"Give a larger timeout_seconds, or {to_avoid_timeout}."
        return f"Timed out after {timeout_s:g} seconds, and was killed. {advice}"
    why = " (the sandbox ran out of memory)" if result.reason == "out_of_memory" else ""
    return f"Exit code {result.exit_code}{why}{'; some output was lost' if result.truncated else ''}"


async def _follow(start: Awaitable[AsyncProcess], captures: dict[str, Capture]) -> Result:
    # The command may be running before its start is answered, and only that answer allows killing it.
    starting = asyncio.ensure_future(start)
    try:
        process = await asyncio.shield(starting)
        async for output in process:
            captures[output.stream].add(output.data)
        return await process.wait()
    except asyncio.CancelledError:
        with suppress(SpaceError, TimeoutError):
            process = await asyncio.wait_for(starting, _GRACE_S)
            await process.detach()
            await process.kill()
        raise
