"""The tools that list and kill what commands have left running."""

from mcp import types
from pydantic import Field

from space.client import BackgroundProcess
from space.client.history import command_line
from space.mcp.tool import Arguments, Tool, reply
from space.mcp.workspace import Workspace
from space.model.errors import Forbidden, NotFound
from space.model.text import printable

_BUSYBOX = "/.space/bin/busybox"
_SHOWN_CHARS = 200
_CHECK_TIMEOUT_S = 30


class KillArguments(Arguments):
    pid: int = Field(ge=1, lt=2**31, description="A pid from list_processes.")


async def _list(workspace: Workspace, arguments: Arguments) -> types.CallToolResult:
    config = workspace.config
    listed = await (await workspace.sandbox(arguments.sandbox)).background_processes()
    # In a sandbox that others have used, the text of their commands may have what the model must not see.
    shows_origins = not (config.sandbox_id or config.options.get("snapshot"))
    lines: list[str] = []
    room = config.max_output_bytes
    for process in listed:
        line = _line(process, shows_origins)
        if (room := room - len(line.encode()) - 1) < 0:
            lines.append(f"[{len(listed) - len(lines)} more are left out.]")
            break
        lines.append(line)
    return reply("\n".join(lines) or "No process is running in the background.")


def _line(process: BackgroundProcess, with_origin: bool) -> str:
    def shown(argv: list[str]) -> str:
        return printable(command_line(argv), _SHOWN_CHARS)

    line = f"pid {process.pid} (parent {process.parent_pid}, {printable(process.user)}): "
    line += shown(process.command)
    return f"{line}  [left by: {shown(process.origin_command)}]" if with_origin else line


async def _kill(workspace: Workspace, arguments: KillArguments) -> types.CallToolResult:
    sandbox, pid = await workspace.sandbox(arguments.sandbox), arguments.pid
    if pid not in {process.pid for process in await sandbox.background_processes()}:
        raise NotFound(f"no background process has the pid {pid}; call list_processes")
    # The API kills as root, and the model may have only another user's rights.
    check = [_BUSYBOX, "kill", "-0", str(pid)]
    if (await sandbox.run(check, user=workspace.config.user, timeout=_CHECK_TIMEOUT_S)).exit_code:
        raise Forbidden(f"process {pid} is another user's, or has just ended")
    await sandbox.kill_background(pid)
    return reply(f"Killed process {pid} and its descendants.")


LIST = Tool(
    "list_processes",
    "List background processes",
    "Lists the processes that earlier commands left running, such as servers and daemons.",
    Arguments,
    _list,
    read_only=True,
)
KILL = Tool(
    "kill_process",
    "Kill a background process",
    "Kills a background process and its descendants, and returns once they are gone.",
    KillArguments,
    _kill,
    destructive=True,
)
