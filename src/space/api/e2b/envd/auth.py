"""Authenticates envd requests, by the sandbox's access token or a signed URL."""

import base64
import binascii
import hashlib
import hmac
import posixpath
import re
import time
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from space.api.dependencies import provide
from space.api.e2b.addresses import e2b_id, find_id
from space.api.e2b.envd.endings import has_ended
from space.api.e2b.management.responses import has_memory, template_id
from space.api.middleware import revocation
from space.control.fleet import not_running
from space.control.records.sandboxes import SandboxRecord
from space.control.services.container import Services
from space.control.services.guests import GuestService
from space.control.services.sandboxes import SandboxService
from space.control.services.sessions import SessionService
from space.control.services.tokens import TokenClaims, TokenService
from space.model import limits
from space.model.credentials import Credential
from space.model.errors import GuestError, NotFound, ServiceUnavailable, Unauthorized
from space.model.ids import IdKind
from space.model.lifecycle import State
from space.model.template import Manifest
from space.rpc.agent.client import AgentClient
from space.rpc.agent.files import FilesClient

USER_VARIABLE = "E2B_DEFAULT_USER"
"""Set in a template that was built through the E2B API."""
IMAGE_WORKDIR_VARIABLE = "E2B_IMAGE_WORKDIR"
"""Set in such a template if its working directory is still its image's."""

SHELL = "/bin/bash"
"""The SDKs run every command and terminal with it."""


@dataclass(frozen=True)
class EnvdRequest:
    """An authenticated request to a running sandbox."""

    request: Request
    guests: GuestService
    sessions: SessionService
    sandbox: SandboxRecord
    manifest: Manifest

    @property
    def agent(self) -> AgentClient:
        return self.guests.agent(self.sandbox.id)

    @property
    def user(self) -> str:
        return self.named_user or default_user(self.manifest)

    @property
    def named_user(self) -> str:
        """The user that the request names, or an empty string."""
        scheme, _, encoded = self.request.headers.get("authorization", "").partition(" ")
        named = self.request.query_params.get("username", "")
        # A signature covers only the name in the query.
        if scheme.lower() == "basic" and "signature" not in self.request.query_params:
            try:  # The password is after the last colon, since a user may be `1000:1000`.
                named = named or base64.b64decode(encoded).decode().rsplit(":", 1)[0]
            except (binascii.Error, ValueError):
                raise Unauthorized("the Authorization header is not valid") from None
        if len(named) > limits.MAX_NAME_BYTES:
            raise Unauthorized(f"a user's name has at most {limits.MAX_NAME_BYTES} characters")
        return named

    @property
    def files(self) -> FilesClient:
        return FilesClient(self.agent, self.user, is_privileged=True, with_details=True)

    def path(self, path: str) -> str:
        """Resolves a path as envd does. The agent starts a relative result at the user's home."""
        env, cwd = self.manifest.env, self.manifest.cwd
        if re.match("~(/|$)", path):
            start, path = home_of(env), f".{path[1:]}"
        else:  # On E2B a relative path ignores `set_workdir`, and follows a user that the call names.
            start = cwd if not path or (has_image_workdir(env, cwd) and not self.named_user) else None
        return posixpath.normpath(posixpath.join(start or ".", path))


def home_of(env: Mapping[str, str]) -> str | None:
    """Returns an absolute HOME from these variables, which overrides the user's own."""
    return env["HOME"] if env.get("HOME", "").startswith("/") else None


def has_image_workdir(env: Mapping[str, str], cwd: str | None) -> bool:
    """Whether the working directory is from a WORKDIR, and not from a step of E2B's builder."""
    return bool(cwd) and (USER_VARIABLE not in env or env.get(IMAGE_WORKDIR_VARIABLE) == cwd)


def default_user(manifest: Manifest) -> str:
    return manifest.env.get(USER_VARIABLE) or ("user,root" if manifest.user == "root" else manifest.user)


