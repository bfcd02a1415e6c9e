"""Puts the HTTP application together."""

from collections import Counter

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from space import __version__
from space.api import (
    batches,
    builds,
    certificates,
    code,
    commands,
    console,
    egress,
    environments,
    events,
    files,
    garbage,
    history,
    lifecycle,
    monitoring,
    nodes,
    pools,
    ports,
    profiles,
    sandboxes,
    secrets,
    sessions,
    sign_in,
    snapshots,
    templates,
    tenants,
    usage,
    volumes,
)
from space.api.e2b.app import E2b
from space.api.edge import Edge
from space.api.errors import handle_errors
from space.api.guard import Guard
from space.api.openapi import NO_TELEMETRY, describe
from space.builds.builder import Builder
from space.control.plane import ControlPlane
from space.dataplane import routes as dataplane
from space.dataplane.ports import Ports
from space.settings import Settings


def create_app(plane: ControlPlane, builder: Builder, guard: Guard, settings: Settings) -> Edge:
    app = native_app(settings)
    origins = Ports(plane, settings.ports_url)
    app.state.plane, app.state.builder, app.state.ports = plane, builder, origins
    app.state.guard, app.state.settings, app.state.held_bytes = guard, settings, Counter()
    app.add_route("/readyz", monitoring.Readiness(plane).answer, include_in_schema=False)
    return Edge(app, origins, E2b(plane, builder, guard, settings), guard.under_way)


def native_app(settings: Settings) -> FastAPI:
    """Its routes, with no database behind them yet. `bin/docs` describes this."""
    app = FastAPI(
        title="Space",
        version=__version__,
        openapi_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        telemetry=NO_TELEMETRY,
    )
    managing = (
        lifecycle.router,
        batches.router,
        sandboxes.router,
        history.router,
        snapshots.router,
        events.router,
        templates.router,
        builds.router,
        commands.router,
        code.router,
        files.router,
        sessions.router,
        ports.router,
        volumes.router,
        egress.router,
        secrets.router,
        environments.router,
        *(nodes.router, certificates.router, pools.router, profiles.router, garbage.router),
        *(tenants.organizations_router, tenants.router, usage.router, sign_in.router, sign_in.open_router),
        console.router,
    )
    is_data_plane = settings.api_role == "data"
    for router in (*(() if is_data_plane else managing), dataplane.router, monitoring.router):
        app.include_router(router)
    handle_errors(app)

    async def openapi(request: Request) -> JSONResponse:
        return JSONResponse(describe(app, stable_only=request.scope["path"] == "/openapi-m1.json"))

    async def health(request: Request) -> JSONResponse:
        return JSONResponse({"ok": True})

    for path, endpoint in (("/openapi.json", openapi), ("/openapi-m1.json", openapi), ("/healthz", health)):
        app.add_route(path, endpoint, include_in_schema=False)
    return app
