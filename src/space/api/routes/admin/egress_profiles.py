"""An operator's routes for egress profiles. Anyone can list them: see `space.api.routes.egress`."""

from space.api.context import Managing, RequestContext, operator_router
from space.api.openapi import INCUBATING
from space.api.routes.admin.tenancy import Name
from space.api.routes.egress import Profile
from space.api.schemas.fields import Body
from space.api.schemas.responses import Ok
from space.control.db import egress_profiles
from space.model.egress.policy import CLOSED, Destinations
from space.model.errors import Conflict

router = operator_router("egress")


class SetProfile(Body):
    allow: Destinations


@router.put("/egress-profiles/{name}", openapi_extra=INCUBATING)
async def set_egress_profile(context: Managing, name: Name, body: SetProfile) -> Profile:
    """Store a named allow list. Once this answers, it is in force for the sandboxes that name it."""
    _require_not_a_setting(context, name)
    context.plane.policy_limits.admit(CLOSED.with_allowed(body.allow))
    async with context.plane.database.connection() as connection:
        await egress_profiles.upsert(connection, name, body.allow)
    await context.plane.gateways.grant_users_of_profile(name)
    return Profile(name=name, allow=body.allow)


@router.delete("/egress-profiles/{name}", openapi_extra=INCUBATING)
async def delete_egress_profile(context: Managing, name: Name) -> Ok:
    """Delete one. The sandboxes that name it lose what it allowed."""
    _require_not_a_setting(context, name)
    async with context.plane.database.connection() as connection:
        await egress_profiles.delete(connection, name)
    await context.plane.gateways.grant_users_of_profile(name)
    return Ok()


def _require_not_a_setting(context: RequestContext, name: str) -> None:
    if name in context.plane.policy_limits.profiles:
        raise Conflict(f"the profile {name} comes from the server's settings; change it there")
