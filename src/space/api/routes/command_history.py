"""Routes for a sandbox's history of commands, their output, and the processes that they left.

Commands and their output may hold secrets, so even a read needs a member.
"""

from typing import Annotated, Literal

from fastapi import Path, Query, Request
from pydantic import AwareDatetime

from space.api.dependencies import Commands, Guests, PathSandbox
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas import responses
from space.api.schemas.commands import BackgroundProcess, CommandInfo, KillBackgroundProcess, OutputPage
from space.api.schemas.fields import PASSIVE, DurationOrZero, reject_misspelt_query
from space.control.records.sandboxes import SandboxRecord
from space.dataplane.disconnect import while_connected
from space.model import lifecycle, limits
from space.model.durations import parse_duration
from space.model.idle import ActivitySource
from space.model.ids import IdKind
from space.model.tenancy import Role
from space.rpc.agent.history import HistoryClient, HistoryQuery

router = management_router("commands", reads=Role.MEMBER, reads_sandbox=True)

_COMMANDS = "/sandboxes/{sandbox_id}/commands"
_BACKGROUND = "/sandboxes/{sandbox_id}/background-processes"

Wait = Annotated[DurationOrZero, Query(description="Such as `30s`. At most 5 minutes count.")]
Passive = Annotated[
    bool, Query(description="Fail with 409 instead of waking a sandbox that its host suspended for memory.")
]


@router.get(_COMMANDS, openapi_extra=INCUBATING)
async def list_commands(
    request: Request,
    sandboxes: PathSandbox,
    commands: Commands,
    sandbox_id: str,
    state: Annotated[Literal["running"] | None, Query()] = None,
    since: Annotated[
        AwareDatetime | None, Query(description="Only those that ran, or could print, at this time or later.")
    ] = None,
    limit: Limit = 0,
    cursor: Cursor = None,
    passive: Passive = False,
) -> responses.Page[CommandInfo]:
    """List the sandbox's history of commands, newest first. It is not woken."""
    reject_misspelt_query(request, "state", "since", "limit", "cursor", "passive", status="state")
    sandbox, paging = await sandboxes.get(sandbox_id), Paging("commands", limit, cursor)
    if passive:
        _refuse_to_wake(sandbox)
    since_s = max(since.timestamp(), 0) if since else None
    records = await commands.list_page(
        sandbox, HistoryQuery(paging.limit, paging.last_id, since_s, bool(state))
    )
    return paging.page(list(map(CommandInfo.of, records)), lambda command: command.process_id)


@router.get(f"{_COMMANDS}/{{process_id}}", openapi_extra=INCUBATING)
async def get_command(
    request: Request,
    sandboxes: PathSandbox,
    commands: Commands,
    sandbox_id: str,
    process_id: str,
    wait: Wait = "0s",
) -> CommandInfo:
    """Get a command. With `wait`, the response waits for its end, and it runs on if that does not come."""
    reject_misspelt_query(request, "wait", timeout="wait")
    sandbox, process_id = await sandboxes.get(sandbox_id), IdKind.SESSION.parse(process_id, "process_id")
    record = await while_connected(request.receive, commands.get(sandbox, process_id, None, _seconds(wait)))
    return CommandInfo.of(record)


@router.get(f"{_COMMANDS}/{{process_id}}/output", openapi_extra=INCUBATING)
async def get_command_output(
    request: Request,
    sandboxes: PathSandbox,
    commands: Commands,
    sandbox_id: str,
    process_id: str,
    offset: Annotated[
        int, Query(gt=-(2**53), lt=2**53, description="In bytes. A negative one counts from the end.")
    ] = 0,
    wait: Wait = "0s",
    passive: Passive = False,
) -> OutputPage:
    """Get a page of a command's output so far. With `wait`, the response waits until there is some."""
    reject_misspelt_query(request, "offset", "wait", "passive", timeout="wait", after="offset", tail="offset")
    sandbox, process_id = await sandboxes.get(sandbox_id), IdKind.SESSION.parse(process_id, "process_id")
    if passive:
        _refuse_to_wake(sandbox)
    record = await while_connected(request.receive, commands.get(sandbox, process_id, offset, _seconds(wait)))
    return OutputPage.of(record, offset)


@router.get(_BACKGROUND, openapi_extra=INCUBATING)
async def list_background_processes(
    sandboxes: PathSandbox,
    guests: Guests,
    sandbox_id: str,
    limit: Limit = 0,
    cursor: Cursor = None,
    passive: Annotated[bool, Query(description=PASSIVE)] = False,
) -> responses.Page[BackgroundProcess]:
    """List the processes that commands have left running after their own end, by pid."""
    sandbox, paging = await sandboxes.get(sandbox_id), Paging("background-processes", limit, cursor)
    agent = await guests.running_agent(sandbox, None if passive else ActivitySource.ACCESS)
    listed = await HistoryClient(agent).list_background(paging.last_number, paging.limit)
    return paging.page(list(map(BackgroundProcess.of, listed)), lambda process: str(process.pid))


@router.post(f"{_BACKGROUND}/{{pid}}:kill", openapi_extra=INCUBATING)
async def kill_background_process(
    sandboxes: PathSandbox,
    guests: Guests,
    sandbox_id: str,
    pid: Annotated[int, Path(ge=1, lt=2**31)],
    body: KillBackgroundProcess | None = None,
) -> responses.Ok:
    """Kill a background process and its descendants, and wait until they are gone; or only signal them."""
    agent = await guests.running_agent(await sandboxes.get(sandbox_id))
    await agent.signal_background(pid, (body or KillBackgroundProcess()).signal)
    return responses.Ok()


def _refuse_to_wake(sandbox: SandboxRecord) -> None:
    """Such a suspension saves no copy of the history, so only the guest could answer."""
    if sandbox.is_away_for_memory:
        message = "the sandbox was suspended to free memory, and only its guest has its history"
        raise lifecycle.conflict(message, "sandbox_not_running", sandbox.state, sandbox.id)


def _seconds(wait: str) -> float:
    return min(parse_duration(wait, may_be_zero=True), limits.MAX_WAIT_S)
