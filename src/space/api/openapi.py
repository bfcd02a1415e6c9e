"""The API's two descriptions: all of it, and the stable part."""

from typing import Any

from fastapi import FastAPI

from space.dataplane.routes import SECURITY_SCHEME

# FastAPI's own could export the contents of requests, and those hold users' secrets.
NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
INCUBATING = {"x-incubating": True}
"""As a route's `openapi_extra`, keeps it out of the stable document."""


def describe(app: FastAPI, *, stable_only: bool) -> dict[str, Any]:
    whole = app.openapi()
    paths = {
        path: kept
        for path, methods in whole["paths"].items()
        if (
            kept := {
                name: route
                for name, route in methods.items()
                if not (stable_only and route.get("x-incubating"))
            }
        )
    }
    schemes = {
        "api_key": {"type": "http", "scheme": "bearer", "description": "An API key, `spk_...`"},
        SECURITY_SCHEME: {"type": "http", "scheme": "bearer", "description": "A session's token, `dpt_...`"},
    }
    return whole | {
        "paths": paths,
        "security": [{"api_key": []}],
        "components": whole["components"] | {"securitySchemes": schemes},
    }
