"""Routes for a cluster's certificates and their authorities. Only an operator's key opens them."""

from datetime import datetime
from typing import Annotated, Literal

from fastapi import Path
from pydantic import BaseModel, Field

from space.api.dependencies import Nodes, Subject
from space.api.middleware.auth import operator_router
from space.api.openapi import INCUBATING
from space.api.schemas.fields import Body
from space.api.schemas.responses import Ok, Page
from space.model.nodes import PeerRole

router = operator_router("nodes")


class ClusterCertificate(BaseModel):
    id: str = Field(description="It stays the same through renewals.")
    role: PeerRole
    name: str = Field(description="Of the node, or of the api's host. `any` for a standing invitation.")
    state: Literal["valid", "revoked", "retired"] = Field(description="`retired` if its authority is.")
    authority: str | None = Field(description="Null until its holder has been heard from.")
    created_at: datetime
    expires_at: datetime


class ClusterAuthority(BaseModel):
    id: str
    state: Literal["pending", "signing", "trusted", "retired"]
    created_at: datetime


class Retire(Body):
    force: bool = Field(False, description="Even if that shuts members out, or voids invitations.")


@router.get("/cluster-certificates", openapi_extra=INCUBATING)
async def list_cluster_certificates(nodes: Nodes) -> Page[ClusterCertificate]:
    """List the cluster's certificates and invitations that have not expired, all on one page."""
    membership = nodes.require_cluster()
    listed = []
    for each in await nodes.list_certificates():
        state = (
            "revoked" if each.revoked_at else "retired" if membership.is_retired(each.authority) else "valid"
        )
        listed.append(ClusterCertificate.model_validate(vars(each) | vars(each.peer) | {"state": state}))
    return Page(data=listed, next_cursor=None)


@router.post("/cluster-certificates/{name}:revoke", openapi_extra=INCUBATING)
async def revoke_cluster_certificate(
    nodes: Nodes,
    subject: Subject,
    name: Annotated[str, Path(pattern="^[a-z0-9._-]{1,300}$", description="Its id, or its node's name.")],
) -> Ok:
    """Revoke a certificate or an invitation, with all its renewals. Its open connections end."""
    await nodes.require_cluster().revoke(name)
    subject.set(name)
    return Ok()


@router.get("/cluster-authorities", openapi_extra=INCUBATING)
async def list_cluster_authorities(nodes: Nodes) -> Page[ClusterAuthority]:
    """List the cluster's certificate authorities, the oldest first."""
    await (membership := nodes.require_cluster()).refresh()
    current = membership.authorities
    states = dict.fromkeys(current.pending, "pending") | dict.fromkeys(current.retired, "retired")
    states |= {current.in_use[0].id: "trusted", current.signing.id: "signing"}
    listed = [
        ClusterAuthority.model_validate(
            {"id": each.id, "state": states.get(each.id, "trusted"), "created_at": each.created_at}
        )
        for each in current.every
    ]
    return Page(data=listed, next_cursor=None)


@router.post("/cluster-authorities:retire", openapi_extra=INCUBATING)
async def retire_cluster_authorities(nodes: Nodes, body: Retire) -> Ok:
    """Finish a rotation by retiring all authorities but the newest. A 409 names members that need them."""
    await nodes.require_cluster().retire(force=body.force)
    return Ok()
