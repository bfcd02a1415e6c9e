"""Routes for network policies and the audit log."""

from contextlib import suppress
from dataclasses import astuple
from datetime import datetime
from ipaddress import ip_address
from typing import Annotated, Literal, Self

from fastapi import Query, Response
from pydantic import BaseModel, Field

from space.api.context import Managing, management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas.fields import refuse_near_misses
from space.api.schemas.responses import Page
from space.control.db import egress_events, sandboxes
from space.control.records.events import EgressEventRecord
from space.model import limits
from space.model.digests import digest_of, hex_of
from space.model.egress.decision import ConnectionTarget, DecisionReason, judge
from space.model.egress.destinations import Destination
from space.model.egress.policy import CLOSED, Policy
from space.model.errors import NotFound, SpaceError
from space.model.ids import IdKind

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


@router.get("/sandboxes/{sandbox_id}/network-policy", openapi_extra=INCUBATING)
async def get_network_policy(context: Managing, sandbox_id: str, response: Response) -> Policy:
    """Read a sandbox's policy. With none, it has no network, and this is a 404."""
    if not (stored := (await context.sandbox(sandbox_id)).network_policy):
        raise NotFound("the sandbox has no network policy, and so no network", reason="no_policy")
    response.headers["ETag"] = f'"{hex_of(digest_of(stored.document))[:32]}"'
    return stored.parse()


@router.get("/sandboxes/{sandbox_id}/network-policy/suggestion", openapi_extra=INCUBATING)
async def suggest_network_policy(context: Managing, sandbox_id: str) -> Policy:
    """Its policy, plus what it was denied for want of a rule. The guest chose those, so review them."""
    plane, caller = context.plane, context.caller
    sandbox_id = IdKind.SANDBOX.parse(sandbox_id, "sandbox_id")
    await plane.gateways.collect(sandbox_id)
    async with plane.database.connection() as connection:
        stored = await sandboxes.get_policy(connection, caller, sandbox_id)
        denied = await egress_events.list_denied_by_default(connection, caller.organization_id, sandbox_id)
        bounds = await plane.current_policy_limits(connection)
    policy = stored.parse() if stored else CLOSED
    in_force, added = bounds.in_force(policy), dict[str, Destination]()
    for name, address, port in map(astuple, denied):
        goal = (
            ConnectionTarget(name, port)
            if name
            else ConnectionTarget(None, port, ip_address(address or "0.0.0.0"))
        )
        if not judge(in_force, plane.policy_limits, goal).is_allowed:
            with suppress(ValueError, SpaceError):
                entry = Destination.model_validate(str(goal))
                plane.policy_limits.admit(CLOSED.with_allowed([entry]))
                added[str(entry)] = entry
    return policy.with_allowed(list(added.values())[: limits.MAX_DESTINATIONS - len(policy.egress.allow)])


@router.get("/egress-events", openapi_extra=INCUBATING)
async def list_egress_events(
    context: Managing,
    sandbox_id: str | None = None,
    decision: Literal["allow", "deny"] | None = None,
    after: Annotated[int, Query(ge=0, lt=2**63, description="An event's id, to follow on from.")] = 0,
    order: Literal["oldest", "newest"] = "oldest",
    limit: Limit = 0,
    cursor: Cursor = None,
) -> Page[EgressEvent]:
    """List the gateway's decisions, by default oldest first. A deleted sandbox's are kept too."""
    known = ("sandbox_id", "decision", "after", "order", "limit", "cursor")
    refuse_near_misses(context.request.query_params, known, {})
    is_newest_first = order == "newest"
    paging = Paging("newest egress events" if is_newest_first else "egress events", limit, cursor)
    sandbox_id = None if sandbox_id is None else IdKind.SANDBOX.parse(sandbox_id, "sandbox_id")
    await context.plane.gateways.collect(sandbox_id)
    async with context.plane.database.connection() as connection:
        rows = await egress_events.list_page(
            connection,
            context.caller,
            sandbox_id=sandbox_id,
            is_allowed=None if decision is None else decision == "allow",
            after=after if is_newest_first else max(after, paging.last_number),
            before=paging.last_number if is_newest_first else 0,
            is_newest_first=is_newest_first,
            limit=paging.to_fetch,
        )
    return paging.page([EgressEvent.of(row) for row in rows], lambda event: str(event.id))


@router.get("/egress-profiles", openapi_extra=INCUBATING)
async def list_egress_profiles(context: Managing) -> Page[Profile]:
    """List the operator's named allow lists, all on one page."""
    async with context.plane.database.connection() as connection:
        profiles = (await context.plane.current_policy_limits(connection)).profiles
    return Page(data=[Profile(name=name, allow=allow) for name, allow in profiles.items()], next_cursor=None)
