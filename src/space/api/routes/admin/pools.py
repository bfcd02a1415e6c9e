"""An operator's routes for warm pools."""

from typing import Annotated, ClassVar, Literal, Self
from uuid import UUID

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field

from space.api.context import Managing, RequestContext, operator_router
from space.api.openapi import INCUBATING
from space.api.routes.admin.tenancy import Name, organization_of
from space.api.schemas.fields import Body, DiskMib, MemoryMib, Vcpu, text_up_to
from space.api.schemas.responses import Ok, Page
from space.control.scheduler import pools
from space.model import limits
from space.model.errors import FailedPrecondition
from space.model.template import DEFAULT_TEMPLATE, Reference
from space.settings import PoolSetting

router = operator_router("pools")


class WhichPool(Body):
    model_config = ConfigDict(strict=False)  # In a query, its numbers are text.
    synonyms: ClassVar = {"memory_mb": "memory_mib"}

    template: Annotated[str, text_up_to(1024)] = DEFAULT_TEMPLATE
    runtime: Annotated[str, text_up_to(64)] | None = None
    vcpu: Vcpu | None = None
    memory_mib: MemoryMib | None = None
    disk_mib: DiskMib | None = None
    organization: Name | None = Field(None, description="Whose template it is; by default the key's.")

    def setting(self, size: int) -> PoolSetting:
        Reference.parse(self.template)
        return PoolSetting(**self.model_dump(exclude={"organization", "size"}), size=size)


class SetPool(WhichPool):
    size: int = Field(ge=0, le=limits.MAX_POOL_SIZE, description="On each host; on Kubernetes, in all.")


class Pool(BaseModel):
    organization: str | None = Field(description="Whose name for the template it is.")
    template: str
    runtime: str | None
    vcpu: int | None
    memory_mib: int | None
    disk_mib: int | None
    size: int
    ready: int
    hits: int = Field(description="Creates of the last hour that got one of its machines.")
    misses: int
    hit_rate: float | None
    source: Literal["settings", "api"]
    problem: str | None

    @classmethod
    def of(cls, status: pools.PoolStatus) -> Self:
        creates = status.hits + status.misses
        return cls(**vars(status), hit_rate=status.hits / creates if creates else None)


@router.get("/pools", openapi_extra=INCUBATING)
async def list_pools(context: Managing) -> Page[Pool]:
    """List the warm pools, all on one page."""
    return Page(data=list(map(Pool.of, await pools.status(context.plane))), next_cursor=None)


@router.put("/pools", openapi_extra=INCUBATING)
async def set_pool(context: Managing, body: SetPool) -> Ok:
    """Set a pool's size, over any that the settings give it. It begins to fill within seconds."""
    owner = await _owner(context, body)
    if owner == context.caller.organization_id and (
        awaited := await context.builder.stock_build(context.caller, body.template)
    ):
        raise FailedPrecondition(
            f"{body.template} is being built first; set its pool when {awaited.build_id} has ended",
            build_id=awaited.build_id,
        )
    await pools.put(context.plane, owner, body.setting(body.size))
    return Ok()


@router.delete("/pools", openapi_extra=INCUBATING)
async def delete_pool(context: Managing, which: Annotated[WhichPool, Query()]) -> Ok:
    """Undo a PUT: the pool goes, or has the settings' size again."""
    await pools.delete(context.plane, await _owner(context, which), which.setting(0))
    return Ok()


async def _owner(context: RequestContext, which: WhichPool) -> UUID:
    context.is_about(which.template)
    return (await organization_of(context, which.organization)).id
