"""Authenticates envd requests, by the sandbox's access token or a signed URL."""

import asyncio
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
from uuid import UUID

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute

from space.api.e2b.addresses import find_id, shown, uuid_of
from space.api.e2b.errors import gone
from space.api.e2b.management.responses import has_memory, template_id
from space.api.middleware import revocation
from space.control.db import sandboxes, templates, url_signers
from space.control.plane import ControlPlane
from space.control.records.sandboxes import SandboxRecord
from space.control.services import guest_access
from space.control.tenancy import tokens
from space.model import limits
from space.model.credentials import Credential
from space.model.errors import NotFound, RateLimited, Unauthorized
from space.model.idle import Source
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

_MAX_SEARCHES = 64


@dataclass(frozen=True)
class EnvdRequest:
    """An authenticated request to a running sandbox."""

    request: Request
    plane: ControlPlane
    sandbox: SandboxRecord
    manifest: Manifest

    @property
    def agent(self) -> AgentClient:
        return self.plane.fleet.agent(self.sandbox.id)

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


def variables_of(plane: ControlPlane, sandbox: SandboxRecord) -> dict[str, str]:
    own = {
        "E2B_SANDBOX": "true",
        "E2B_SANDBOX_ID": shown(sandbox.id),
        "E2B_TEMPLATE_ID": template_id(sandbox),
    }
    return own | sandbox.variables(plane.database.keyring())


async def reachable(plane: ControlPlane, sandbox_id: str | None) -> SandboxRecord:
    """Finds the sandbox. One that would need a reboot counts as gone, since traffic does not wake it."""
    async with plane.database.connection() as connection:
        sandbox = await sandboxes.find(connection, sandbox_id or "")
    if not sandbox or (sandbox.state == State.SUSPENDED and not has_memory(sandbox)):
        raise gone()
    return sandbox


class _AuthenticatedRoute(APIRoute):
    """Authenticates every route before its body is read, so that none can forget to."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def authenticated_handler(request: Request) -> Response:
            plane: ControlPlane = request.app.state.plane
            sandbox = await reachable(plane, await _authenticate(plane, request))
            try:
                sandbox = await guest_access.running(plane, sandbox, Source.ACCESS)
            except NotFound:
                raise gone() from None
            async with plane.database.connection() as connection:
                manifest = await templates.get_manifest(connection, sandbox.template_digest)
            request.state.envd = EnvdRequest(request, plane, sandbox, manifest)
            with plane.activity.streaming(sandbox.id):
                return await handle(request)

        return authenticated_handler


def envd_router(prefix: str = "") -> APIRouter:
    return APIRouter(prefix=prefix, route_class=_AuthenticatedRoute)


async def _envd_request(request: Request) -> EnvdRequest:
    envd: EnvdRequest = request.state.envd
    return envd


Envd = Annotated[EnvdRequest, Depends(_envd_request)]


async def _authenticate(plane: ControlPlane, request: Request) -> str:
    """Returns the sandbox's id. If the request names none, the token or the signature identifies it."""
    address = request.app.state.addresses.of(request.scope)
    named = (find_id(IdKind.SANDBOX, address.sandbox) or "") if address else None
    token = request.headers.get("x-access-token")
    if not token and request.scope["path"] == "/files" and "signature" in request.query_params:
        return await _verify_signature(plane, request, named)
    grant = await tokens.verify(plane, Credential.ACCESS_TOKEN, token)
    if not grant or named not in (None, sandbox_id := f"{IdKind.SANDBOX}_{grant.subject}"):
        raise Unauthorized("send this sandbox's access token as `X-Access-Token`")
    revocation.tie(request, grant.key_id)
    return sandbox_id


async def _verify_signature(plane: ControlPlane, request: Request, named: str | None) -> str:
    query, keyring, state = request.query_params, plane.gateways.keyring(), request.app.state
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

    def matches(signer: tuple[str, UUID]) -> bool:
        for token in tokens.TokenClaims(uuid_of(signer[0]), signer[1]).tokens(
            keyring, Credential.ACCESS_TOKEN
        ):
            (candidate := prefix.copy()).update(f"{token}:{expiry}".encode() if expiry else token.encode())
            if hmac.compare_digest(candidate.digest(), digest):
                return True
        return False

    async def search() -> tuple[str, UUID] | None:
        async with plane.database.connection() as connection:
            candidates = await url_signers.list_valid(connection, named)
        return await asyncio.to_thread(next, filter(matches, candidates), None)

    if named is not None:
        found = await search()
    else:
        # Anyone can ask for this search, so one runs at a time, and few wait.
        if state.searches >= _MAX_SEARCHES:
            raise RateLimited(f"{_MAX_SEARCHES} signed URLs are being checked")
        state.searches += 1
        try:
            async with state.searching:
                found = await search()
        finally:
            state.searches -= 1
    if not found:
        raise Unauthorized("invalid signature")
    revocation.tie(request, found[1])
    return found[0]
