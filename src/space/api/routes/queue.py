"""The route that shows what waits for room."""

from datetime import datetime
from typing import Annotated

from fastapi import Query, Request
from pydantic import BaseModel, Field

from space.api.dependencies import CurrentCaller, Operations, Tenancy
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.routes.admin.tenancy import OrganizationName
from space.api.schemas.fields import reject_misspelt_query
from space.api.schemas.responses import Page

router = management_router("sandboxes")


class QueueGroup(BaseModel):
    """An organization's operations of one kind that wait for room."""

    organization: str
    kind: str
    count: int
    memory_mib: int = Field(description="What they ask for, in all.")
    sandbox_id: str = Field(description="The one that has waited longest.")
    since: datetime = Field(description="When its operation was accepted.")
    reason: str = Field(description="Why they wait.")


@router.get("/queue", openapi_extra=INCUBATING)
async def list_queue(
    request: Request,
    tenancy: Tenancy,
    operations: Operations,
    caller: CurrentCaller,
    organization: Annotated[
        OrganizationName, Query(description="By default the key's; for an operator, all.")
    ] = None,
) -> Page[QueueGroup]:
    """Count the sandboxes that wait for room, the longest wait first, all on one page."""
    reject_misspelt_query(request, "organization")
    is_all = caller.is_operator and not organization
    owner = None if is_all else (await tenancy.get_organization(caller, organization)).id
    groups = await operations.list_waiting(owner, None if caller.is_operator else caller.only_project)
    return Page(data=[QueueGroup(**vars(group)) for group in groups], next_cursor=None)
