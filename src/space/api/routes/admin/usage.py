"""Routes for an organization's usage."""

from dataclasses import asdict
from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import Depends, Query, Request
from pydantic import BaseModel, Field

from space.api.dependencies import CurrentCaller, Tenancy
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.routes.admin.tenancy import OrganizationName, Quotas
from space.api.schemas.fields import reject_misspelt_query
from space.api.schemas.responses import Page
from space.control.services.sandboxes import parse_sandbox_id
from space.model.errors import InvalidRequest

router = management_router("usage")


class Period:
    def __init__(
        self,
        since: Annotated[
            datetime | None, Query(description="By default the start of the month that until ends.")
        ] = None,
        until: Annotated[datetime | None, Query(description="By default now. With no zone, UTC.")] = None,
    ) -> None:
        self.until = in_utc(until or datetime.now(UTC), "until")
        month = (self.until - timedelta(microseconds=1)).replace(
            day=1, hour=0, minute=0, second=0, microsecond=0
        )
        self.since = in_utc(since, "since") if since else month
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


@router.get("/usage", openapi_extra=INCUBATING)
async def get_usage(
    request: Request,
    tenancy: Tenancy,
    caller: CurrentCaller,
    period: Annotated[Period, Depends()],
    organization: OrganizationName = None,
) -> Usage:
    """Get an organization's quotas, current usage, and totals over a period."""
    reject_misspelt_query(request, "organization", "since", "until")
    owner = await tenancy.get_organization(caller, organization)
    in_use = await tenancy.get_current_usage(owner.id)
    totals = asdict(await tenancy.get_usage_totals(owner.id, period.since, period.until))
    fields = {"organization": owner.name, "quotas": owner.quotas, "in_use": in_use, "totals": totals}
    return Usage.model_validate(fields | vars(period))


@router.get("/usage/sandboxes", openapi_extra=INCUBATING)
async def list_sandbox_usage(
    request: Request,
    tenancy: Tenancy,
    caller: CurrentCaller,
    period: Annotated[Period, Depends()],
    organization: OrganizationName = None,
    sandbox_id: str | None = None,
    limit: Limit = 0,
    cursor: Cursor = None,
) -> Page[SandboxUsage]:
    """List the totals of each sandbox that ran in a period, newest first. Deleted ones are kept."""
    reject_misspelt_query(request, "organization", "since", "until", "sandbox_id", "limit", "cursor")
    owner, paging = await tenancy.get_organization(caller, organization), Paging("usage", limit, cursor)
    rows = await tenancy.list_usage_by_sandbox(
        owner.id,
        period.since,
        period.until,
        paging,
        project_id=None if caller.is_operator else caller.only_project,
        sandbox_id=None if sandbox_id is None else parse_sandbox_id(sandbox_id),
    )
    return paging.page([SandboxUsage(**vars(row)) for row in rows], lambda each: each.sandbox_id)


def in_utc(moment: datetime, field: str) -> datetime:
    if not 1970 <= moment.year < 9999:
        raise InvalidRequest(f"{field} must be a time since 1970", field=field)
    return moment.replace(tzinfo=moment.tzinfo or UTC).astimezone(UTC)
