"""The routes that an attachment token opens. An API key opens none of them."""

import re
from typing import Annotated, Any

from fastapi import APIRouter, Header, Request
from pydantic import BaseModel

from space.control import sessions
from space.control.plane import ControlPlane
from space.dataplane.attachment import Target
from space.dataplane.events import MEDIA_TYPE, EventStream
from space.model.credentials import Credential
from space.model.errors import InvalidRequest, Unauthorized
from space.model.ids import Kind

PREFIX = "/v1/sessions/"
SECURITY_SCHEME = "attachment_token"


class DataPlaneProblem(BaseModel):
    code: str
    message: str
    retryable: bool
    details: list[dict[str, str]] = []


class DataPlaneError(BaseModel):
    error: DataPlaneProblem


_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {"description": "The process's events", "content": {MEDIA_TYPE: {"schema": {"type": "string"}}}},
    "4XX": {"model": DataPlaneError},
    "5XX": {"model": DataPlaneError},
}

router = APIRouter(tags=["data plane"])


def events_path(session_id: str) -> str:
    return f"{PREFIX}{session_id}/events"


@router.get(
    events_path("{session_id}"),
    response_model=None,
    responses=_RESPONSES,
    openapi_extra={"security": [{SECURITY_SCHEME: []}]},
)
async def stream_events(
    request: Request, session_id: str, last_event_id: Annotated[str | None, Header()] = None
) -> EventStream:
    """Attach to a command. The first attach starts it; later ones replay, or resume after `Last-Event-ID`."""
    token = _token(request)
    session_id = Kind.SESSION.parse(session_id, "session_id")
    if last_event_id and not re.fullmatch("[0-9]{1,19}", last_event_id):
        raise InvalidRequest("Last-Event-ID must be an integer", field="Last-Event-ID")
    plane: ControlPlane = request.app.state.plane
    async with plane.database.connection() as connection:
        session, sandbox = await sessions.authenticate(connection, token, session_id)
    return EventStream(Target(plane, sandbox, session), after_id=int(last_event_id or 0))


def bearer(request: Request) -> str | None:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() or None if scheme.lower() == "bearer" else None


def _token(request: Request) -> str:
    if in_url := {"token", "access_token", "data_plane_token"} & request.query_params.keys():
        raise InvalidRequest(
            "a token in a URL ends up in logs; send it as a Bearer token", field=in_url.pop()
        )
    offered = (item.strip() for item in request.headers.get("sec-websocket-protocol", "").split(","))
    token = bearer(request) or next(
        (item for item in offered if item.startswith(Credential.ATTACHMENT_TOKEN)), None
    )
    if not token:
        raise Unauthorized("send the session's attachment token as `Authorization: Bearer TOKEN`")
    if not Credential.ATTACHMENT_TOKEN.matches(token):
        raise InvalidRequest(
            "this route needs the session's attachment token (dpt_...), not an API key", field="Authorization"
        )
    return token
