"""Puts the HTTP application together."""

from collections import Counter

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from space import __version__
from space.api.e2b.app import E2b
from space.api.errors import handle_errors
from space.api.middleware.auth import Authorizer
from space.api.middleware.dispatch import Dispatcher
from space.api.middleware.revocation import ActiveRequests
from space.api.openapi import NO_TELEMETRY, describe, operation_id
from space.api.routes import (
    batches,
    builds,
    code,
    command_history,
    commands,
    console,
    egress,
    environments,
    events,
    file_tools,
    files,
    history,
    lifecycle,
    monitoring,
    ports,
    queue,
    sandboxes,
    secrets,
    sessions,
    shells,
    sign_in,
    snapshots,
    sync,
    templates,
    volumes,
)
from space.api.routes.admin import audit, certificates, egress_profiles, garbage, nodes, pools, tenancy, usage
from space.builds.builder import Builder
from space.control.services.container import Services
from space.dataplane import routes as dataplane
from space.dataplane.ports import PortsApp
from space.settings import Settings


def create_app(services: Services, builder: Builder, settings: Settings) -> Dispatcher:
    native, e2b = native_app(settings), E2b(services, settings)
    ports = PortsApp(services.guests, services.sessions, services.ports, settings.ports_url)
    authorizer = Authorizer(
        services.api_keys, services.audit_log, services.request_rates, settings.requests_per_second
    )
    for state in (native.state, e2b.management.state, e2b.envd.state):
        state.services, state.builder, state.settings = services, builder, settings
        state.authorizer, state.addresses = authorizer, e2b.addresses
    native.state.ports, native.state.held_bytes = ports, Counter()
    # Routes are tried in order, and these get most requests. `native_app` has the manual's order.
    busiest = {id(route) for router in (commands.router, files.router) for route in router.routes}
    native.router.routes.sort(key=lambda route: id(route) not in busiest)
    readiness = monitoring.Readiness(services.readiness_checks)
    native.add_route("/readyz", readiness.respond, include_in_schema=False)
    return Dispatcher(native, ports, e2b, ActiveRequests(services.api_keys))


def native_app(settings: Settings) -> FastAPI:
    """Returns the native API with no services behind it yet, which is enough for `bin/docs`."""
    app = FastAPI(
        title="Space",
        version=__version__,
        openapi_url=None,
        redirect_slashes=False,
        generate_unique_id_function=operation_id,
        telemetry=NO_TELEMETRY,
    )
    management = (
        lifecycle.router,
        batches.router,
        sandboxes.router,
        history.router,
        queue.router,
        snapshots.router,
        events.router,
        templates.router,
        builds.router,
        commands.router,
        command_history.router,
        shells.router,
        code.router,
        files.router,
        sync.router,
        file_tools.router,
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
        audit.router,
        sign_in.router,
    )
    if settings.api_role != "data":
        # Not `include_router`, which makes each route three times as slow to try.
        app.router.routes += [route for router in management for route in router.routes]
        app.include_router(sign_in.open_router)
        app.include_router(console.router)
    app.include_router(dataplane.router)
    app.include_router(monitoring.router)
    handle_errors(app)

    async def openapi(request: Request) -> JSONResponse:
        return JSONResponse(describe(app, stable_only=request.scope["path"] == "/openapi-m1.json"))

    async def health(request: Request) -> JSONResponse:
        return JSONResponse({"ok": True})

    for path, endpoint in (("/openapi.json", openapi), ("/openapi-m1.json", openapi), ("/healthz", health)):
        app.add_route(path, endpoint, include_in_schema=False)
    return app
