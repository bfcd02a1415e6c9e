"""Reads credentials from a request."""

from starlette.requests import HTTPConnection

from space.model.credentials import Credential
from space.model.errors import InvalidRequest, Unauthorized


def bearer(request: HTTPConnection) -> str | None:
    scheme, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() or None if scheme.lower() == "bearer" else None


def offered(request: HTTPConnection) -> str | None:
    """Returns the request's attachment token, if it has one."""
    if in_url := {"token", "access_token", "data_plane_token"} & request.query_params.keys():
        raise InvalidRequest(
            "a token in a URL ends up in logs; send it as a Bearer token", field=in_url.pop()
        )
    items = (item.strip() for item in request.headers.get("sec-websocket-protocol", "").split(","))
    return bearer(request) or next(
        (item for item in items if item.startswith(Credential.ATTACHMENT_TOKEN)), None
    )


def required(request: HTTPConnection) -> str:
    if not (token := offered(request)):
        raise Unauthorized("send the session's attachment token as `Authorization: Bearer TOKEN`")
    if not Credential.ATTACHMENT_TOKEN.matches(token):
        raise InvalidRequest(
            "this route needs the session's attachment token (dpt_...), not an API key", field="Authorization"
        )
    return token
