"""What every management route shares: authentication, idempotency and waiting."""

import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, replace
from typing import Annotated, Any
from uuid import UUID

from fastapi import APIRouter, Depends, Header, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from space.api.middleware import revocation
from space.api.middleware.auth import Access, Authorizer, Subject
from space.api.schemas import responses
from space.builds.builder import Builder
from space.control.plane import ControlPlane
from space.control.reconciler.loop import REFUSALS
from space.control.records.callers import Caller, IdempotencyKey
from space.control.records.operations import OperationRecord
from space.control.records.sandboxes import SandboxRecord
from space.control.services import creation, lifecycle
from space.dataplane.tokens import bearer
from space.model import limits
from space.model.digests import digest_of
from space.model.errors import Forbidden, InvalidRequest, Unauthorized
from space.model.ids import IdKind
from space.model.tenancy import Role

ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": responses.Error},
    "5XX": {"model": responses.Error},
}
FOR_MEMBERS = {"x-role": Role.MEMBER}
"""As a GET's `openapi_extra`: it reaches into a sandbox, or gives out a token."""


@dataclass(frozen=True)
class RequestContext:
    request: Request
    plane: ControlPlane
    caller: Caller

    @property
    def builder(self) -> Builder:
        builder: Builder = self.request.app.state.builder
        return builder

    async def create(
        self, asked: creation.SandboxRequest, count: int | None, key: IdempotencyKey | None
    ) -> list[OperationRecord]:
        created = await self.builder.create(self.caller, asked, count, key)
        self.is_about(created[0].batch_id or created[0].sandbox_id)
        return created

    def is_about(self, name: str, organization_id: UUID | None = None) -> None:
        """For the audit trail, which files it under that organization."""
        self.request.state.subject = Subject(organization_id or self.caller.organization_id, name)

    def require_key(self) -> None:
        """So that a sign-in cannot be turned into something that outlasts it."""
        if self.caller.is_console:
            raise Forbidden("this needs an API key, not the console's token")

    def outlast_key(self) -> None:
        """For a request with no body that may revoke its own key, and should hear that it has."""
        revocation.tie(self.request, None)

    async def sandbox(self, sandbox_id: str) -> SandboxRecord:
        return await self.plane.sandbox(self.caller, IdKind.SANDBOX.parse(sandbox_id, "sandbox_id"))

    def key(self, text: str | None, body: BaseModel | None = None) -> IdempotencyKey | None:
        if text is None:
            return None
        if not re.fullmatch(rf"[\t -~]{{1,{limits.MAX_IDEMPOTENCY_KEY_CHARS}}}", text):
            raise InvalidRequest(
                f"Idempotency-Key must be 1 to {limits.MAX_IDEMPOTENCY_KEY_CHARS} printable ASCII characters",
                field="Idempotency-Key",
            )
        route = f"{self.request.method} {self.request.scope['route'].path}"
        # Without defaults, so that a field added in a later release changes no stored digest.
        # Without logins, since not even a password's digest is stored.
        given = body.model_dump(exclude_defaults=True, exclude={"logins"}) if body else None
        asked = [self.request.path_params, given]
        return IdempotencyKey(
            self.caller.organization_id, self.caller.project_id, route, text, digest_of(asked)
        )

    def lifecycle_request(
        self, sandbox_id: str, key: str | None, body: BaseModel | None = None
    ) -> lifecycle.LifecycleRequest:
        return lifecycle.LifecycleRequest(
            self.plane, self.caller, IdKind.SANDBOX.parse(sandbox_id, "sandbox_id"), self.key(key, body)
        )

    async def accepted(self, operation: OperationRecord, prefer: str | None) -> responses.Accepted:
        # A build takes minutes, and the answer says where to follow it.
        default_s = 0 if operation.arguments.build_id else limits.DEFAULT_WAIT_S
        operation = await self.plane.notifications.wait(operation, wait_s(prefer, default_s))
        if operation.error and isinstance(error := operation.error.to_exception(), REFUSALS):
            raise error
        return responses.Accepted.of(operation)


def wait_s(prefer: str | None, default_s: int) -> int:
    """By RFC 7240, which has a server ignore preferences that it does not understand."""
    if match := re.search(r'\bwait\s*=\s*"?([0-9]{1,9})\b', prefer or "", re.IGNORECASE):
        return min(int(match[1]), limits.MAX_WAIT_S)
    return 0 if "respond-async" in (prefer or "").lower() else default_s


class Guarded(APIRoute):
    """Checks the key before the body is read, and on every route, so that none can forget to."""

    reading = Access(Role.READ_ONLY, is_audited=False)
    writing = Access(Role.MEMBER)

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        extra = options.get("openapi_extra") or {}
        access = self.reading if set(options["methods"]) == {"GET"} else self.writing
        self.access = replace(access, role=Role(extra.get("x-role", access.role)))
        demands = {"x-role": str(self.access.role)} | ({"x-operator": True} if access.needs_operator else {})
        options["openapi_extra"] = extra | demands
        super().__init__(path, endpoint, **options)

    def key_of(self, request: Request) -> str:
        if not (key := bearer(request)):
            raise Unauthorized("send an API key as `Authorization: Bearer KEY`")
        return key

    def check_head(self, request: Request) -> None:
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        takes_body = self.body_field and (has_body or self.body_field.field_info.is_required())
        if takes_body and media_type != "application/json":
            raise HTTPException(415, "send the body as JSON, with `Content-Type: application/json`")

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            async def admitted(caller: Caller) -> Response:
                request.state.context = RequestContext(request, request.app.state.plane, caller)
                self.check_head(request)
                return await handle(request)

            guard: Authorizer = request.app.state.guard
            return await guard.serve(request, self.key_of(request), self.access, admitted)

        return guarded


def management_router(
    tag: str,
    *,
    reads: Role = Role.READ_ONLY,
    writes: Role = Role.MEMBER,
    needs_operator: bool = False,
    is_audited: bool = True,
    is_grave: bool = False,
) -> APIRouter:
    """`reads` is the least role for a GET, and `writes` for the rest. A GET is audited only if forbidden."""

    class Route(Guarded):
        reading = Access(reads, needs_operator, is_audited=False)
        writing = Access(writes, needs_operator, is_audited, is_grave or writes is Role.ADMIN)

    return APIRouter(prefix="/v1", tags=[tag], route_class=Route, responses=ERRORS)


def operator_router(tag: str) -> APIRouter:
    return management_router(tag, writes=Role.ADMIN, needs_operator=True)


async def _context(request: Request) -> RequestContext:
    context: RequestContext = request.state.context
    return context


Managing = Annotated[RequestContext, Depends(_context)]
IdempotencyHeader = Annotated[
    str | None, Header(description="A repeat within 24 hours gets the first request's ids.")
]
Prefer = Annotated[
    str | None, Header(description="`wait=SECONDS` for the operation to end, or `respond-async`.")
]
