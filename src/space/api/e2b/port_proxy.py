"""HTTP to a sandbox's own ports, by the host that `get_host` gives or by the two routing headers."""

from contextlib import suppress
from functools import partial

from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from space.api.e2b import errors, port_keys
from space.api.e2b.addresses import ENVD_PORT, SandboxAddress, SandboxAddresses, find_id, uuid_of
from space.api.e2b.envd.auth import reachable, variables_of
from space.api.e2b.management.network import InboundOptions
from space.api.middleware import revocation
from space.control.plane import ControlPlane
from space.control.records.sandboxes import SandboxRecord
from space.control.tenancy import tokens
from space.dataplane import header_filters, tunnels
from space.dataplane.disconnect import cut
from space.dataplane.proxy import Headers, ProxyExchange
from space.model import limits
from space.model.credentials import Credential
from space.model.documents import TOO_MANY_VALUES, has_too_many_values
from space.model.errors import Forbidden, InvalidRequest, NotFound, SpaceError
from space.model.ids import IdKind
from space.model.template import INTERPRETER_PORT
from space.model.text import printable

_TOKEN_HEADERS = {
    "e2b-traffic-access-token": Credential.TRAFFIC_TOKEN,
    "x-access-token": Credential.ACCESS_TOKEN,
}
_MAX_CELL_BYTES = 4 * limits.MIB


class PortProxy:
    """An application of its own. Nothing that it claims ever reaches the API's routes."""

    def __init__(self, plane: ControlPlane, addresses: SandboxAddresses) -> None:
        self._plane = plane
        self._addresses = addresses

    def claims(self, scope: Scope) -> bool:
        return bool((address := self._addresses.of(scope)) and address.port != ENVD_PORT)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        address, exchange = self._addresses.of(scope), None
        assert address
        with suppress(ClientDisconnect):
            try:
                sandbox = await self._admit(request := Request(scope, receive), address)
                target = b"?".join(filter(None, (scope["raw_path"], scope["query_string"])))
                if moved := port_keys.redirect(request, address, target):
                    await moved(scope, receive, send)
                    return
                inward = InboundOptions.of(sandbox)
                headers, body = _headers(scope, address, inward), receive
                if (address.port, request.method, scope["path"]) == (INTERPRETER_PORT, "POST", "/execute"):
                    headers, body = await _with_variables(
                        request, headers, variables_of(self._plane, sandbox)
                    )
                exchange = ProxyExchange(scope, body, send)
                spares_loopback = not inward.expose_localhost_ports and address.port != INTERPRETER_PORT
                async with tunnels.open_tunnel(
                    self._plane, sandbox, address.port, spares_loopback=spares_loopback
                ) as tunnel:
                    if address.port in (inward.https_ports or ()):
                        await tunnel.start_tls()
                    await exchange.run(tunnel, target, headers, partial(_screen, request, address, target))
            except SpaceError as error:
                has_begun = exchange and exchange.has_begun
                await (cut(scope, receive) if has_begun else _refusal(error, address)(scope, receive, send))

    async def _admit(self, request: Request, address: SandboxAddress) -> SandboxRecord:
        if not 0 < address.port < 2**16:
            raise InvalidRequest("a port is a number from 1 to 65535")
        sandbox = await reachable(self._plane, find_id(IdKind.SANDBOX, address.sandbox))
        # The interpreter runs whatever it is sent, so it is never public.
        is_public = InboundOptions.of(sandbox).allow_public_traffic and address.port != INTERPRETER_PORT
        if is_public and (key_id := await port_keys.issued_to(self._plane, request, address, sandbox.id)):
            revocation.tie(request, key_id)
            return sandbox
        for header, kind in _TOKEN_HEADERS.items():
            grant = await tokens.verify(self._plane, kind, request.headers.get(header))
            if grant and grant.subject == uuid_of(sandbox.id):
                revocation.tie(request, grant.key_id)
                return sandbox
        either = "all of the address that `get_host` gives, or " * is_public
        raise Forbidden(f"this port needs {either}the sandbox's traffic token, as `E2B-Traffic-Access-Token`")


def _headers(scope: Scope, address: SandboxAddress, inward: InboundOptions) -> Headers:
    # On the API's origin, the cookies are the API's.
    dropped = (b"e2b-sandbox-id", b"e2b-sandbox-port", *(() if address.is_own_origin else (b"cookie",)))
    kept = header_filters.without_credentials(
        [header for header in scope["headers"] if header[0] not in dropped]
    )
    if not inward.mask_request_host:
        return kept
    mask = inward.mask_request_host.replace("${PORT}", str(address.port)).encode()
    kept = [header for header in kept if header[0] != b"x-forwarded-host"]
    return [
        (b"host", mask),
        *((b"x-forwarded-host" if name == b"host" else name, value) for name, value in kept),
    ]


def _screen(request: Request, address: SandboxAddress, target: bytes, headers: Headers) -> Headers:
    if address.key and address.is_key_in_path:
        headers = port_keys.with_key_in_location(headers, address.key, request.headers["host"], target)
    return (
        header_filters.confine_cookies(headers) if address.is_own_origin else header_filters.disarm(headers)
    )


async def _with_variables(
    request: Request, headers: Headers, variables: dict[str, str]
) -> tuple[Headers, Receive]:
    """The kernel was started before the sandbox was made, so it gets the sandbox's with each cell."""
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > _MAX_CELL_BYTES:
            raise InvalidRequest(f"the body exceeds {_MAX_CELL_BYTES} bytes")
    if has_too_many_values(body):
        raise InvalidRequest(TOO_MANY_VALUES)
    with suppress(ValueError, TypeError, AttributeError):  # The interpreter says what is wrong with it.
        cell = from_json(body)
        body[:] = to_json(cell | {"env_vars": variables | (cell.get("env_vars") or {})})
    waiting: list[Message] = [{"type": "http.request", "body": bytes(body)}]

    async def receive() -> Message:
        return waiting.pop() if waiting else await request.receive()

    kept = [header for header in headers if header[0] not in (b"content-length", b"transfer-encoding")]
    return [*kept, (b"content-length", b"%d" % len(body))], receive


def _refusal(error: SpaceError, address: SandboxAddress) -> Response:
    where = {"sandboxId": printable(address.sandbox, 64), "port": address.port}
    if errors.is_gone(error) or isinstance(error, NotFound):
        return errors.reply(502, errors.GONE, **where)
    if error.details.get("resource") == "port":
        return errors.reply(502, "The sandbox is running but port is not open", **where)
    return errors.reply(errors.inside(error)[0], error.message, **where)
