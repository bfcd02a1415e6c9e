"""The two OpenAPI documents: the whole API, and its stable part."""

from functools import cache
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute
from pydantic import TypeAdapter

from space.api.schemas.responses import CommandFrame
from space.dataplane import schemas
from space.dataplane.routes import SECURITY_SCHEME

# FastAPI's own could export the contents of requests, and those hold users' secrets.
NO_TELEMETRY: Any = {"tracing": False, "metrics": False, "logs": False, "auto_configure": False}
INCUBATING = {"x-incubating": True}
"""As a route's `openapi_extra`, keeps it out of the stable document."""


def operation_id(route: APIRoute) -> str:
    return route.name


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
        "components": {
            "schemas": dict(sorted((_frame_schemas() | whole["components"]["schemas"]).items())),
            "securitySchemes": schemes,
        },
    }


@cache
def _frame_schemas() -> dict[str, Any]:
    """Returns the schemas of stream frames. FastAPI finds none, since no route returns one as JSON."""
    unions: dict[str, tuple[Any, str]] = {
        "StreamFrame": (schemas.StreamFrame, "The data of an event in a session's stream."),
        "CommandStreamFrame": (CommandFrame | schemas.StreamFrame, "The same, where a create is the stream."),
        "SocketFrame": (schemas.SocketFrame, "What the server sends on a session's WebSocket."),
        "ClientFrame": (schemas.ClientFrame, "What a client sends on a session's WebSocket."),
    }
    found: dict[str, Any] = {}
    for name, (union, description) in unions.items():
        schema = TypeAdapter(union).json_schema(ref_template="#/components/schemas/{model}")
        found |= schema.pop("$defs") | {name: schema | {"description": description}}
    return found
