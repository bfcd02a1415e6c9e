"""Routes for sandboxes' past operations, lineage and resource use."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated

from fastapi import Query, Request
from pydantic import BaseModel, Field

from space.api.dependencies import CurrentCaller, Guests, Operations, Sandboxes
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas import responses
from space.api.schemas.fields import reject_misspelt_query
from space.control.records.snapshots import MAX_LINEAGE_CHECKPOINTS
from space.control.services.sandboxes import parse_sandbox_id
from space.model import limits
from space.model.lifecycle import OperationKind

router = management_router("sandboxes")


class Sample(BaseModel):
    at: datetime
    busy_vcpu: float = Field(description="The mean since the sample before.")
    used_memory_bytes: int
    used_disk_bytes: int


class Stats(BaseModel):
    vcpu: int
    memory_bytes: int
    disk_bytes: int
    samples: list[Sample] = Field(description="Oldest first, 5 seconds apart. The guest reports them.")


class FamilyCheckpoint(BaseModel):
    id: str
    name: str
    size_bytes: int | None
    created_at: datetime


class Relative(BaseModel):
    sandbox_id: str
    name: str | None
    state: str
    parent_id: str | None = Field(description="The sandbox that it was made from. Null for the first.")
    checkpoint_id: str | None = Field(description="The parent's, if it was made from one. Null for a fork.")
    created_at: datetime | None = Field(description="Null, like the name, a week after its deletion.")
    checkpoints: list[FamilyCheckpoint] = Field(description=f"Its latest {MAX_LINEAGE_CHECKPOINTS}.")


@router.get("/operations", openapi_extra=INCUBATING)
async def list_operations(
    request: Request,
    operations: Operations,
    caller: CurrentCaller,
    sandbox_id: Annotated[str | None, Query(description="Only this one's, even if it is deleted.")] = None,
    kind: OperationKind | None = None,
    include_helpers: Annotated[
        bool, Query(description="Also those of the sandboxes that Space made for builds and volumes.")
    ] = True,
    limit: Limit = 0,
    cursor: Cursor = None,
) -> responses.Page[responses.Operation]:
    """List the operations of the last week, newest first."""
    reject_misspelt_query(request, "sandbox_id", "kind", "include_helpers", "limit", "cursor")
    paging = Paging("operations", limit, cursor)
    sandbox_id = None if sandbox_id is None else parse_sandbox_id(sandbox_id)
    rows = await operations.list_page(caller, paging, sandbox_id, kind, includes_helpers=include_helpers)
    return paging.page(list(map(responses.Operation.of, rows)), lambda operation: operation.id)


@router.get("/sandboxes/{sandbox_id}/family", openapi_extra=INCUBATING)
async def list_family(
    sandboxes: Sandboxes, caller: CurrentCaller, sandbox_id: str, limit: Limit = 0, cursor: Cursor = None
) -> responses.Page[Relative]:
    """List a sandbox and its relatives by fork or checkpoint, oldest first."""
    sandbox, paging = await sandboxes.get(caller, sandbox_id), Paging("family", limit, cursor)
    rows = await sandboxes.list_relatives(sandbox.id, paging)
    return paging.page([Relative(**asdict(row)) for row in rows], lambda relative: relative.sandbox_id)


@router.get("/sandboxes/{sandbox_id}/stats", openapi_extra=INCUBATING)
async def get_stats(sandboxes: Sandboxes, guests: Guests, caller: CurrentCaller, sandbox_id: str) -> Stats:
    """Get a running sandbox's CPU, memory and disk use, for up to an hour since the first such call.

    This neither wakes the sandbox nor counts as activity. A sandbox that is not running has no samples.
    """
    sandbox = await sandboxes.get(caller, sandbox_id)
    return Stats(
        vcpu=sandbox.vcpu,
        memory_bytes=sandbox.memory_mib * limits.MIB,
        disk_bytes=sandbox.disk_mib * limits.MIB,
        samples=[
            Sample(
                at=datetime.fromtimestamp(sample.at, UTC),
                busy_vcpu=round(min(sample.busy_cpus, sandbox.vcpu), 3),
                used_memory_bytes=sample.used_memory_bytes,
                used_disk_bytes=sample.used_disk_bytes,
            )
            for sample in await guests.usage(sandbox)
        ],
    )
