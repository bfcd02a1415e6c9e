"""Routes for what an organization has used, and what its keys have done."""

from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Annotated
from uuid import UUID

from fastapi import Depends, Query
from pydantic import BaseModel, Field

from space.api.context import Managing, management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.routes.admin.tenancy import Quotas, Whose, organization_of
from space.api.schemas.fields import refuse_near_misses
from space.api.schemas.responses import Page
from space.control.db import audit_events, quotas, usage
from space.model.errors import InvalidRequest
from space.model.ids import IdKind
from space.model.tenancy import Role

router = management_router("usage")

_KNOWN = ("organization", "since", "until", "sandbox_id", "limit", "cursor")


class Period:
    def __init__(
        self,
        since: Annotated[
            datetime | None, Query(description="By default the start of the month that until ends.")
        ] = None,
        until: Annotated[datetime | None, Query(description="By default now. With no zone, UTC.")] = None,
    ) -> None:
        self.until = _in_utc(until or datetime.now(UTC), "until")
        month = (self.until - timedelta(microseconds=1)).replace(
            day=1, hour=0, minute=0, second=0, microsecond=0
        )
        self.since = _in_utc(since, "since") if since else month
        if self.since > self.until:
            raise InvalidRequest("since must come before until", field="since")


class Totals(BaseModel):
    running_seconds: float = Field(description="Paused ones count, since they keep their memory.")
    vcpu_seconds: float
    memory_mib_seconds: float


class SandboxUsage(Totals):
    sandbox_id: str


class Usage(BaseModel):
    organization: str
    quotas: Quotas
    in_use: dict[str, int] = Field(description="At this moment, by the names of the quotas.")
    since: datetime
    until: datetime
    totals: Totals


class AuditEvent(BaseModel):
    id: UUID
    at: datetime
    action: str
    method: str
    path: str
    subject: str | None = Field(description="What it made or changed, where the path does not say.")
    status: int
    actor: str = Field(description="ORGANIZATION/PROJECT/KEY")
    key_id: UUID
    by_console: bool
    address: str | None
    request_id: str


@router.get("/usage", openapi_extra=INCUBATING)
async def get_usage(
    context: Managing, period: Annotated[Period, Depends()], organization: Whose = None
) -> Usage:
    """Read an organization's quotas, what it holds now, and its totals over a period."""
    refuse_near_misses(context.request.query_params, _KNOWN[:3], {})
    owner = await organization_of(context, organization)
    async with context.plane.database.connection() as connection:
        held = await quotas.get_usage(connection, owner.id)
        totals = asdict(await usage.get_totals(connection, owner.id, period.since, period.until))
    known = {"organization": owner.name, "quotas": owner.quotas, "in_use": held, "totals": totals}
    return Usage.model_validate(known | vars(period))


@router.get("/usage/sandboxes", openapi_extra=INCUBATING)
async def list_sandbox_usage(
    context: Managing,
    period: Annotated[Period, Depends()],
    organization: Whose = None,
    sandbox_id: str | None = None,
    limit: Limit = 0,
    cursor: Cursor = None,
) -> Page[SandboxUsage]:
    """List the totals of each sandbox that ran in a period, newest first. Deleted ones are kept."""
    refuse_near_misses(context.request.query_params, _KNOWN, {})
    owner, paging = await organization_of(context, organization), Paging("usage", limit, cursor)
    async with context.plane.database.connection() as connection:
        rows = await usage.list_by_sandbox(
            connection,
            owner.id,
            period.since,
            period.until,
            project_id=None if context.caller.is_operator else context.caller.only_project,
            sandbox_id=None if sandbox_id is None else IdKind.SANDBOX.parse(sandbox_id, "sandbox_id"),
            before=paging.last_id,
            limit=paging.to_fetch,
        )
    return paging.page([SandboxUsage(**vars(row)) for row in rows], lambda each: each.sandbox_id)


@router.get("/audit-events", openapi_extra=INCUBATING | {"x-role": Role.ADMIN})
async def list_audit_events(
    context: Managing,
    organization: Annotated[Whose, Query(description="By default the key's; for an operator, all.")] = None,
    limit: Limit = 0,
    cursor: Cursor = None,
) -> Page[AuditEvent]:
    """List the requests that changed something or were forbidden, newest first."""
    refuse_near_misses(context.request.query_params, ("organization", "limit", "cursor"), {})
    paging, is_all = Paging("audit events", limit, cursor), context.caller.is_operator and not organization
    owner = None if is_all else (await organization_of(context, organization)).id
    await context.plane.audit_log.flush()
    async with context.plane.database.connection() as connection:
        rows = await audit_events.list_page(connection, owner, paging.last_uuid, paging.to_fetch)
    shown = [AuditEvent(id=row.id, at=row.at, **row.event) for row in rows]
    return paging.page(shown, lambda event: str(event.id))


def _in_utc(moment: datetime, field: str) -> datetime:
    if not 1970 <= moment.year < 9999:
        raise InvalidRequest(f"{field} must be a time since 1970", field=field)
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
