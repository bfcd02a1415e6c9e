"""Routes for the hosts that run sandboxes. Only an operator's key opens them."""

from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import Path, Response
from pydantic import BaseModel, Field

from space.api.context import Managing, RequestContext, operator_router
from space.api.openapi import INCUBATING
from space.api.schemas.fields import Body
from space.api.schemas.responses import Ok, Page
from space.control.cluster.membership import Membership
from space.control.db import node_assignments, nodes
from space.control.records.nodes import NodeRecord
from space.model.errors import FailedPrecondition, InvalidRequest, NotFound
from space.model.nodes import NAME_PATTERN, PeerRole

router = operator_router("nodes")

State = Literal[
    "invited", "ready", "cordoned", "draining", "drained", "frozen", "unreachable", "unfit", "lost"
]


Named = Annotated[str, Path(pattern=NAME_PATTERN)]


class Node(BaseModel):
    name: str
    state: State
    problem: str | None = Field(description="Why it is unfit.")
    address: str | None
    runtimes: list[str]
    environments: list[str]
    capacity_mib: int
    committed_mib: int
    sandboxes: int = Field(description="Those that have a machine there.")
    heard_at: datetime | None


class Invite(Body):
    name: str | None = Field(None, pattern=NAME_PATTERN)
    role: Literal["worker", "data-plane", "kubernetes"] = Field(
        "worker", description="`kubernetes` is for all of the DaemonSet's workers."
    )


class Invitation(BaseModel):
    invitation: str = Field(description="The content of the file that the new member needs. It is a secret.")


@router.get("/nodes", openapi_extra=INCUBATING)
async def list_nodes(context: Managing) -> Page[Node]:
    """List the nodes, all on one page."""
    fleet = context.plane.fleet
    records = await fleet.records()
    async with context.plane.database.connection() as connection:
        counts = await node_assignments.count_machines(connection)
    listed = []
    for record in records:
        node, count = fleet.nodes.get(record.name), counts.get(record.name, 0)
        offers = node.description.runtimes.offers if node else []
        derived: dict[str, Any] = {
            "state": _state(record, count, is_reachable=node in fleet.reachable_nodes()),
            "runtimes": [offer.runtime for offer in offers],
            "environments": [offer.environment for offer in offers],
        }
        listed.append(Node.model_validate(vars(record) | derived | {"sandboxes": count}))
    return Page(data=listed, next_cursor=None)


@router.post("/nodes:invite", status_code=201, openapi_extra=INCUBATING)
async def invite_node(context: Managing, body: Invite, response: Response) -> Invitation:
    """Make an invitation: a host's works once, within a day."""
    context.require_key()
    membership = membership_of(context)
    if (body.role == "worker") != bool(body.name):
        raise InvalidRequest("a worker needs a name, and the other roles have none", field="name")
    role = PeerRole.DATA_PLANE if body.role == "data-plane" else PeerRole.INVITED
    held = await (membership.invite(body.name) if body.name else membership.invite_many(role))
    context.is_about(body.name or body.role)
    response.headers["Cache-Control"] = "no-store"
    return Invitation(invitation=held.encode().decode())


@router.post("/nodes/{name}:cordon", openapi_extra=INCUBATING)
async def cordon_node(context: Managing, name: Named) -> Node:
    """Keep new sandboxes off a node."""
    return await _set_use(context, name, is_cordoned=True, is_draining=False)


@router.post("/nodes/{name}:drain", openapi_extra=INCUBATING)
async def drain_node(context: Managing, name: Named) -> Node:
    """Cordon a node, and suspend its sandboxes. Its state is `drained` once they all are."""
    return await _set_use(context, name, is_cordoned=True, is_draining=True)


@router.post("/nodes/{name}:uncordon", openapi_extra=INCUBATING)
async def uncordon_node(context: Managing, name: Named) -> Node:
    """End a cordon or a drain."""
    return await _set_use(context, name, is_cordoned=False, is_draining=False)


@router.delete("/nodes/{name}", openapi_extra=INCUBATING)
async def remove_node(context: Managing, name: Named) -> Ok:
    """Forget a node that is lost or has never joined. Its certificates are void from then on."""
    await membership_of(context).remove_node(name)
    return Ok()


async def _set_use(context: RequestContext, name: str, *, is_cordoned: bool, is_draining: bool) -> Node:
    membership_of(context)
    async with context.plane.database.connection() as connection:
        await nodes.update_scheduling(connection, name, is_cordoned=is_cordoned, is_draining=is_draining)
    for node in (await list_nodes(context)).data:
        if node.name == name:
            return node
    raise NotFound(f"there is no node {name}")


def membership_of(context: RequestContext) -> Membership:
    if not context.plane.membership:
        raise FailedPrecondition("this server is one host; start it with --controller to make it a cluster")
    return context.plane.membership


def _state(record: NodeRecord, sandboxes: int, *, is_reachable: bool) -> State:
    """The first that applies."""
    states: list[tuple[object, State]] = [
        (record.is_lost, "lost"),
        (not record.heard_at, "invited"),
        (not is_reachable, "unreachable"),
        (record.is_fenced, "frozen"),
        (record.is_evacuating, "draining" if sandboxes else "drained"),
        (record.problem, "unfit"),
        (record.is_cordoned, "cordoned"),
    ]
    return next((state for applies, state in states if applies), "ready")
