"""HTTP to a sandbox's own ports, by the host that `get_host` gives or by the two routing headers."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from space.api.e2b import errors, port_keys
from space.api.e2b.addresses import ENVD_PORT, SandboxAddress, SandboxAddresses, find_id
from space.api.e2b.envd.auth import get_reachable, variables_of
from space.api.e2b.management.network import InboundOptions
from space.api.middleware import revocation
from space.control.records.sandboxes import SandboxRecord
from space.control.services.guests import GuestService, is_not_running
from space.control.services.sandboxes import SandboxService
from space.control.services.tokens import TokenService
from space.dataplane import header_filters, tunnels
from space.dataplane.disconnect import abort_response
from space.dataplane.proxy import Headers, ProxyExchange
from space.model import limits
from space.model.credentials import Credential
from space.model.documents import TOO_MANY_VALUES, has_too_many_values
from space.model.errors import Forbidden, InvalidRequest, NotFound, SpaceError
from space.model.ids import IdKind, uuid_of
from space.model.template import INTERPRETER_PORT
from space.model.text import printable

_TOKEN_HEADERS = {
    "e2b-traffic-access-token": Credential.TRAFFIC_TOKEN,
    "x-access-token": Credential.ACCESS_TOKEN,
}
_MAX_CELL_BYTES = 4 * limits.MIB


@dataclass
class PortProxy:
    """An ASGI application of its own. A request that it handles never reaches the API's routes."""

    _sandboxes: SandboxService
    _guests: GuestService
    _tokens: TokenService
    _addresses: SandboxAddresses

    def handles(self, scope: Scope) -> bool:
        return bool((address := self._addresses.of(scope)) and address.port != ENVD_PORT)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        address, exchange = self._addresses.of(scope), None
        assert address
        with suppress(ClientDisconnect):
            try:
                sandbox = await self._authenticate(request := Request(scope, receive), address)
                target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"])))
                if redirect := port_keys.redirect(request, address, target):
                    await redirect(scope, receive, send)
                    return
                inbound = InboundOptions.of(sandbox)
                headers, body = _request_headers(scope, address, inbound), receive
                if (address.port, request.method, scope["path"]) == (INTERPRETER_PORT, "POST", "/execute"):
                    headers, body = await _with_variables(
                        request, headers, variables_of(self._guests, sandbox)
                    )
                exchange = ProxyExchange(scope, body, send)
                spares_loopback = not inbound.expose_localhost_ports and address.port != INTERPRETER_PORT
                async with tunnels.open_tunnel(
                    self._guests, sandbox, address.port, spares_loopback=spares_loopback
                ) as tunnel:
                    if address.port in (inbound.https_ports or ()):
                        await tunnel.start_tls()
                    await exchange.run(
                        tunnel, target, headers, partial(_filter_response_headers, request, address, target)
                    )
            except SpaceError as error:
                has_started = exchange and exchange.has_started
                await (
                    abort_response(scope, receive)
                    if has_started
                    else _error_response(error, address)(scope, receive, send)
                )

    async def _authenticate(self, request: Request, address: SandboxAddress) -> SandboxRecord:
        if not 0 < address.port < 2**16:
            raise InvalidRequest("a port is a number from 1 to 65535")
        sandbox = await get_reachable(self._sandboxes, find_id(IdKind.SANDBOX, address.sandbox))
        # The interpreter runs whatever it is sent, so it is never public.
        is_public = InboundOptions.of(sandbox).allow_public_traffic and address.port != INTERPRETER_PORT
        if is_public and (claims := await port_keys.verify(self._tokens, request, address, sandbox.id)):
            revocation.bind_to_key(request, claims.key_id)
            return sandbox
        for header, kind in _TOKEN_HEADERS.items():
            claims = await self._tokens.verify(kind, request.headers.get(header))
            if claims and claims.subject == uuid_of(sandbox.id):
                revocation.bind_to_key(request, claims.key_id)
                return sandbox
        either = "all of the address that `get_host` gives, or " * is_public
        raise Forbidden(f"this port needs {either}the sandbox's traffic token, as `E2B-Traffic-Access-Token`")


def _request_headers(scope: Scope, address: SandboxAddress, inbound: InboundOptions) -> Headers:
    # On the API's origin, the cookies are the API's.
    dropped = (b"e2b-sandbox-id", b"e2b-sandbox-port", *(() if address.is_own_origin else (b"cookie",)))
    kept = header_filters.without_credentials(
        [header for header in scope["headers"] if header[0] not in dropped]
    )
    if not inbound.mask_request_host:
        return kept
    mask = inbound.mask_request_host.replace("${PORT}", str(address.port)).encode()
    kept = [header for header in kept if header[0] != b"x-forwarded-host"]
    return [
        (b"host", mask),
        *((b"x-forwarded-host" if name == b"host" else name, value) for name, value in kept),
    ]


def _filter_response_headers(
    request: Request, address: SandboxAddress, target: bytes, headers: Headers
) -> Headers:
    if address.key and address.is_key_in_path:
        headers = port_keys.with_key_in_location(headers, address.key, request.headers["host"], target)
    return (
        header_filters.confine_cookies(headers)
        if address.is_own_origin
        else header_filters.sandbox_response(headers)
    )


async def _with_variables(
    request: Request, headers: Headers, variables: dict[str, str]
) -> tuple[Headers, Receive]:
    """Adds the sandbox's variables to a cell, since the kernel started before the sandbox was created."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > _MAX_CELL_BYTES:
            raise InvalidRequest(f"the body exceeds {_MAX_CELL_BYTES} bytes")
    if has_too_many_values(body):
        raise InvalidRequest(TOO_MANY_VALUES)
    # A malformed body is passed on as it is, and the interpreter says what is wrong with it.
    with suppress(ValueError):
        cell = from_json(body)
        if isinstance(cell, dict) and isinstance(cell_variables := cell.get("env_vars") or {}, dict):
            body[:] = to_json(cell | {"env_vars": variables | cell_variables})
    waiting: list[Message] = [{"type": "http.request", "body": bytes(body)}]

    async def receive() -> Message:
        return waiting.pop() if waiting else await request.receive()

    kept = [header for header in headers if header[0] not in (b"content-length", b"transfer-encoding")]
    return [*kept, (b"content-length", b"%d" % len(body))], receive


def _error_response(error: SpaceError, address: SandboxAddress) -> Response:
    where = {"sandboxId": printable(address.sandbox, 64), "port": address.port}
    if is_not_running(error) or isinstance(error, NotFound):
        return errors.reply(502, errors.NOT_FOUND_MESSAGE, **where)
    if error.details.get("resource") == "port":
        return errors.reply(502, "The sandbox is running but port is not open", **where)
    return errors.reply(errors.to_envd_error(error)[0], error.message, **where)
