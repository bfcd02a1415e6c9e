"""The route that reads the audit log."""

from datetime import datetime
from typing import Annotated
from uuid import UUID

from fastapi import Query, Request
from pydantic import BaseModel, Field

from space.api.dependencies import CurrentCaller, Tenancy
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.routes.admin.tenancy import OrganizationName
from space.api.routes.admin.usage import in_utc
from space.api.schemas.fields import reject_misspelt_query, text_up_to
from space.api.schemas.responses import Page
from space.control.records.events import AuditFilter
from space.model.errors import InvalidRequest
from space.model.tenancy import MAX_AUDIT_SEARCH_BYTES, AuditOutcome, Role

router = management_router("audit log", reads=Role.ADMIN)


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


@router.get("/audit-events", openapi_extra=INCUBATING)
async def list_audit_events(
    request: Request,
    tenancy: Tenancy,
    caller: CurrentCaller,
    organization: Annotated[
        OrganizationName, Query(description="By default the key's; for an operator, all.")
    ] = None,
    search: Annotated[
        str,
        Query(description="Words that must all occur in the entry, in any letter case."),
        text_up_to(MAX_AUDIT_SEARCH_BYTES),
    ] = "",
    key_id: Annotated[UUID | None, Query(description="The key that made the request.")] = None,
    outcome: AuditOutcome | None = None,
    since: Annotated[datetime | None, Query(description="With no zone, UTC.")] = None,
    until: Annotated[datetime | None, Query(description="With no zone, UTC.")] = None,
    limit: Limit = 0,
    cursor: Cursor = None,
) -> Page[AuditEvent]:
    """List the requests that changed something or were forbidden, newest first. With a filter, a page can be
    short or empty and still have a `next_cursor`.
    """
    reject_misspelt_query(
        request, "organization", "search", "key_id", "outcome", "since", "until", "limit", "cursor"
    )
    since, until = since and in_utc(since, "since"), until and in_utc(until, "until")
    if since and until and since > until:
        raise InvalidRequest("since must come before until", field="since")
    wanted = AuditFilter(search.split(), key_id, outcome, since, until)
    paging = Paging("audit events", limit, cursor)
    found = await tenancy.list_audit_events(caller, organization, wanted, paging.last_uuid, paging.limit)
    events = [AuditEvent(id=row.id, at=row.at, **vars(row.event)) for row in found.entries]
    page = paging.page(events, lambda event: str(event.id))
    if found.stopped_at and not page.next_cursor:
        page.next_cursor = paging.cursor_after(str(found.stopped_at))
    return page
