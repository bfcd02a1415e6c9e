"""What stands before every route that takes an API key, in either API: who asks, whether they may, how often,
and the record of it."""

import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from uuid import UUID

from fastapi import Request, Response

from space.api import errors
from space.api.middleware import csrf, revocation
from space.control.db import api_keys
from space.control.plane import ControlPlane
from space.control.records.callers import Caller
from space.model.credentials import Credential
from space.model.errors import Forbidden, RateLimited, ServiceUnavailable
from space.model.tenancy import RateLimit, Role
from space.model.text import printable
from space.telemetry.redaction import redacted


@dataclass(frozen=True)
class Access:
    """What a route demands."""

    role: Role
    needs_operator: bool = False
    is_audited: bool = True
    is_grave: bool = False
    """Its entry in the audit trail is written before it is answered."""


@dataclass
class Subject:
    """What a request turned out to be about, where its path does not say."""

    organization_id: UUID
    name: str | None = None


class Authorizer:
    def __init__(self, plane: ControlPlane) -> None:
        self._plane = plane
        self._rates: defaultdict[UUID | None, RateLimit] = defaultdict(RateLimit)
        self.under_way = revocation.ActiveRequests(plane)

    async def serve(
        self, request: Request, key: str, access: Access, handle: Callable[[Caller], Awaitable[Response]]
    ) -> Response:
        if Credential.CONSOLE_TOKEN.matches(key):
            csrf.check_own(request)
        async with self._plane.database.connection() as connection:
            caller = await api_keys.authenticate(connection, key)
        self._pace(caller, access)
        if access.is_audited:
            self._plane.audit_log.require_room()
        request.state.subject = Subject(caller.organization_id)
        revocation.tie(request, caller.key_id)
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
            if access.is_grave:
                with suppress(ServiceUnavailable):
                    await self._plane.audit_log.flush()

    def record(self, request: Request, caller: Caller, status: int) -> None:
        """Never the body or the query, which may hold secrets."""
        subject: Subject = getattr(request.state, "subject", Subject(caller.organization_id))
        event = {
            "action": request.scope["route"].name,
            "method": request.method,
            "path": printable(redacted(request.scope["path"])),
            "subject": subject.name and printable(redacted(subject.name)),
            "status": status,
            "actor": f"{caller.organization}/{caller.project}/{caller.key_name}",
            "key_id": str(caller.key_id),
            "by_console": caller.is_console,
            "address": request.client and request.client.host,
            "request_id": request.state.request_id,
        }
        self._plane.audit_log.record(subject.organization_id, event)

    def _pace(self, caller: Caller, access: Access) -> None:
        per_second = caller.requests_per_second or self._plane.settings.requests_per_second
        # Counted apart, or a leaked key could use up the rate and so keep itself from being revoked.
        is_apart = caller.role is Role.ADMIN and (access.role is Role.ADMIN or access.needs_operator)
        if wait_s := self._rates[caller.key_id if is_apart else caller.organization_id].take(
            per_second, time.monotonic()
        ):
            raise RateLimited(
                f"the organization may make {per_second} requests a second",
                retry_after=str(math.ceil(wait_s)),
            )


def _authorize(caller: Caller, access: Access) -> None:
    if access.needs_operator and not caller.is_operator:
        raise Forbidden("this needs an operator's key")
    if not caller.role.covers(access.role):
        raise Forbidden(f"this needs the role {access.role}, and the key's is {caller.role}")
