"""Routes for commands and the processes that they become."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Query, Request, Response

from space.api.dependencies import CurrentCaller, Guests, Idempotency, PathSandbox, Sessions, construct
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas import responses
from space.api.schemas.fields import PASSIVE
from space.api.schemas.requests import CreateCommand, SendSignal
from space.control.records.callers import IdempotencyKey
from space.control.records.sessions import AttachmentToken
from space.dataplane import frames
from space.dataplane.attachment import AttachTarget
from space.dataplane.events import MEDIA_TYPE, EventStreamResponse, accepts_binary, description_with
from space.dataplane.results import ResultResponse
from space.model.errors import InvalidRequest
from space.model.idle import ActivitySource
from space.model.ids import IdKind
from space.model.tenancy import Role
from space.rpc.agent.client import AgentClient

router = management_router("commands", reads=Role.MEMBER, reads_sandbox=True)

_PROCESS = "/sandboxes/{sandbox_id}/processes/{process_id}"


@dataclass
class GuestAgents:
    sandboxes: PathSandbox
    guests: Guests

    async def get(
        self, sandbox_id: str, source: ActivitySource | None = ActivitySource.ACCESS
    ) -> AgentClient:
        return await self.guests.running_agent(await self.sandboxes.get(sandbox_id), source)


Agents = Annotated[GuestAgents, construct(GuestAgents)]


@dataclass
class CommandCreator:
    sandboxes: PathSandbox
    guests: Guests
    sessions: Sessions
    caller: CurrentCaller

    async def create(
        self, sandbox_id: str, body: CreateCommand, key: IdempotencyKey | None, *, is_attached: bool
    ) -> tuple[AttachTarget, AttachmentToken | None]:
        command = body.parsed()
        if is_attached:
            sandbox = await self.sandboxes.get(sandbox_id)
            new = await self.sessions.create_attached(
                self.caller, sandbox, command, key, with_token=body.stream is not False
            )
        else:
            new = await self.sessions.create(self.caller, sandbox_id, IdKind.SESSION, command, key)
        return AttachTarget(self.guests, self.sessions, new.sandbox, new.session), new.token


Creator = Annotated[CommandCreator, construct(CommandCreator)]


@router.post(
    "/sandboxes/{sandbox_id}/commands",
    status_code=201,
    response_model=responses.Command,
    responses={
        200: {"model": responses.CommandResult, "description": "With `stream: false`"},
        201: description_with("CommandStreamFrame"),
    },
)
async def create_command(
    request: Request, creator: Creator, sandbox_id: str, body: CreateCommand, idempotency: Idempotency
) -> responses.Command | Response:
    """Create a command. It runs at once if `stream` is given, and otherwise at the first attach."""
    is_binary = accepts_binary(request.headers)
    accepts_stream = is_binary or MEDIA_TYPE in request.headers.get("accept", "").lower()
    is_attached = body.stream is not None or accepts_stream
    target, token = await creator.create(sandbox_id, body, idempotency.key(body), is_attached=is_attached)
    if not token:
        return ResultResponse(target, request.app.state.held_bytes)
    command = responses.Command.of(target.session, token)
    if is_attached:
        target.has_input = is_binary  # Such a client opens a WebSocket once it has any.
        first = frames.frame(responses.CommandFrame(type="command", command=command))
        return EventStreamResponse(target, status_code=201, first_frames=[first])
    return command


@router.get("/sandboxes/{sandbox_id}/processes")
async def list_processes(
    agents: Agents,
    sandbox_id: str,
    limit: Limit = 0,
    cursor: Cursor = None,
    passive: Annotated[bool, Query(description=PASSIVE)] = False,
) -> responses.Page[responses.Process]:
    """List the commands that are running, oldest first."""
    paging = Paging("processes", limit, cursor)
    agent = await agents.get(sandbox_id, None if passive else ActivitySource.ACCESS)
    listed = await agent.processes(paging.last_id or "", paging.limit)
    return paging.page([responses.Process.of(info) for info in listed], lambda process: process.process_id)


@router.get(_PROCESS)
async def get_process(agents: Agents, sandbox_id: str, process_id: str) -> responses.Process:
    """Get a process. It remains readable for a while after it exits."""
    process_id = IdKind.SESSION.parse(process_id, "process_id")
    return responses.Process.of(await (await agents.get(sandbox_id)).process(process_id))


@router.post(f"{_PROCESS}:kill")
async def kill_process(agents: Agents, sandbox_id: str, process_id: str) -> responses.Ok:
    """Kill a command and all its descendants, and wait until they are gone."""
    process_id = IdKind.SESSION.parse(process_id, "process_id")
    await (await agents.get(sandbox_id)).kill(process_id)
    return responses.Ok()


@router.post(f"{_PROCESS}:signal")
async def signal_process(agents: Agents, sandbox_id: str, process_id: str, body: SendSignal) -> responses.Ok:
    """Send a signal to a command's process group."""
    process_id = IdKind.SESSION.parse(process_id, "process_id")
    await (await agents.get(sandbox_id)).signal(process_id, body.signal)
    return responses.Ok()


@router.post(f"{_PROCESS}:attach", openapi_extra=INCUBATING)
async def attach_process(
    sessions: Sessions, caller: CurrentCaller, sandbox_id: str, process_id: str
) -> responses.Command:
    """Get a fresh attachment token for a command. Earlier tokens stay valid."""
    process_id = IdKind.SESSION.parse(process_id, "process_id")
    return responses.Command.of(*await sessions.issue_token(caller, sandbox_id, process_id))


@router.post(f"{_PROCESS}:{{action}}", include_in_schema=False)
async def unknown_action() -> None:
    raise InvalidRequest("the actions for a process are attach, kill and signal", field="action")
