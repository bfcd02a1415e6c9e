"""Authenticates, authorizes, rate-limits and audits every route that takes an API key, in either API."""

import math
import re
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException

from space.api import errors
from space.api.dependencies import PrefetchedSandbox
from space.api.middleware import csrf, revocation
from space.api.openapi import operation_id
from space.api.schemas import responses
from space.control.audit_log import AuditLog, AuditSubject
from space.control.records.callers import Caller
from space.control.records.events import AuditedRequest
from space.control.request_rates import RequestRates
from space.control.services.api_keys import ApiKeyService
from space.dataplane.tokens import bearer
from space.model.credentials import Credential
from space.model.errors import Forbidden, RateLimited, ServiceUnavailable, Unauthorized
from space.model.ids import UUID_PATTERN, IdKind
from space.model.tenancy import Role
from space.model.text import printable
from space.telemetry.redaction import redacted

ERRORS: dict[int | str, dict[str, Any]] = {
    "4XX": {"model": responses.Error},
    "5XX": {"model": responses.Error},
}
FOR_MEMBERS = {"x-role": Role.MEMBER}
"""The `openapi_extra` of a GET that enters a sandbox, or returns a token."""

_SANDBOX_ID = re.compile(f"{IdKind.SANDBOX}_{UUID_PATTERN}")


@dataclass(frozen=True)
class Access:
    """The rights that a route requires, and how it is audited."""

    role: Role
    needs_operator: bool = False
    is_audited: bool = True
    is_sensitive: bool = False
    """The audit entry is written before the response is sent."""
    reads_sandbox: bool = False
    """The query that checks the key also reads the sandbox in the path, for `PathSandbox`."""


class Authorizer:
    def __init__(
        self, api_keys: ApiKeyService, audit_log: AuditLog, rates: RequestRates, default_rate: int
    ) -> None:
        self._api_keys = api_keys
        self._audit_log = audit_log
        self._default_rate = default_rate
        self._rates = rates

    async def serve(
        self, request: Request, key: str, access: Access, handle: Callable[[Caller], Awaitable[Response]]
    ) -> Response:
        if Credential.CONSOLE_TOKEN.matches(key):
            csrf.require_same_origin(request)
        caller = await self._authenticate(request, key, access)
        self._limit_rate(caller, access)
        if access.is_audited:
            self._audit_log.require_room()
        request.state.caller, request.state.subject = caller, AuditSubject(caller.organization_id)
        revocation.bind_to_key(request, caller.key_id, caller.sign_in)
        try:
            _authorize(caller, access)
            response = await handle(caller)
        except Exception as error:
            if access.is_audited or isinstance(error, Forbidden):
                self.record(request, caller, errors.explain(request, error)[1])
            raise
        else:
            if access.is_audited:
                self.record(request, caller, response.status_code)
            return response
        finally:
            if access.is_sensitive:
                with suppress(ServiceUnavailable):
                    await self._audit_log.flush()

    def record(self, request: Request, caller: Caller, status: int) -> None:
        """Adds an audit entry. It has neither the body nor the query, which may hold secrets."""
        subject: AuditSubject = getattr(request.state, "subject", AuditSubject(caller.organization_id))
        event = AuditedRequest(
            action=request.scope["route"].name,
            method=request.method,
            path=printable(redacted(request.scope["path"])),
            subject=subject.name and printable(redacted(subject.name)),
            status=status,
            actor=f"{caller.organization}/{caller.project}/{caller.key_name}",
            key_id=str(caller.key_id),
            by_console=caller.is_console,
            address=request.client.host if request.client else None,
            request_id=request.state.request_id,
        )
        self._audit_log.record(subject.organization_id, event)

    async def _authenticate(self, request: Request, key: str, access: Access) -> Caller:
        """Always asks the database, so a revocation holds on every API server as soon as it is committed."""
        if not access.reads_sandbox or not _SANDBOX_ID.fullmatch(named := request.path_params["sandbox_id"]):
            return await self._api_keys.authenticate(key)
        caller, sandbox = await self._api_keys.authenticate_for_sandbox(key, named.lower())
        request.state.prefetched = sandbox and PrefetchedSandbox(sandbox, time.monotonic())
        return caller

    def _limit_rate(self, caller: Caller, access: Access) -> None:
        per_second = caller.requests_per_second or self._default_rate
        # Counted apart, or a leaked key could use up the rate and so keep itself from being revoked.
        has_own_limit = caller.role is Role.ADMIN and (access.role is Role.ADMIN or access.needs_operator)
        own_limit = caller.key_id if has_own_limit else None
        if wait_s := self._rates.take(own_limit or caller.organization_id, per_second):
            raise RateLimited(
                f"the organization may make {per_second} requests a second",
                retry_after=str(math.ceil(wait_s)),
            )


def _authorize(caller: Caller, access: Access) -> None:
    if access.needs_operator and not caller.is_operator:
        raise Forbidden("this needs an operator's key")
    if not caller.role.covers(access.role):
        raise Forbidden(f"this needs the role {access.role}, and the key's is {caller.role}")


class AuthenticatedRoute(APIRoute):
    """Checks the API key before the body is read, and on every route, so that none can forget to."""

    read_access = Access(Role.READ_ONLY, is_audited=False)
    write_access = Access(Role.MEMBER)

    def __init__(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        extra = options.get("openapi_extra") or {}
        access = self.read_access if set(options["methods"]) == {"GET"} else self.write_access
        self.access = replace(access, role=Role(extra.get("x-role", access.role)))
        required = {"x-role": str(self.access.role)} | ({"x-operator": True} if access.needs_operator else {})
        options["openapi_extra"] = extra | required
        super().__init__(path, endpoint, **options)

    def read_key(self, request: Request) -> str:
        if not (key := bearer(request)):
            raise Unauthorized("send an API key as `Authorization: Bearer KEY`")
        return key

    def check_request(self, request: Request, caller: Caller) -> None:
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        takes_body = self.body_field and (has_body or self.body_field.field_info.is_required())
        if takes_body and media_type != "application/json":
            raise HTTPException(415, "send the body as JSON, with `Content-Type: application/json`")

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def authenticated_handler(request: Request) -> Response:
            async def handle_authorized(caller: Caller) -> Response:
                self.check_request(request, caller)
                return await handle(request)

            authorizer: Authorizer = request.app.state.authorizer
            return await authorizer.serve(request, self.read_key(request), self.access, handle_authorized)

        return authenticated_handler


def management_router(
    tag: str,
    *,
    reads: Role = Role.READ_ONLY,
    writes: Role = Role.MEMBER,
    needs_operator: bool = False,
    is_audited: bool = True,
    is_sensitive: bool = False,
    reads_sandbox: bool = False,
) -> APIRouter:
    """`reads` is the least role for a GET, and `writes` for the rest. A GET is audited only if forbidden."""

    class Route(AuthenticatedRoute):
        read_access = Access(reads, needs_operator, is_audited=False, reads_sandbox=reads_sandbox)
        write_access = Access(
            writes, needs_operator, is_audited, is_sensitive or writes is Role.ADMIN, reads_sandbox
        )

    return APIRouter(
        prefix="/v1",
        tags=[tag],
        route_class=Route,
        responses=ERRORS,
        generate_unique_id_function=operation_id,
    )


def operator_router(tag: str) -> APIRouter:
    return management_router(tag, writes=Role.ADMIN, needs_operator=True)
