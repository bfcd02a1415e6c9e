"""Errors in E2B's shapes. Its SDKs choose an exception by the status, the code and certain words."""

import json
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from space.api import errors
from space.control.services.guests import is_not_running
from space.model.errors import (
    NO_ROOM,
    Conflict,
    FailedPrecondition,
    Forbidden,
    GuestError,
    InvalidRequest,
    NotFound,
    NotReady,
    QuotaExceeded,
    RateLimited,
    ServiceUnavailable,
    SpaceError,
    Unauthorized,
)
from space.model.tenancy import Quota

NOT_FOUND_MESSAGE = "The sandbox was not found"
FULL_MESSAGE = "you have reached the maximum number of concurrent sandboxes"
"""Harbor and others wait and try again for as long as a 429 has "maximum number of concurrent"."""
STREAM_TYPE = "application/connect+json"

_ENVD_ERRORS: dict[type[SpaceError], tuple[int, str]] = {
    InvalidRequest: (400, "invalid_argument"),
    Unauthorized: (401, "unauthenticated"),
    Forbidden: (403, "permission_denied"),
    NotFound: (404, "not_found"),
    Conflict: (409, "failed_precondition"),
    FailedPrecondition: (400, "failed_precondition"),
    **dict.fromkeys((RateLimited, QuotaExceeded), (429, "resource_exhausted")),
    **dict.fromkeys((GuestError, NotReady, ServiceUnavailable), (502, "unavailable")),
}


def to_envd_error(error: SpaceError) -> tuple[int, str, str]:
    """Returns the status, Connect code and message that envd would give for an error."""
    if is_not_running(error):
        return 502, "unavailable", ": ".join(filter(None, (NOT_FOUND_MESSAGE, error.message)))
    if error.details.get("field") == "user":
        return 401, "unauthenticated", error.message
    if error.details.get("reason") in ("ENOSPC", "EDQUOT"):
        return 507, "failed_precondition", error.message
    if error.details.get("reason") == "EEXIST":
        return 409, "already_exists", error.message
    status, code = next(
        (_ENVD_ERRORS[kind] for kind in _ENVD_ERRORS if isinstance(error, kind)), (500, "internal")
    )
    return status, code, error.message


def as_full(error: SpaceError) -> tuple[int, str] | None:
    """Returns E2B's status and message, if the request may succeed once other sandboxes have ended."""
    is_quota = error.details.get("quota") in (Quota.SANDBOXES, Quota.VCPU, Quota.MEMORY)
    if is_quota or error.details.get("reason") == NO_ROOM:
        return 429, f"{FULL_MESSAGE}: {error.message}"
    return None


def frame(message: Any, *, is_last: bool = False) -> bytes:
    """Encodes a message as a frame of a Connect stream."""
    payload = json.dumps(message, separators=(",", ":")).encode()
    return bytes([2 * is_last]) + len(payload).to_bytes(4, "big") + payload


def reply(status: int, message: str, **more: object) -> Response:
    headers = {"x-content-type-options": "nosniff", "cache-control": "no-store"}
    body = json.dumps({"code": status, "message": message, **more})
    return Response(body, status, headers, "application/json")


def handle_errors(app: FastAPI, *, is_envd: bool) -> None:
    async def handle(request: Request, exception: Exception) -> Response:
        if isinstance(exception, ClientDisconnect):
            return Response(status_code=499)
        error, status = errors.explain(request, exception)
        if not is_envd and (full := as_full(error)):
            response = reply(*full, error_code=error.code)
            response.headers.update(errors.retry_after(error, 429))
            # The SDKs' own retries share one timeout, and Harbor does not retry a timeout.
            response.headers["Should-Retry"] = "false"
            return response
        if not is_envd:
            # To these SDKs, a sandbox that does not run is not there.
            status = 404 if is_not_running(error) else 400 if status in (412, 422) else status
            response = reply(status, error.message, error_code=error.code)
            response.headers.update(errors.retry_after(error, status))
            return response
        envd_status, code, message = to_envd_error(error)
        if request.headers.get("content-type", "").startswith(STREAM_TYPE):
            ending = frame({"error": {"code": code, "message": message}}, is_last=True)
            return Response(ending, media_type=STREAM_TYPE)
        status = status if status in (405, 413, 416) else envd_status
        return reply(status, message, **({"code": code} if "." in request.scope["path"] else {}))

    for kind in (SpaceError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, handle)
