"""Routes for sessions: terminals, watches and ports, and the list of them all."""

from datetime import datetime
from typing import Annotated, Any, Literal, Self

from fastapi import Query, Request
from pydantic import BaseModel, Field

from space.api.dependencies import CurrentCaller, Idempotency, Sandboxes, Sessions
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas import responses
from space.api.schemas.fields import Argv, Body, GuestPath, Port, UserName, reject_misspelt_query
from space.api.schemas.requests import CreateCommand, ProcessOptions, TerminalSize
from space.control.records.sessions import AttachmentToken, PortArguments, SessionRecord, WatchArguments
from space.guest.protocol import to_wire
from space.model.errors import InvalidRequest
from space.model.ids import IdKind, parse_session_id

router = management_router("sessions")

_SANDBOX = "/sandboxes/{sandbox_id}"
_CREATED: dict[str, Any] = {"status_code": 201, "openapi_extra": INCUBATING}
_NAMES = {
    IdKind.SESSION: "process",
    IdKind.TERMINAL: "terminal",
    IdKind.WATCH: "file_watch",
    IdKind.PORT: "port",
}


class CreateTerminal(ProcessOptions):
    command: Argv = Field(["/bin/sh"])
    size: TerminalSize = TerminalSize(cols=80, rows=24)


class CreateWatch(Body):
    path: GuestPath
    recursive: bool = False
    user: UserName | None = None


class CreatePortSession(Body):
    port: Port
    protocol: Literal["http", "tcp", "cdp"] = Field(
        "http", description="Informational: every port session serves all three."
    )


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
        process_id = row.process_id if row.kind in (IdKind.SESSION, IdKind.TERMINAL) else None
        attach = token and responses.Attach.of(row, token)
        return cls.model_validate(
            vars(row) | {"kind": _NAMES[row.kind], "process_id": process_id, "attach": attach}
        )


@router.post(f"{_SANDBOX}/terminal-sessions", **_CREATED)
async def create_terminal_session(
    sessions: Sessions, caller: CurrentCaller, sandbox_id: str, body: CreateTerminal, idempotency: Idempotency
) -> Session:
    """Create a terminal. Its command starts at the first attach, by WebSocket."""
    command = body.to_request(body.command, True, body.size)
    new = await sessions.create(caller, sandbox_id, IdKind.TERMINAL, command, idempotency.key(body))
    return Session.of(new.session, new.token)


@router.post(f"{_SANDBOX}/process-sessions", **_CREATED)
async def create_process_session(
    sessions: Sessions, caller: CurrentCaller, sandbox_id: str, body: CreateCommand, idempotency: Idempotency
) -> Session:
    if body.stream is not None:
        raise InvalidRequest("stream belongs to the commands route", field="stream")
    new = await sessions.create(caller, sandbox_id, IdKind.SESSION, body.parsed(), idempotency.key(body))
    return Session.of(new.session, new.token)


@router.post(f"{_SANDBOX}/file-watch-sessions", **_CREATED)
async def create_watch_session(
    sessions: Sessions, caller: CurrentCaller, sandbox_id: str, body: CreateWatch, idempotency: Idempotency
) -> Session:
    """Create a watch. Each attach reports the changes from then on."""
    watch = WatchArguments(to_wire(body.path), body.recursive, body.user)
    new = await sessions.create(caller, sandbox_id, IdKind.WATCH, watch, idempotency.key(body))
    return Session.of(new.session, new.token)


@router.post(f"{_SANDBOX}/port-sessions", **_CREATED)
@router.post(f"{_SANDBOX}/protocol-sessions", status_code=201, include_in_schema=False)
async def create_port_session(
    sessions: Sessions,
    caller: CurrentCaller,
    sandbox_id: str,
    body: CreatePortSession,
    idempotency: Idempotency,
) -> Session:
    """Create a session for a port. It serves HTTP under `proxy/`, and a TCP connection for each attach."""
    port = PortArguments(body.port, body.protocol)
    new = await sessions.create(caller, sandbox_id, IdKind.PORT, port, idempotency.key(body))
    return Session.of(new.session, new.token)


@router.get(f"{_SANDBOX}/sessions", openapi_extra=INCUBATING)
async def list_sessions(
    request: Request,
    sandboxes: Sandboxes,
    sessions: Sessions,
    caller: CurrentCaller,
    sandbox_id: str,
    kind: Annotated[Literal["process", "terminal", "file_watch", "port"] | None, Query()] = None,
    limit: Limit = 0,
    cursor: Cursor = None,
) -> responses.Page[Session]:
    reject_misspelt_query(request, "kind", "limit", "cursor")
    sandbox, paging = await sandboxes.get(caller, sandbox_id), Paging("sessions", limit, cursor)
    wanted = next((each for each, name in _NAMES.items() if name == kind), None)
    rows = await sessions.list_page(sandbox.id, wanted, paging)
    return paging.page(list(map(Session.of, rows)), lambda session: session.id)


@router.get(f"{_SANDBOX}/sessions/{{session_id}}", openapi_extra=INCUBATING)
async def get_session(
    sandboxes: Sandboxes, sessions: Sessions, caller: CurrentCaller, sandbox_id: str, session_id: str
) -> Session:
    session_id, sandbox = parse_session_id(session_id), await sandboxes.get(caller, sandbox_id)
    return Session.of(await sessions.get(sandbox, session_id))


@router.delete(f"{_SANDBOX}/sessions/{{session_id}}", openapi_extra=INCUBATING)
async def revoke_session(
    sandboxes: Sandboxes, sessions: Sessions, caller: CurrentCaller, sandbox_id: str, session_id: str
) -> Session:
    """Revoke a session's tokens and end its streams. A command keeps running; a terminal is killed."""
    session_id = parse_session_id(session_id)
    return Session.of(await sessions.revoke(await sandboxes.get(caller, sandbox_id), session_id))
