"""Routes for the hosts that run sandboxes. Only an operator's key opens them."""

from datetime import datetime
from typing import Annotated, Literal, Self

from fastapi import Path, Response
from pydantic import BaseModel, Field

from space.api.dependencies import CurrentCaller, Nodes, Subject
from space.api.middleware.auth import operator_router
from space.api.openapi import INCUBATING
from space.api.schemas.fields import Body
from space.api.schemas.responses import Ok, Page
from space.control.services.nodes import NodeState, NodeStatus
from space.model.errors import InvalidRequest
from space.model.nodes import NAME_PATTERN, PeerRole

router = operator_router("nodes")


NodeName = Annotated[str, Path(pattern=NAME_PATTERN)]


class Node(BaseModel):
    name: str
    state: NodeState
    problem: str | None = Field(description="Why it is unfit.")
    is_cordoned: bool = Field(description="By a cordon or a drain, whatever else its state says.")
    address: str | None
    runtimes: list[str]
    environments: list[str]
    capacity_mib: int
    committed_mib: int = Field(description="The memory that its machines were promised.")
    used_mib: int | None = Field(description="The memory that they hold.")
    sandboxes: int = Field(description="How many sandboxes have a machine on the node.")
    heard_at: datetime | None

    @classmethod
    def of(cls, status: NodeStatus) -> Self:
        offered = {
            "runtimes": [each.runtime for each in status.runtimes],
            "environments": [each.environment for each in status.runtimes],
        }
        return cls.model_validate(vars(status.record) | vars(status) | offered)


class Invite(Body):
    name: str | None = Field(None, pattern=NAME_PATTERN)
    role: Literal["worker", "data-plane", "kubernetes"] = Field(
        "worker", description="`kubernetes` is for all of the DaemonSet's workers."
    )


class Invitation(BaseModel):
    invitation: str = Field(description="The content of the file that the new member needs. It is a secret.")


@router.get("/nodes", openapi_extra=INCUBATING)
async def list_nodes(nodes: Nodes) -> Page[Node]:
    """List the nodes, all on one page."""
    return Page(data=list(map(Node.of, await nodes.list_statuses())), next_cursor=None)


@router.post("/nodes:invite", status_code=201, openapi_extra=INCUBATING)
async def invite_node(
    nodes: Nodes, caller: CurrentCaller, subject: Subject, body: Invite, response: Response
) -> Invitation:
    """Create an invitation to the cluster. A worker's is valid once, for a day."""
    caller.require_api_key()
    membership = nodes.require_cluster()
    if (body.role == "worker") != bool(body.name):
        raise InvalidRequest("a worker needs a name, and the other roles have none", field="name")
    role = PeerRole.DATA_PLANE if body.role == "data-plane" else PeerRole.INVITED
    credentials = await (membership.invite(body.name) if body.name else membership.invite_many(role))
    subject.set(body.name or body.role)
    response.headers["Cache-Control"] = "no-store"
    return Invitation(invitation=credentials.encode().decode())


@router.post("/nodes/{name}:cordon", openapi_extra=INCUBATING)
async def cordon_node(nodes: Nodes, name: NodeName) -> Node:
    """Keep new sandboxes off a node."""
    return Node.of(await nodes.set_scheduling(name, is_cordoned=True, is_draining=False))


@router.post("/nodes/{name}:drain", openapi_extra=INCUBATING)
async def drain_node(nodes: Nodes, name: NodeName) -> Node:
    """Cordon a node, and suspend its sandboxes. Its state is `drained` once they all are."""
    return Node.of(await nodes.set_scheduling(name, is_cordoned=True, is_draining=True))


@router.post("/nodes/{name}:uncordon", openapi_extra=INCUBATING)
async def uncordon_node(nodes: Nodes, name: NodeName) -> Node:
    """End a cordon or a drain."""
    return Node.of(await nodes.set_scheduling(name, is_cordoned=False, is_draining=False))


@router.delete("/nodes/{name}", openapi_extra=INCUBATING)
async def remove_node(nodes: Nodes, name: NodeName) -> Ok:
    """Remove a node that is lost or has never joined, and revoke its certificates."""
    await nodes.require_cluster().remove_node(name)
    return Ok()
