"""Routes for sessions: terminals, watches and ports, and the list of them all."""

from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from fastapi import Query
from pydantic import BaseModel, Field

from space.api.context import IdempotencyHeader, Managing, RequestContext, management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas import responses
from space.api.schemas.fields import Argv, Body, GuestPath, Port, UserName, refuse_near_misses
from space.api.schemas.requests import CreateCommand, Launch, TerminalSize
from space.control.db import sessions
from space.control.records.sessions import (
    AttachmentToken,
    CommandRequest,
    PortArguments,
    SessionRecord,
    WatchArguments,
)
from space.control.services import guest_access
from space.guest.protocol import to_wire
from space.model.errors import InvalidRequest, SpaceError
from space.model.idle import Source
from space.model.ids import IdKind, parse_session_id
from space.model.lifecycle import State

router = management_router("sessions")

_SANDBOX = "/sandboxes/{sandbox_id}"
_CREATED: dict[str, Any] = {"status_code": 201, "openapi_extra": INCUBATING}
_NAMES = {
    IdKind.SESSION: "process",
    IdKind.TERMINAL: "terminal",
    IdKind.WATCH: "file_watch",
    IdKind.PORT: "port",
}


class CreateTerminal(Launch):
    command: Argv = Field(["/bin/sh"])
    size: TerminalSize = TerminalSize(cols=80, rows=24)


class CreateWatch(Body):
    path: GuestPath
    recursive: bool = False
    user: UserName | None = None


class CreatePortSession(Body):
    port: Port
    protocol: Literal["http", "tcp", "cdp"] = Field("http", description="Any session serves them all.")


class Session(BaseModel):
    id: str
    sandbox_id: str
    kind: str
    state: str
    process_id: str | None
    attach: responses.Attach | None
    created_at: datetime
    updated_at: datetime
    expires_at: datetime | None

    @classmethod
    def of(cls, row: SessionRecord, token: AttachmentToken | None = None) -> Self:
        known = {
            name: getattr(row, name)
            for name in ("id", "sandbox_id", "state", "created_at", "updated_at", "expires_at")
        }
        process_id = row.process_id if row.kind in (IdKind.SESSION, IdKind.TERMINAL) else None
        return cls(
            **known,
            kind=_NAMES[row.kind],
            process_id=process_id,
            attach=token and responses.Attach.of(row, token),
        )


@router.post(f"{_SANDBOX}/terminal-sessions", **_CREATED)
async def create_terminal_session(
    context: Managing, sandbox_id: str, body: CreateTerminal, idempotency_key: IdempotencyHeader = None
) -> Session:
    """Create a terminal. Its command starts at the first attach, by WebSocket."""
    asked = body.running(body.command, True, body.size)
    return await _create(context, sandbox_id, IdKind.TERMINAL, idempotency_key, body, asked)


@router.post(f"{_SANDBOX}/process-sessions", **_CREATED)
async def create_process_session(
    context: Managing, sandbox_id: str, body: CreateCommand, idempotency_key: IdempotencyHeader = None
) -> Session:
    if body.stream is not None:
        raise InvalidRequest("stream belongs to the commands route", field="stream")
    return await _create(context, sandbox_id, IdKind.SESSION, idempotency_key, body, body.parsed())


@router.post(f"{_SANDBOX}/file-watch-sessions", **_CREATED)
async def create_watch_session(
    context: Managing, sandbox_id: str, body: CreateWatch, idempotency_key: IdempotencyHeader = None
) -> Session:
    """Create a watch. Each attach reports the changes from then on."""
    return await _create(context, sandbox_id, IdKind.WATCH, idempotency_key, body, None)


@router.post(f"{_SANDBOX}/port-sessions", **_CREATED)
@router.post(f"{_SANDBOX}/protocol-sessions", status_code=201, include_in_schema=False)
async def create_port_session(
    context: Managing, sandbox_id: str, body: CreatePortSession, idempotency_key: IdempotencyHeader = None
) -> Session:
    """Create a way to a port: HTTP under `proxy/`, and a TCP connection for each attach."""
    return await _create(context, sandbox_id, IdKind.PORT, idempotency_key, body, None)


@router.get(f"{_SANDBOX}/sessions", openapi_extra=INCUBATING)
async def list_sessions(
    context: Managing,
    sandbox_id: str,
    kind: Annotated[Literal["process", "terminal", "file_watch", "port"] | None, Query()] = None,
    limit: Limit = 0,
    cursor: Cursor = None,
) -> responses.Page[Session]:
    refuse_near_misses(context.request.query_params, ("kind", "limit", "cursor"), {})
    sandbox, paging = await context.sandbox(sandbox_id), Paging("sessions", limit, cursor)
    wanted = next((each for each, name in _NAMES.items() if name == kind), None)
    async with context.plane.database.connection() as connection:
        rows = await sessions.list_page(connection, sandbox.id, wanted, paging.last_id, paging.to_fetch)
    return paging.page(list(map(Session.of, rows)), lambda session: session.id)


@router.get(f"{_SANDBOX}/sessions/{{session_id}}", openapi_extra=INCUBATING)
async def get_session(context: Managing, sandbox_id: str, session_id: str) -> Session:
    session_id, sandbox = parse_session_id(session_id), await context.sandbox(sandbox_id)
    async with context.plane.database.connection() as connection:
        return Session.of(await sessions.get(connection, sandbox, session_id))


@router.delete(f"{_SANDBOX}/sessions/{{session_id}}", openapi_extra=INCUBATING)
async def revoke_session(context: Managing, sandbox_id: str, session_id: str) -> Session:
    """Void its tokens and end its streams. A command runs on; a terminal's is killed."""
    session_id, sandbox = parse_session_id(session_id), await context.sandbox(sandbox_id)
    async with context.plane.database.connection() as connection:
        session = await sessions.get(connection, sandbox, session_id)
        await sessions.revoke(connection, session.id)
    context.plane.notifications.publish(session.id)
    if session.kind is IdKind.TERMINAL and sandbox.state == State.RUNNING:
        with suppress(SpaceError):  # It may never have started.
            await context.plane.fleet.agent(sandbox.id).kill(session.process_id)
    return await get_session(context, sandbox_id, session_id)


async def _create(
    context: RequestContext,
    sandbox_id: str,
    kind: IdKind,
    key_text: str | None,
    body: Body,
    asked: CommandRequest | None,
) -> Session:
    key, source = context.key(key_text, body), Source.COMMAND if asked else Source.ACCESS
    sandbox = await guest_access.wake_on_use(context.plane, await context.sandbox(sandbox_id), source)
    async with context.plane.database.transaction() as connection:
        if asked:
            session = await sessions.insert_command(connection, sandbox, asked, key, kind)
        else:
            arguments: WatchArguments | PortArguments
            if isinstance(body, CreateWatch):
                arguments = WatchArguments(to_wire(body.path), body.recursive, body.user)
            else:
                assert isinstance(body, CreatePortSession)
                arguments = PortArguments(body.port, body.protocol)
            session = await sessions.insert(connection, sandbox, kind, key, arguments=arguments)
        return Session.of(session, await sessions.insert_token(connection, session, context.caller))
