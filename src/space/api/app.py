"""Puts the HTTP application together."""

from collections import Counter

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from space import __version__
from space.api.e2b.app import E2b
from space.api.errors import handle_errors
from space.api.middleware.auth import Authorizer
from space.api.middleware.dispatch import Dispatcher
from space.api.openapi import NO_TELEMETRY, describe
from space.api.routes import (
    batches,
    builds,
    code,
    commands,
    console,
    egress,
    environments,
    events,
    files,
    history,
    lifecycle,
    monitoring,
    ports,
    sandboxes,
    secrets,
    sessions,
    sign_in,
    snapshots,
    templates,
    volumes,
)
from space.api.routes.admin import certificates, egress_profiles, garbage, nodes, pools, tenancy, usage
from space.builds.builder import Builder
from space.control.plane import ControlPlane
from space.dataplane import routes as dataplane
from space.dataplane.ports import PortsApp
from space.settings import Settings


def create_app(plane: ControlPlane, builder: Builder, guard: Authorizer, settings: Settings) -> Dispatcher:
    app = native_app(settings)
    origins = PortsApp(plane, settings.ports_url)
    app.state.plane, app.state.builder, app.state.ports = plane, builder, origins
    app.state.guard, app.state.settings, app.state.held_bytes = guard, settings, Counter()
    app.add_route("/readyz", monitoring.Readiness(plane).answer, include_in_schema=False)
    return Dispatcher(app, origins, E2b(plane, builder, guard, settings), guard.under_way)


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
        nodes.router,
        certificates.router,
        pools.router,
        egress_profiles.router,
        garbage.router,
        tenancy.organizations_router,
        tenancy.router,
        usage.router,
        sign_in.router,
        sign_in.open_router,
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
