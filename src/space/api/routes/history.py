"""Routes for what sandboxes have done: their operations, their families and their use of resources."""

from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated

from fastapi import Query
from pydantic import BaseModel, Field

from space.api.context import Managing, management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas import responses
from space.api.schemas.fields import refuse_near_misses
from space.control.db import lineage, operations
from space.control.records.snapshots import MAX_LINEAGE_CHECKPOINTS
from space.model import limits
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind, State
from space.rpc.agent.calls import Interrupted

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
    context: Managing,
    sandbox_id: Annotated[str | None, Query(description="Only this one's, even if it is deleted.")] = None,
    kind: OperationKind | None = None,
    limit: Limit = 0,
    cursor: Cursor = None,
) -> responses.Page[responses.Operation]:
    """List the operations of the last week, newest first."""
    refuse_near_misses(context.request.query_params, ("sandbox_id", "kind", "limit", "cursor"), {})
    paging = Paging("operations", limit, cursor)
    async with context.plane.database.connection() as connection:
        rows = await operations.list_page(
            connection,
            context.caller,
            sandbox_id=None if sandbox_id is None else IdKind.SANDBOX.parse(sandbox_id, "sandbox_id"),
            kind=kind,
            before=paging.last_id,
            limit=paging.to_fetch,
        )
    return paging.page(list(map(responses.Operation.of, rows)), lambda operation: operation.id)


@router.get("/sandboxes/{sandbox_id}/family", openapi_extra=INCUBATING)
async def list_family(
    context: Managing, sandbox_id: str, limit: Limit = 0, cursor: Cursor = None
) -> responses.Page[Relative]:
    """List a sandbox and all that forks and checkpoints relate it to, oldest first."""
    sandbox, paging = await context.sandbox(sandbox_id), Paging("family", limit, cursor)
    async with context.plane.database.connection() as connection:
        rows = await lineage.list_page(connection, sandbox.id, paging.last_id, paging.to_fetch)
    return paging.page([Relative(**asdict(row)) for row in rows], lambda relative: relative.sandbox_id)


@router.get("/sandboxes/{sandbox_id}/stats", openapi_extra=INCUBATING)
async def get_stats(context: Managing, sandbox_id: str) -> Stats:
    """Read a running sandbox's CPU, memory and disk use: up to an hour of it, since the first such call.

    It neither wakes a sandbox nor counts as activity. One that does not run has no samples.
    """
    sandbox, samples = await context.sandbox(sandbox_id), []
    if sandbox.state == State.RUNNING:
        with suppress(Interrupted):
            samples = await context.plane.fleet.agent(sandbox.id).usage()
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
            for sample in samples
        ],
    )
