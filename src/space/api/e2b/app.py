"""Puts E2B's two applications together, and tells their requests from the native API's."""

import asyncio
import re

from fastapi import APIRouter, FastAPI
from starlette.types import ASGIApp, Scope

from space.api.e2b.addresses import SandboxAddresses
from space.api.e2b.envd import filesystem, processes, transfers
from space.api.e2b.envd.connect import MAX_MESSAGE_BYTES
from space.api.e2b.errors import handle_errors
from space.api.e2b.management import (
    builds,
    creation,
    sandboxes,
    secrets,
    snapshots,
    templates,
    volume_content,
    volumes,
)
from space.api.e2b.port_proxy import PortProxy
from space.api.middleware.auth import Authorizer
from space.api.openapi import NO_TELEMETRY
from space.builds.builder import Builder
from space.control.plane import ControlPlane
from space.model.limits import MAX_BODY_BYTES
from space.settings import Settings

MANAGEMENT = (
    creation.router,
    sandboxes.router,
    snapshots.router,
    secrets.router,
    volumes.router,
    volume_content.router,
    builds.router,
    builds.upload_router,
    templates.router,
)
INSIDE = (transfers.router, processes.router, filesystem.router)

_MANAGEMENT_PATH = re.compile(
    r"(/v[23])?/(sandboxes|snapshots|secrets|volumes|volumecontent|templates|template-uploads)(/.*)?",
    re.DOTALL,
)
_INSIDE_PATH = re.compile(r"/(health|files|(process\.Process|filesystem\.Filesystem)/\w+)")
_STREAMED = re.compile(
    r"/files|/process\.Process/StreamInput|/template-uploads/\w+|/volumecontent/[^/]+/file"
)


class E2b:
    def __init__(self, plane: ControlPlane, builder: Builder, guard: Authorizer, settings: Settings) -> None:
        self.addresses = SandboxAddresses(settings.ports_url)
        self.traffic = PortProxy(plane, self.addresses)
        management = () if settings.api_role == "data" else MANAGEMENT
        self._management, self._inside = _app(management, is_inside=False), _app(INSIDE, is_inside=True)
        for state in (self._management.state, self._inside.state):
            state.plane, state.builder, state.settings, state.addresses = (
                plane,
                builder,
                settings,
                self.addresses,
            )
        self._management.state.guard = guard
        self._inside.state.searches, self._inside.state.searching = 0, asyncio.Lock()

    def app_for(self, scope: Scope) -> ASGIApp | None:
        """By the path, since the oldest SDK sends a sandbox's routing headers on a management call too."""
        address = self.addresses.of(scope)
        if _INSIDE_PATH.fullmatch(scope["path"]) or (address and address.is_own_origin):
            return self._inside
        return self._management if _MANAGEMENT_PATH.fullmatch(scope["path"]) else None

    @staticmethod
    def max_body_bytes(path: str) -> int | None:
        if _STREAMED.fullmatch(path):
            return None
        return MAX_MESSAGE_BYTES if path.endswith("/SendInput") else MAX_BODY_BYTES


def _app(routers: tuple[APIRouter, ...], *, is_inside: bool) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=NO_TELEMETRY)
    for router in routers:
        app.include_router(router)
    handle_errors(app, is_inside=is_inside)
    return app
