"""Puts E2B's two applications together, and tells their requests from the native API's."""

import re

from fastapi import APIRouter, FastAPI
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Scope

from space.api.e2b.addresses import SandboxAddresses
from space.api.e2b.envd import filesystem, processes, transfers
from space.api.e2b.envd.connect import MAX_MESSAGE_BYTES
from space.api.e2b.errors import STREAM_TYPE, handle_errors
from space.api.e2b.management import (
    builds,
    creation,
    logs,
    sandboxes,
    secrets,
    snapshots,
    templates,
    volume_content,
    volumes,
)
from space.api.e2b.port_proxy import PortProxy
from space.api.openapi import NO_TELEMETRY
from space.control.services.container import Services
from space.model.limits import MAX_BODY_BYTES
from space.settings import Settings

MANAGEMENT = (
    creation.router,
    sandboxes.router,
    logs.router,
    snapshots.router,
    secrets.router,
    volumes.router,
    volume_content.router,
    builds.router,
    builds.upload_router,
    templates.router,
)
ENVD = (transfers.router, processes.router, filesystem.router)

_MANAGEMENT_PATH = re.compile(
    r"(/v[23])?/(sandboxes|snapshots|secrets|volumes|volumecontent|templates|template-uploads)(/.*)?",
    re.DOTALL,
)
_ENVD_PATH = re.compile(r"/(health|files|(process\.Process|filesystem\.Filesystem)/\w+)")
_SERVER_STREAMS = ("/process.Process/Start", "/process.Process/Connect", "/filesystem.Filesystem/WatchDir")
_STREAMED = re.compile(
    r"/files|/process\.Process/StreamInput|/template-uploads/\w+|/volumecontent/[^/]+/file"
)


class E2b:
    def __init__(self, services: Services, settings: Settings) -> None:
        self.addresses = SandboxAddresses(settings.ports_url)
        self.traffic = PortProxy(services.sandboxes, services.guests, services.tokens, self.addresses)
        self.management = _app(() if settings.api_role == "data" else MANAGEMENT, is_envd=False)
        self.envd = _app(ENVD, is_envd=True)

    def app_for(self, scope: Scope) -> ASGIApp | None:
        """Chooses by path, since the oldest SDK sends a sandbox's routing headers on management calls too."""
        address = self.addresses.of(scope)
        if _ENVD_PATH.fullmatch(scope["path"]) or (address and address.is_own_origin):
            return self.envd
        return self.management if _MANAGEMENT_PATH.fullmatch(scope["path"]) else None

    @staticmethod
    def is_connect_stream(path: str, headers: Headers) -> bool:
        """The path counts too, since FastAPI parses this content type as plain JSON on any other route."""
        return path in _SERVER_STREAMS and headers.get("content-type", "").startswith(STREAM_TYPE)

    @staticmethod
    def max_body_bytes(path: str) -> int | None:
        if _STREAMED.fullmatch(path):
            return None
        return MAX_MESSAGE_BYTES if path.endswith("/SendInput") else MAX_BODY_BYTES


def _app(routers: tuple[APIRouter, ...], *, is_envd: bool) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=NO_TELEMETRY)
    # Not `include_router`, which makes each route three times as slow to try.
    app.router.routes += [route for router in routers for route in router.routes]
    handle_errors(app, is_envd=is_envd)
    return app
