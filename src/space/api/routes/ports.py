"""Routes that give a guest's port an origin of its own."""

from typing import Annotated, ClassVar, Literal

from fastapi import Path, Request
from pydantic import BaseModel, Field

from space.api.dependencies import CurrentCaller, Ports
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.schemas.fields import Body
from space.control.records.sessions import PortRecord
from space.dataplane.ports import PortsApp

router = management_router("ports")

_PORTS = "/sandboxes/{sandbox_id}/ports"

PortNumber = Annotated[int, Path(ge=1, le=65_535)]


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
async def list_ports(request: Request, ports: Ports, caller: CurrentCaller, sandbox_id: str) -> Exposures:
    return Exposures(exposures=[_exposure(request, row) for row in await ports.list_open(caller, sandbox_id)])


@router.post(f"{_PORTS}/{{port}}:open", openapi_extra=INCUBATING)
async def open_port(
    request: Request,
    ports: Ports,
    caller: CurrentCaller,
    sandbox_id: str,
    port: PortNumber,
    body: OpenPort | None = None,
) -> Opened:
    """Open a port, or change its visibility. Each call returns another token."""
    row, token = await ports.open(caller, sandbox_id, port, bool(body and body.visibility == "public"))
    return Opened(exposure=_exposure(request, row, token))


@router.post(f"{_PORTS}/{{port}}:close", openapi_extra=INCUBATING)
async def close_port(
    request: Request, ports: Ports, caller: CurrentCaller, sandbox_id: str, port: PortNumber
) -> Exposures:
    """Close a port, revoke its tokens and end its connections. Returns the ports that are still open."""
    await ports.close(caller, sandbox_id, port)
    return await list_ports(request, ports, caller, sandbox_id)


def _exposure(request: Request, row: PortRecord, token: str | None = None) -> Exposure:
    proxy: PortsApp = request.app.state.ports
    url = proxy.url_of(row.sandbox_id, row.port, request)
    return Exposure(port=row.port, visibility="public" if row.is_public else "private", url=url, token=token)
