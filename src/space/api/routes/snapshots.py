"""Routes for snapshots."""

from datetime import datetime
from typing import Literal, Self

from pydantic import BaseModel, Field

from space.api.context import Managing, management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas.fields import refuse_near_misses
from space.api.schemas.responses import Ok, Page
from space.control.db import snapshots
from space.control.records.snapshots import SnapshotRecord
from space.model.ids import IdKind

router = management_router("snapshots")


class Snapshot(BaseModel):
    id: str
    sandbox_id: str
    snapshot_type: Literal["full"] = "full"
    state: str
    label: str | None = Field(description="A checkpoint's name. Null where the sandbox was last suspended.")
    size_bytes: int | None = Field(description="Without holes; before compression and sharing.")
    template: str
    runtime: str
    environment: str
    created_at: datetime

    @classmethod
    def of(cls, row: SnapshotRecord) -> Self:
        return cls.model_validate(vars(row) | {"label": row.name})


@router.get("/snapshots", openapi_extra=INCUBATING)
async def list_snapshots(
    context: Managing, sandbox_id: str | None = None, limit: Limit = 0, cursor: Cursor = None
) -> Page[Snapshot]:
    """List snapshots, newest first; also those of deleted sandboxes."""
    refuse_near_misses(context.request.query_params, ("sandbox_id", "limit", "cursor"), {})
    paging = Paging("snapshots", limit, cursor)
    sandbox_id = None if sandbox_id is None else IdKind.SANDBOX.parse(sandbox_id, "sandbox_id")
    async with context.plane.database.connection() as connection:
        rows = await snapshots.list_page(
            connection, context.caller, sandbox_id, paging.last_id, paging.to_fetch
        )
    return paging.page([Snapshot.of(row) for row in rows], lambda snapshot: snapshot.id)


@router.get("/sandboxes/{sandbox_id}/snapshots", openapi_extra=INCUBATING)
async def list_sandbox_snapshots(
    context: Managing, sandbox_id: str, limit: Limit = 0, cursor: Cursor = None
) -> Page[Snapshot]:
    return await list_snapshots(context, (await context.sandbox(sandbox_id)).id, limit, cursor)


@router.get("/snapshots/{snapshot_id}", openapi_extra=INCUBATING)
async def get_snapshot(context: Managing, snapshot_id: str) -> Snapshot:
    return await _get(context, snapshot_id, None)


@router.get("/sandboxes/{sandbox_id}/snapshots/{snapshot_id}", openapi_extra=INCUBATING)
async def get_sandbox_snapshot(context: Managing, sandbox_id: str, snapshot_id: str) -> Snapshot:
    return await _get(context, snapshot_id, IdKind.SANDBOX.parse(sandbox_id, "sandbox_id"))


@router.delete("/snapshots/{snapshot_id}", openapi_extra=INCUBATING)
async def delete_snapshot(context: Managing, snapshot_id: str) -> Ok:
    """Delete a named snapshot. Sandboxes that were made from it are not affected."""
    snapshot_id = IdKind.SNAPSHOT.parse(snapshot_id, "snapshot_id")
    async with context.plane.database.transaction() as connection:
        await snapshots.delete(connection, context.caller, snapshot_id)
    context.plane.notifications.publish()
    return Ok()


async def _get(context: Managing, snapshot_id: str, sandbox_id: str | None) -> Snapshot:
    snapshot_id = IdKind.SNAPSHOT.parse(snapshot_id, "snapshot_id")
    async with context.plane.database.connection() as connection:
        return Snapshot.of(await snapshots.get(connection, context.caller, snapshot_id, sandbox_id))
