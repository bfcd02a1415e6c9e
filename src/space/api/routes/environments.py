"""The route that lists execution environments."""

from typing import Self

from pydantic import BaseModel, Field

from space.api.dependencies import Nodes
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.schemas.responses import Page
from space.model.environment import Environment
from space.model.errors import SpaceError
from space.model.runtimes import AvailableRuntimes
from space.rpc.worker.messages import EnvironmentStatus

router = management_router("environments")


class Problem(BaseModel):
    reason: str = Field(description="Which check failed: undecodable, artifacts or unauthorized.")
    message: str


class ListedEnvironment(BaseModel):
    digest: str
    offered: bool = Field(description="Whether new sandboxes get it. Others are kept for their snapshots.")
    default: bool
    isolation_description: str | None
    problem: Problem | None
    environment: Environment | None = Field(description="Null if it cannot be decoded.")

    @classmethod
    def of(cls, status: EnvironmentStatus, runtimes: AvailableRuntimes) -> Self:
        offered = [info.environment for info in runtimes.usable]
        error = SpaceError.from_json(status.problem) if status.problem else None
        return cls(
            digest=status.digest,
            offered=status.digest in offered,
            default=bool(runtimes.default and runtimes.default.environment == status.digest),
            isolation_description=status.environment.isolation.description if status.environment else None,
            problem=Problem(reason=error.details["reason"], message=error.message) if error else None,
            environment=status.environment,
        )


@router.get("/environments", openapi_extra=INCUBATING)
async def list_environments(nodes: Nodes) -> Page[ListedEnvironment]:
    """List the environments that sandboxes can run in, all on one page."""
    return Page(
        data=[ListedEnvironment.of(status, nodes.runtimes) for status in nodes.environments],
        next_cursor=None,
    )
