"""Routes for network policies and the egress log."""

from datetime import datetime
from typing import Annotated, Literal, Self

from fastapi import Query, Request, Response
from pydantic import BaseModel, Field

from space.api.dependencies import CurrentCaller, Egress, Idempotency, Lifecycle, Prefer, Sandboxes
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas.fields import reject_misspelt_query
from space.api.schemas.responses import Accepted, Page
from space.control.records.events import EgressEventRecord, EgressFilter
from space.control.services.lifecycle import SandboxUpdate
from space.control.services.sandboxes import parse_sandbox_id
from space.model.digests import digest_of, hex_of
from space.model.egress.decision import DecisionReason
from space.model.egress.destinations import Destination
from space.model.egress.edits import PolicyEdit
from space.model.egress.policy import Policy
from space.model.errors import NotFound

router = management_router("egress")


class EgressEvent(BaseModel):
    id: int
    sandbox_id: str
    at: datetime
    count: int = Field(description="Equal decisions within a fraction of a second are one event.")
    decision: Literal["allow", "deny"]
    kind: str
    name: str | None
    address: str | None
    port: int | None
    ground: DecisionReason
    rule: str | None
    reason: str
    method: str | None
    path: str | None = Field(description="Only where a secret was used or refused, and never with its query.")
    secrets: list[str] = Field(description="The names of those that the request carried.")

    @classmethod
    def of(cls, row: EgressEventRecord) -> Self:
        known = {"id": row.id, "sandbox_id": row.sandbox_id, "at": row.at, "count": row.count}
        return cls.model_validate(row.event | known | {"decision": "allow" if row.is_allowed else "deny"})


class Profile(BaseModel):
    name: str
    allow: list[Destination]
    source: Literal["settings", "api"] = Field(description="One from the settings can be changed only there.")


@router.get("/sandboxes/{sandbox_id}/network-policy", openapi_extra=INCUBATING)
async def get_network_policy(
    sandboxes: Sandboxes, caller: CurrentCaller, sandbox_id: str, response: Response
) -> Policy:
    """Get a sandbox's network policy. A sandbox with none has no network, and this fails with 404."""
    if not (stored := (await sandboxes.get(caller, sandbox_id)).network_policy):
        raise NotFound("the sandbox has no network policy, and so no network", reason="no_policy")
    response.headers["ETag"] = f'"{hex_of(digest_of(stored.document))[:32]}"'
    return stored.parse()


@router.patch("/sandboxes/{sandbox_id}/network-policy", status_code=202, openapi_extra=INCUBATING)
async def edit_network_policy(
    lifecycle: Lifecycle,
    caller: CurrentCaller,
    sandbox_id: str,
    body: PolicyEdit,
    idempotency: Idempotency,
    prefer: Prefer,
) -> Accepted:
    """Add or remove single rules, and keep the rest. It fails with 409 if a new rule would be overruled."""
    change = SandboxUpdate(network_policy=body)
    return await prefer.accepted(await lifecycle.update(caller, sandbox_id, change, idempotency.key(body)))


@router.get("/sandboxes/{sandbox_id}/network-policy/suggestion", openapi_extra=INCUBATING)
async def suggest_network_policy(egress: Egress, caller: CurrentCaller, sandbox_id: str) -> Policy:
    """Suggest a policy that also allows the sandbox's denied hosts. The guest chose those, so review them."""
    return await egress.suggest_policy(caller, parse_sandbox_id(sandbox_id))


@router.get("/egress-events", openapi_extra=INCUBATING)
async def list_egress_events(
    request: Request,
    egress: Egress,
    caller: CurrentCaller,
    sandbox_id: str | None = None,
    decision: Literal["allow", "deny"] | None = None,
    after: Annotated[int, Query(ge=0, lt=2**63, description="An event's id, to follow on from.")] = 0,
    order: Literal["oldest", "newest"] = "oldest",
    limit: Limit = 0,
    cursor: Cursor = None,
) -> Page[EgressEvent]:
    """List the gateway's decisions, by default oldest first. A deleted sandbox's are kept too."""
    reject_misspelt_query(request, "sandbox_id", "decision", "after", "order", "limit", "cursor")
    is_newest_first = order == "newest"
    paging = Paging("newest egress events" if is_newest_first else "egress events", limit, cursor)
    sandbox_id = None if sandbox_id is None else parse_sandbox_id(sandbox_id)
    is_allowed = None if decision is None else decision == "allow"
    wanted = EgressFilter(caller, sandbox_id, is_allowed, after, is_newest_first)
    rows = await egress.list_events(wanted, paging.last_number, paging.limit)
    return paging.page([EgressEvent.of(row) for row in rows], lambda event: str(event.id))


@router.get("/egress-profiles", openapi_extra=INCUBATING)
async def list_egress_profiles(egress: Egress) -> Page[Profile]:
    """List the operator's named allow lists, all on one page."""
    profiles = [
        Profile(name=name, allow=allow, source="settings" if name in egress.limits.profiles else "api")
        for name, allow in (await egress.list_profiles()).items()
    ]
    return Page(data=profiles, next_cursor=None)
