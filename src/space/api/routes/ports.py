"""Routes that give a guest's port an origin of its own."""

from typing import Annotated, ClassVar, Literal

from fastapi import Path
from pydantic import BaseModel, Field

from space.api.context import Managing, RequestContext, management_router
from space.api.openapi import INCUBATING
from space.api.schemas.fields import Body
from space.control.db import ports
from space.control.records.sessions import PortRecord
from space.dataplane.ports import PortsApp
from space.guest import protocol
from space.model.errors import InvalidRequest

router = management_router("ports")

_PORTS = "/sandboxes/{sandbox_id}/ports"

Number = Annotated[int, Path(ge=1, le=65_535)]


class OpenPort(Body):
    synonyms: ClassVar = {"public": "visibility", "private": "visibility"}

    protocol: Literal["tcp", "http"] = "tcp"
    visibility: Literal["private", "public"] = "private"


class Exposure(BaseModel):
    port: int
    protocol: Literal["tcp"] = "tcp"
    visibility: Literal["private", "public"]
    url: str
    token: str | None = Field(None, description="Only when it is opened. Send it as `X-Space-Token`.")


class Opened(BaseModel):
    exposure: Exposure


class Exposures(BaseModel):
    exposures: list[Exposure]


@router.get(_PORTS, openapi_extra=INCUBATING)
async def list_ports(context: Managing, sandbox_id: str) -> Exposures:
    sandbox = await context.sandbox(sandbox_id)
    async with context.plane.database.connection() as connection:
        return Exposures(
            exposures=[_view(context, row) for row in await ports.list_for_sandbox(connection, sandbox.id)]
        )


@router.post(f"{_PORTS}/{{port}}:open", openapi_extra=INCUBATING)
async def open_port(context: Managing, sandbox_id: str, port: Number, body: OpenPort | None = None) -> Opened:
    """Open a port, or change who may use it. Each call gives one more token."""
    if port == protocol.PORT:
        raise InvalidRequest(f"port {port} is the agent's own", field="port")
    sandbox, is_public = await context.sandbox(sandbox_id), bool(body and body.visibility == "public")
    async with context.plane.database.transaction() as connection:
        row, token = await ports.upsert(connection, sandbox.id, port, is_public, context.caller.key_id)
    context.plane.notifications.publish(f"{sandbox.id}:{port}")
    return Opened(exposure=_view(context, row, token))


@router.post(f"{_PORTS}/{{port}}:close", openapi_extra=INCUBATING)
async def close_port(context: Managing, sandbox_id: str, port: Number) -> Exposures:
    """Void its tokens and cut its connections. It answers with those that are still open."""
    sandbox = await context.sandbox(sandbox_id)
    async with context.plane.database.connection() as connection:
        await ports.delete(connection, sandbox.id, port)
    context.plane.notifications.publish(f"{sandbox.id}:{port}")
    return await list_ports(context, sandbox_id)


def _view(context: RequestContext, row: PortRecord, token: str | None = None) -> Exposure:
    origins: PortsApp = context.request.app.state.ports
    url = origins.url_of(row.sandbox_id, row.port, context.request)
    return Exposure(port=row.port, visibility="public" if row.is_public else "private", url=url, token=token)