def variables_of(guests: GuestService, sandbox: SandboxRecord) -> dict[str, str]:
    own = {
        "E2B_SANDBOX": "true",
        "E2B_SANDBOX_ID": e2b_id(sandbox.id),
        "E2B_TEMPLATE_ID": template_id(sandbox),
    }
    return own | guests.variables(sandbox)


async def get_reachable(sandboxes: SandboxService, sandbox_id: str | None) -> SandboxRecord:
    return _require_reachable(await sandboxes.find(sandbox_id or ""))


def _require_reachable(sandbox: SandboxRecord | None) -> SandboxRecord:
    """A sandbox that would need a reboot counts as missing, since traffic does not wake it."""
    if not sandbox:
        raise not_running("")
    if sandbox.state in (State.STOPPING, State.STOPPED):
        raise not_running(sandbox.failure or "")
    if sandbox.apparent_state == State.SUSPENDED and not has_memory(sandbox):
        raise not_running("")
    return sandbox


class _AuthenticatedRoute(APIRoute):
    """Authenticates every route before its body is read, so that none can forget to."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def authenticated_handler(request: Request) -> Response:
            services: Services = request.app.state.services
            claims = await _read_claims(services.tokens, request)
            found = await services.tokens.find_sandbox(claims)
            revocation.bind_to_key(request, claims.key_id)
            sandbox = _require_reachable(found)
            try:
                sandbox = await services.guests.wait_running(sandbox)
            except NotFound:
                raise not_running("") from None
            manifest = await services.guests.manifest(sandbox)
            request.state.envd = EnvdRequest(request, services.guests, services.sessions, sandbox, manifest)
            with services.guests.streaming(sandbox.id):
                try:
                    return await handle(request)
                except (GuestError, ServiceUnavailable) as error:
                    if await has_ended(services.guests, sandbox, error):
                        raise not_running("") from None
                    raise

        return authenticated_handler


def envd_router(prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, route_class=_AuthenticatedRoute)


Envd = Annotated[EnvdRequest, provide(lambda request: request.state.envd)]


async def _read_claims(tokens: TokenService, request: Request) -> TokenClaims:
    """If the request names no sandbox, the token or the signature identifies it."""
    address = request.app.state.addresses.of(request.scope)
    named = (find_id(IdKind.SANDBOX, address.sandbox) or "") if address else None
    token = request.headers.get("x-access-token")
    if not token and request.scope["path"] == "/files" and "signature" in request.query_params:
        return await _verify_signature(tokens, request, named)
    claims = tokens.read_claims(Credential.ACCESS_TOKEN, token)
    if not claims or named not in (None, claims.sandbox_id):
        raise Unauthorized("send this sandbox's access token as `X-Access-Token`")
    return claims


async def _verify_signature(tokens: TokenService, request: Request, named: str | None) -> TokenClaims:
    query = request.query_params
    signature, expiry = query["signature"].replace(" ", "+"), query.get("signature_expiration")
    if not re.fullmatch("v1_[A-Za-z0-9+/]{43}", signature) or not re.fullmatch(
        "-?[0-9]{1,18}", expiry or "0"
    ):
        raise Unauthorized("invalid signature")
    if expiry and int(expiry) < time.time():
        raise Unauthorized("signature is already expired")
    operation = "write" if request.method == "POST" else "read"
    # Colons separate the signed fields, so one in a name would let a path pass for part of it.
    if ":" in (user := query.get("username", "")):
        raise Unauthorized("invalid signature")
    prefix = hashlib.sha256(f"{query.get('path', '')}:{operation}:{user}:".encode())
    digest = base64.b64decode(signature.removeprefix("v1_") + "=")

    def has_signed(token: str) -> bool:
        (candidate := prefix.copy()).update(f"{token}:{expiry}".encode() if expiry else token.encode())
        return hmac.compare_digest(candidate.digest(), digest)

    if not (claims := await tokens.find_signer(named, has_signed)):
        raise Unauthorized("invalid signature")
    return claims
