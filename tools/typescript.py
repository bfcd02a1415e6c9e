"""Writes the TypeScript SDK's types from the OpenAPI document."""

import json
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path

from tools import ROOT, openapi

SDK = ROOT / "sdk/typescript"
TYPES = SDK / "src/openapi.ts"
INSTALL = ("npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund")

_ROUTE = re.compile(r'"((?:GET|POST|PUT|PATCH|DELETE) /v1/[^"]*)"')
# The SDK reaches it by the URL in a response, and needs its frames.
_EVENTS = "GET /v1/sessions/{session_id}/events"


def document() -> openapi.Json:
    """Describes only the routes that the SDK names, so that no other makes its types stale."""
    named = {route for source in (SDK / "src").rglob("*.ts") for route in _ROUTE.findall(source.read_text())}
    whole = openapi.current(stable_only=False)
    routes = openapi.routes(whole)
    if unknown := sorted(named - routes.keys()):
        raise LookupError(f"the TypeScript SDK names routes that the API lacks: {', '.join(unknown)}")
    paths: openapi.Json = {}
    for route in sorted({*named, _EVENTS}):
        method, path = route.split()
        responses = {code: each for code, each in routes[route]["responses"].items() if code[0] == "2"}
        paths.setdefault(path, {})[method.lower()] = routes[route] | {"responses": responses}
    return openapi.without_unused_schemas(whole | {"paths": paths})


def types(modules: Path, env: Mapping[str, str] | None = None) -> str:
    """Returns what `TYPES` should hold. `modules` has the packages of the SDK's lock file."""
    # Without the option, a request's field that has a default would be required.
    argv = ["node", str(modules / "openapi-typescript/bin/cli.js"), "--default-non-nullable=false"]
    return subprocess.check_output(argv, input=json.dumps(document()), env=env, cwd=modules, encoding="utf-8")


if __name__ == "__main__":
    subprocess.run(INSTALL, cwd=SDK, check=True)
    TYPES.write_text(types(SDK / "node_modules"))
