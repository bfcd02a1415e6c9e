"""Turns an exception into the native API's reply. E2B's routes share `explain` and `retry_after`."""

import json
from collections.abc import Mapping

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from space.dataplane.routes import PREFIX as DATA_PLANE
from space.model.errors import GuestError, InvalidRequest, NotFound, NotReady, ServiceUnavailable, SpaceError
from space.model.tenancy import NAME_PATTERN
from space.model.text import printable


def handle_errors(app: FastAPI) -> None:
    for kind in (SpaceError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle)


def explain(request: Request, exception: Exception) -> tuple[SpaceError, int]:
    """Returns the error and the HTTP status for an exception."""
    match exception:
        case SpaceError():
            return exception, exception.status
        case RequestValidationError():
            return _invalid(request, exception)
        case HTTPException(status_code=404):
            return NotFound("there is no such route"), 404
        case HTTPException(status_code=405):
            return InvalidRequest("the route does not take this method"), 405
        case HTTPException():
            return InvalidRequest(exception.detail, field="body"), exception.status_code
    # The server logs the exception once this has been sent.
    return SpaceError("something went wrong; the api's log has the details"), 500


def retry_after(error: SpaceError, status: int) -> dict[str, str]:
    is_retryable = status in (429, 503) and error.retryable
    return {"Retry-After": error.details.get("retry_after", "2")} if is_retryable else {}


async def _handle(request: Request, exception: Exception) -> Response:
    if isinstance(exception, ClientDisconnect):
        return Response(status_code=499)
    headers = exception.headers if isinstance(exception, HTTPException) else None
    return _reply(request, *explain(request, exception), headers)


def _invalid(request: Request, invalid: RequestValidationError) -> tuple[SpaceError, int]:
    problem = invalid.errors()[0]
    source, *path = problem["loc"]
    if problem["type"] == "json_invalid":
        return InvalidRequest(f"the body is not valid JSON: {problem['ctx']['error']}", field="body"), 400
    field = printable(".".join(part for part in path if isinstance(part, str)) or source, 200)
    if problem["type"] == "extra_forbidden":
        return InvalidRequest(f"unknown field {field}", field=field), 400
    entries = [part + 1 for part in path if isinstance(part, int)]
    where = f"{field}, entry {entries[0]}" if entries else field
    wrong_shape = source == "body" and (problem["type"] == "missing" or problem["type"].endswith("_type"))
    # The contract has 422 for a body of the wrong shape, except on this route.
    status = 422 if wrong_shape and not request.scope["path"].endswith(":signal") else 400
    why = problem["msg"].removeprefix("Value error, ")
    if problem["type"].startswith("datetime_"):
        why = "write a date or a time, such as 2030-01-31 or 2030-01-31T12:00:00Z"
    elif problem.get("ctx", {}).get("pattern") == NAME_PATTERN:
        why = "use up to 63 letters, digits, dots, dashes and underscores, beginning with a letter or digit"
    return InvalidRequest(f"{where}: {why}", field=field), status


def _reply(
    request: Request, error: SpaceError, status: int, extra: Mapping[str, str] | None = None
) -> Response:
    body = error.to_json()
    if request.scope["path"].startswith(DATA_PLANE):
        body = {"error": {name: value for name, value in body.items() if value != []}}
    else:
        body["request_id"] = request.state.request_id
        if isinstance(error, NotReady | GuestError):  # Those codes belong to the data plane.
            body["code"] = ServiceUnavailable.code
    headers = {**(extra or {}), **retry_after(error, status)}
    if status == 416:
        headers["Content-Range"] = f"bytes */{error.details['size']}"
    if status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    return Response(json.dumps(body), status, headers, media_type="application/json")
