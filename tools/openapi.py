"""The API's description, without a server."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from fastapi import FastAPI

from space.api.app import native_app
from space.api.openapi import describe
from space.settings import Settings

Json = dict[str, Any]


def current(*, stable_only: bool) -> Json:
    """Returns the document as it is served, without the schemas that none of its routes use."""
    described = describe(_app(), stable_only=stable_only)
    return without_unused_schemas(json.loads(json.dumps(described)))


def without_unused_schemas(document: Json) -> Json:
    schemas = document["components"]["schemas"]
    used: set[str] = set()
    waiting = set(_references(document["paths"]))
    while waiting:
        used |= waiting
        waiting = set(_references([schemas[name] for name in waiting])) - used
    kept = {name: schemas[name] for name in sorted(used)}
    return document | {"components": document["components"] | {"schemas": kept}}


def routes(document: Json) -> dict[str, Json]:
    """Returns the routes, keyed by `METHOD PATH`."""
    return {
        f"{method.upper()} {path}": route
        for path, methods in document["paths"].items()
        for method, route in methods.items()
    }


def name_of(reference: str) -> str:
    return reference.rpartition("/")[2]


@functools.cache
def _app() -> FastAPI:
    return native_app(Settings.model_construct())


def _references(value: object) -> Iterator[str]:
    if isinstance(value, dict):
        if "$ref" in value:
            yield name_of(value["$ref"])
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _references(item)
