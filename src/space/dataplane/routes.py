"""The routes that an attachment token opens. An API key opens none of them."""

import re
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request, WebSocket
from pydantic import BaseModel
from starlette.requests import HTTPConnection

from space.control.services.container import Services
from space.dataplane import tokens
from space.dataplane.attachment import AttachTarget
from space.dataplane.events import EventStreamResponse, description_with
from space.dataplane.sockets import SocketSession
from space.model.credentials import Credential
from space.model.errors import InvalidRequest
from space.model.ids import IdKind, parse_session_id

PREFIX = "/v1/sessions/"
SECURITY_SCHEME = "attachment_token"

_MAX_ID_DIGITS = 20  # With so many, it is past the end of any output.


class DataPlaneProblem(BaseModel):
    code: str
    message: str
    retryable: bool
    details: list[dict[str, str]] = []


class DataPlaneError(BaseModel):
    error: DataPlaneProblem


_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The process's events", **description_with("StreamFrame")},
    "4XX": {"model": DataPlaneError},
    "5XX": {"model": DataPlaneError},
}

router = APIRouter(tags=["data plane"])


def attach_path(session_id: str) -> str:
    return f"{PREFIX}{session_id}/attach"


def events_path(session_id: str) -> str:
    return f"{PREFIX}{session_id}/events"


@router.get(
    events_path("{session_id}"),
    response_model=None,
    responses=_RESPONSES,
    openapi_extra={
        "security": [{SECURITY_SCHEME: []}],
        # OpenAPI cannot describe a WebSocket.
        "x-websocket": {
            "path": attach_path("{session_id}"),
            "client": {"$ref": "#/components/schemas/ClientFrame"},
            "server": {"$ref": "#/components/schemas/SocketFrame"},
        },
    },
)
async def stream_events(
    request: Request, session_id: str, last_event_id: Annotated[str | None, Header()] = None
) -> EventStreamResponse:
    """Attach to a command. The first attach starts it; later ones replay, or resume after `Last-Event-ID`."""
    token, after_id = tokens.required(request), _event_id(last_event_id, "Last-Event-ID")
    target = await _authenticate(request, session_id, token)
    if target.session.kind is IdKind.PORT:
        raise InvalidRequest("a port's session has no events; attach by WebSocket, or use its proxy")
    return EventStreamResponse(target, after_id=after_id)


@router.websocket(attach_path("{session_id}"))
async def attach(socket: WebSocket, session_id: str) -> None:
    """`after` is the id of the last event seen. With `output=false`, the socket only takes input."""
    token, query = tokens.offered(socket), socket.query_params
    after_id = _event_id(query.get("after"), "after")
    # A browser requires the server to choose one of the subprotocols that it offered.
    await socket.accept(
        min(socket.scope["subprotocols"], key=Credential.ATTACHMENT_TOKEN.matches, default=None)
    )
    authenticate = partial(_authenticate, socket, session_id)
    await SocketSession(socket).serve(
        token, authenticate, after_id, query.get("output", "").lower() != "false"
    )


async def _authenticate(request: HTTPConnection, session_id: str, token: str) -> AttachTarget:
    services: Services = request.app.state.services
    session, sandbox, principal = await services.sessions.authenticate(token, parse_session_id(session_id))
    has_input = isinstance(request, WebSocket)
    return AttachTarget(services.guests, services.sessions, sandbox, session, has_input, principal)


def _event_id(text: str | None, field: str) -> int:
    if text and not re.fullmatch("[0-9]+", text):
        raise InvalidRequest(f"{field} must be an integer", field=field)
    return int((text or "").lstrip("0")[:_MAX_ID_DIGITS] or 0)
