"""An operator's routes for warm pools."""

from typing import Annotated, ClassVar, Literal, Self

from fastapi import Query
from pydantic import BaseModel, ConfigDict, Field

from space.api.dependencies import CurrentCaller, Pools, Subject, TemplateBuilder, Tenancy
from space.api.middleware.auth import operator_router
from space.api.openapi import INCUBATING
from space.api.routes.admin.tenancy import Name
from space.api.schemas.fields import Body, DiskMib, MemoryMib, Vcpu, text_up_to
from space.api.schemas.responses import Ok, Page
from space.control.scheduler.pools import WantedPool
from space.control.services.pools import PoolStatus
from space.model import limits
from space.model.errors import FailedPrecondition
from space.model.template import DEFAULT_TEMPLATE, Reference
from space.settings import PoolSetting

router = operator_router("pools")


class PoolSelector(Body):
    model_config = ConfigDict(strict=False)  # In a query, its numbers are text.
    synonyms: ClassVar = {"memory_mb": "memory_mib"}

    template: Annotated[str, text_up_to(1024)] = DEFAULT_TEMPLATE
    runtime: Annotated[str, text_up_to(64)] | None = None
    vcpu: Vcpu | None = None
    memory_mib: MemoryMib | None = None
    disk_mib: DiskMib | None = None
    organization: Name | None = Field(None, description="The template's organization. By default, the key's.")

    def setting(self, size: int) -> PoolSetting:
        Reference.parse(self.template)
        return PoolSetting(**self.model_dump(include=set(PoolSetting.model_fields) - {"size"}), size=size)


class ResizePool(PoolSelector):
    size: int = Field(ge=0, le=limits.MAX_POOL_SIZE, description="On each host; on Kubernetes, in all.")


class SetPool(ResizePool):
    replace: bool = Field(True, description="If false, it is a 409 if such sandboxes have a pool already.")


class Pool(BaseModel):
    organization: str | None = Field(description="The organization that the template's name belongs to.")
    template: str
    runtime: str | None
    vcpu: int | None
    memory_mib: int | None
    disk_mib: int | None
    size: int
    ready: int
    hits: int = Field(description="Users' creates of the last hour that got one of its machines.")
    misses: int
    hit_rate: float | None
    source: Literal["settings", "api"]
    problem: str | None

    @classmethod
    def of(cls, status: PoolStatus) -> Self:
        entry, creates = status.entry, status.hits + status.misses
        fields = dict(entry.setting) | vars(status) | vars(status.depth)
        if isinstance(pool := entry.outcome, WantedPool):
            fields |= vars(pool.shape) | {"runtime": pool.runtime_info.runtime}
        return cls(
            **fields,
            organization=entry.organization,
            source="api" if entry.id else "settings",
            hit_rate=status.hits / creates if creates else None,
        )


@router.get("/pools", openapi_extra=INCUBATING)
async def list_pools(pools: Pools) -> Page[Pool]:
    """List the warm pools, all on one page."""
    return Page(data=list(map(Pool.of, await pools.list_statuses())), next_cursor=None)


@router.put("/pools", openapi_extra=INCUBATING)
async def set_pool(
    tenancy: Tenancy,
    pools: Pools,
    caller: CurrentCaller,
    subject: Subject,
    builder: TemplateBuilder,
    body: SetPool,
) -> Ok:
    """Set a pool's size, over any that the settings give it. It begins to fill within seconds."""
    owner = await tenancy.get_organization(caller, body.organization)
    subject.set(body.template, owner.id)
    if owner.id == caller.organization_id and (awaited := await builder.stock_build(caller, body.template)):
        raise FailedPrecondition(
            f"{body.template} is being built first; set its pool when {awaited.build_id} has ended",
            build_id=awaited.build_id,
        )
    await pools.put(owner, body.setting(body.size), may_replace=body.replace)
    return Ok()


@router.patch("/pools", openapi_extra=INCUBATING)
async def resize_pool(
    tenancy: Tenancy, pools: Pools, caller: CurrentCaller, subject: Subject, body: ResizePool
) -> Ok:
    """Change the size of a pool that the organization has, and nothing else about it."""
    owner = await tenancy.get_organization(caller, body.organization)
    subject.set(body.template, owner.id)
    await pools.resize(owner, body.setting(body.size))
    return Ok()


@router.delete("/pools", openapi_extra=INCUBATING)
async def delete_pool(
    tenancy: Tenancy,
    pools: Pools,
    caller: CurrentCaller,
    subject: Subject,
    selector: Annotated[PoolSelector, Query()],
) -> Ok:
    """Delete a pool that was set through the API. If the settings have one, their size applies again."""
    owner = await tenancy.get_organization(caller, selector.organization)
    subject.set(selector.template, owner.id)
    await pools.delete(owner, selector.setting(0))
    return Ok()
