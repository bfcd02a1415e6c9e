"""Serves the web console's files. They hold nothing private: the pages get all they show from the API."""

import posixpath
from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.staticfiles import StaticFiles

import space
from space.api.middleware import csrf

router = APIRouter(include_in_schema=False)

_FILES = StaticFiles(directory=Path(space.__file__).with_name("console"))
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    # With no policy allowed, no string can become markup or a script.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",
}
# A host's own table may differ, and a browser runs no module of another type.
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


@router.get("/")
@router.get("/console")
async def find_console(request: Request) -> Response:
    csrf.require_same_origin(request)
    return RedirectResponse("/console/")


@router.api_route("/console/{path:path}", methods=["GET", "HEAD"])
async def get_console_file(request: Request, path: str) -> Response:
    csrf.require_same_origin(request)
    path = posixpath.normpath(path or "index.html")
    response = await _FILES.get_response(path, request.scope)
    media_type = _TYPES.get(posixpath.splitext(path)[1], "text/plain")
    response.headers.update(_HEADERS | {"Content-Type": f"{media_type}; charset=utf-8"})
    return response
