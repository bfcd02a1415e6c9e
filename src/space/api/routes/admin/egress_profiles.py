"""An operator's routes for egress profiles. Anyone can list them: see `space.api.routes.egress`."""

from pydantic import Field

from space.api.dependencies import Egress
from space.api.middleware.auth import operator_router
from space.api.openapi import INCUBATING
from space.api.routes.admin.tenancy import Name
from space.api.routes.egress import Profile
from space.api.schemas.fields import Body
from space.api.schemas.responses import Ok
from space.model.egress.policy import Destinations

router = operator_router("egress")


class SetProfile(Body):
    allow: Destinations
    replace: bool = Field(
        True, description="If false, a name that is taken is a 409 with the reason `exists`."
    )
    expected: Destinations | None = Field(
        None, description="If the profile's list is not this one, it is a 409 with the reason `changed`."
    )


@router.put("/egress-profiles/{name}", openapi_extra=INCUBATING)
async def set_egress_profile(egress: Egress, name: Name, body: SetProfile) -> Profile:
    """Store a named allow list. It applies to the sandboxes that name it before the call returns."""
    await egress.set_profile(name, body.allow, may_replace=body.replace, expected=body.expected)
    return Profile(name=name, allow=body.allow, source="api")


@router.delete("/egress-profiles/{name}", openapi_extra=INCUBATING)
async def delete_egress_profile(egress: Egress, name: Name) -> Ok:
    """Delete an egress profile. The sandboxes that name it lose access to what it allowed."""
    await egress.delete_profile(name)
    return Ok()
