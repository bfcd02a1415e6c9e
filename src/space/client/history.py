"""A sandbox's history of commands, their output so far, and the processes that they left."""

from binascii import a2b_base64
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import urlencode

from space.client.http import Http, fields_of, segment
from space.client.options import duration
from space.client.sandboxes import all_pages, path_of
from space.client.signals import guest_number

MAX_WAIT_S = 30
"""For one request, well within the time after which a silent server counts as lost."""
# Well above what an honest guest has. A hostile one could send pages without end.
_MAX_COMMANDS = 5000
_MAX_BACKGROUND = 50_000
_THROUGH_BUSYBOX = ["/.space/bin/busybox", "sh", "-c"]


@dataclass(frozen=True)
class CommandInfo:
    id: str
    pid: int
    kind: Literal["command", "terminal", "entrypoint"]
    """`entrypoint` is the template's start command."""
    command: list[str]
    cwd: str
    user: str
    state: Literal["running", "exited", "lost"]
    """`lost` if a stop, a crash or a rollback came before its exit was recorded."""
    exit_code: int | None
    status: str | None
    """As in `Result`, and so is `reason`."""
    reason: str | None
    started_at: datetime
    ended_at: datetime | None
    output_bytes: int
    is_output_complete: bool
    """False while it, or a process that it left, can print more."""
    is_inherited: bool
    """Whether it was started in the sandbox that this one is a copy of."""
    saved_at: datetime | None
    """When this was saved, if it comes from the saved history and not from the guest."""

    @classmethod
    def from_json(cls, body: dict[str, Any]) -> Self:
        return cls(**fields_of(cls, body | {"id": body["process_id"]}, "started_at", "ended_at", "saved_at"))


@dataclass(frozen=True)
class BackgroundProcess:
    """A process that outlives the command that started it."""

    pid: int
    parent_pid: int
    command: list[str]
    user: str
    origin_id: str
    """The id of the command that left it."""
    origin_command: list[str]


class OutputChunk(NamedTuple):
    stream: Literal["stdout", "stderr"]
    offset: int
    data: bytes


class OutputPage(NamedTuple):
    command: CommandInfo
    chunks: list[OutputChunk]
    next_offset: int
    truncated: bool


def command_line(argv: list[str]) -> str:
    """Returns a command as its user would type it. The shell that only carries a string is left out."""
    import shlex  # Here, since `space exec` has no need of it.

    if argv[:3] == _THROUGH_BUSYBOX and len(argv) > 4:  # From MCP, or with no text from `space shell`.
        return argv[-1] if len(argv) > 5 else "shell"
    is_shell = len(argv) > 2 and argv[0].rpartition("/")[2] in ("sh", "bash")
    return argv[-1] if is_shell and argv[1:-1] in (["-c"], ["-lc"], ["-l", "-c"]) else shlex.join(argv)


async def list_commands(
    http: Http,
    sandbox_id: str,
    *,
    running: bool = False,
    since: datetime | None = None,
    limit: int | None = None,
) -> list[CommandInfo]:
    query = [("state", "running")] if running else []
    query += [("since", since.astimezone().isoformat())] if since else []
    limit = _MAX_COMMANDS if limit is None else limit
    listed = await all_pages(http, f"{path_of(sandbox_id)}/commands", query, limit)
    return list(map(CommandInfo.from_json, listed))


async def get_command(http: Http, sandbox_id: str, process_id: str, wait_s: float = 0) -> CommandInfo:
    path = f"{path_of(sandbox_id)}/commands/{segment(process_id)}?wait={duration(min(wait_s, MAX_WAIT_S))}"
    return CommandInfo.from_json(await http.call("GET", path))


async def read_output(
    http: Http, sandbox_id: str, process_id: str, offset: int, wait_s: float = 0
) -> OutputPage:
    query = urlencode({"offset": offset, "wait": duration(min(wait_s, MAX_WAIT_S))})
    page = await http.call("GET", f"{path_of(sandbox_id)}/commands/{segment(process_id)}/output?{query}")
    chunks = [
        OutputChunk(each["stream"], each["offset"], a2b_base64(each["data_base64"]))
        for each in page["chunks"]
    ]
    return OutputPage(CommandInfo.from_json(page["command"]), chunks, page["next_offset"], page["truncated"])


async def list_background(http: Http, sandbox_id: str, *, wake: bool) -> list[BackgroundProcess]:
    query = [] if wake else [("passive", "true")]
    listed = await all_pages(http, f"{path_of(sandbox_id)}/background-processes", query, _MAX_BACKGROUND)
    return [BackgroundProcess(**fields_of(BackgroundProcess, each)) for each in listed]


async def kill_background(http: Http, sandbox_id: str, pid: int, signal: int | None) -> None:
    path = f"{path_of(sandbox_id)}/background-processes/{pid:d}:kill"
    await http.call("POST", path, None if signal is None else {"signal": guest_number(signal)}, retry=False)
