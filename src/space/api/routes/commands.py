"""Routes for commands and the processes that they become."""

from contextlib import suppress
from typing import Annotated

from fastapi import Query, Response

from space.api.context import IdempotencyHeader, Managing, RequestContext, management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas import responses
from space.api.schemas.fields import PASSIVE
from space.api.schemas.requests import CreateCommand, SendSignal
from space.control.db import sessions
from space.control.services import guest_access
from space.dataplane import events, frames
from space.dataplane.attachment import AttachTarget
from space.dataplane.results import ResultResponse
from space.model.errors import InvalidRequest, NotFound
from space.model.idle import Source
from space.model.ids import IdKind
from space.model.tenancy import Role
from space.rpc.agent.client import AgentClient

router = management_router("commands", reads=Role.MEMBER)

_PROCESS = "/sandboxes/{sandbox_id}/processes/{process_id}"


@router.post(
    "/sandboxes/{sandbox_id}/commands",
    status_code=201,
    response_model=responses.Command,
    responses={
        200: {"model": responses.CommandResult, "description": "With `stream: false`"},
        201: events.description_with("CommandStreamFrame"),
    },
)
async def create_command(
    context: Managing, sandbox_id: str, body: CreateCommand, idempotency_key: IdempotencyHeader = None
) -> responses.Command | Response:
    """Create a command. It runs at once if `stream` is given, and otherwise at the first attach."""
    key, asked = context.key(idempotency_key, body), body.parsed()
    sandbox = await guest_access.wake_on_use(context.plane, await context.sandbox(sandbox_id), Source.COMMAND)
    async with context.plane.database.transaction() as connection:
        session = await sessions.insert_command(connection, sandbox, asked, key)
        token = (
            None if body.stream is False else await sessions.insert_token(connection, session, context.caller)
        )
    target = AttachTarget(context.plane, sandbox, session)
    if not token:
        return ResultResponse(target, context.request.app.state.held_bytes)
    command = responses.Command.of(session, token)
    if body.stream or events.MEDIA_TYPE in context.request.headers.get("accept", "").lower():
        lead = [frames.frame(responses.CommandFrame(type="command", command=command))]
        return events.EventStreamResponse(target, status_code=201, lead=lead)
    return command


@router.get("/sandboxes/{sandbox_id}/processes")
async def list_processes(
    context: Managing,
    sandbox_id: str,
    limit: Limit = 0,
    cursor: Cursor = None,
    passive: Annotated[bool, Query(description=PASSIVE)] = False,
) -> responses.Page[responses.Process]:
    """List the commands that are running, oldest first."""
    paging = Paging("processes", limit, cursor)
    agent = await _agent(context, sandbox_id, None if passive else Source.ACCESS)
    listed = await agent.processes(paging.last_id or "", paging.to_fetch)
    return paging.page([responses.Process.of(info) for info in listed], lambda process: process.process_id)


@router.get(_PROCESS)
async def get_process(context: Managing, sandbox_id: str, process_id: str) -> responses.Process:
    """Read a process, which stays known for a while after it exits."""
    process_id = IdKind.SESSION.parse(process_id, "process_id")
    return responses.Process.of(await (await _agent(context, sandbox_id)).process(process_id))


@router.post(f"{_PROCESS}:kill")
async def kill_process(context: Managing, sandbox_id: str, process_id: str) -> responses.Ok:
    """Kill a command and all its descendants, and wait until they are gone."""
    process_id = IdKind.SESSION.parse(process_id, "process_id")
    await (await _agent(context, sandbox_id)).kill(process_id)
    return responses.Ok()


@router.post(f"{_PROCESS}:signal")
async def signal_process(
    context: Managing, sandbox_id: str, process_id: str, body: SendSignal
) -> responses.Ok:
    """Send a signal to a command's process group."""
    process_id = IdKind.SESSION.parse(process_id, "process_id")
    await (await _agent(context, sandbox_id)).signal(process_id, body.signal)
    return responses.Ok()


@router.post(f"{_PROCESS}:attach", openapi_extra=INCUBATING)
async def attach_process(context: Managing, sandbox_id: str, process_id: str) -> responses.Command:
    """Get a fresh attachment token for a command. Earlier tokens stay valid."""
    process_id = IdKind.SESSION.parse(process_id, "process_id")
    sandbox = await guest_access.wake_on_use(context.plane, await context.sandbox(sandbox_id), Source.ACCESS)
    session = None
    with suppress(NotFound):
        async with context.plane.database.connection() as connection:
            session = await sessions.get(connection, sandbox, process_id)
    if not session:
        await (await _agent(context, sandbox_id)).process(process_id)
    async with context.plane.database.connection() as connection:
        session = session or await sessions.upsert_inherited(connection, sandbox, process_id)
        return responses.Command.of(session, await sessions.insert_token(connection, session, context.caller))


@router.post(f"{_PROCESS}:{{action}}", include_in_schema=False)
async def unknown_action() -> None:
    raise InvalidRequest("the actions for a process are attach, kill and signal", field="action")


async def _agent(
    context: RequestContext, sandbox_id: str, source: Source | None = Source.ACCESS
) -> AgentClient:
    sandbox = await guest_access.running(context.plane, await context.sandbox(sandbox_id), source)
    return context.plane.fleet.agent(sandbox.id)
