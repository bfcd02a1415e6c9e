"""Routes for snapshots."""

from datetime import datetime
from typing import Literal, Self

from fastapi import Request
from pydantic import BaseModel, Field

from space.api.dependencies import CurrentCaller, Sandboxes, Snapshots, Subject
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.schemas.fields import reject_misspelt_query
from space.api.schemas.responses import Ok, Page
from space.control.records.snapshots import DescribedSnapshot
from space.control.services.sandboxes import parse_sandbox_id
from space.model.ids import IdKind

router = management_router("snapshots")


class Snapshot(BaseModel):
    id: str
    project: str | None = Field(description="The project's name.")
    sandbox_id: str
    sandbox_name: str | None = Field(description="It is forgotten a week after the sandbox is deleted.")
    is_sandbox_deleted: bool
    snapshot_type: Literal["full"] = "full"
    state: str
    label: str | None = Field(description="A checkpoint's name. Null where the sandbox was last suspended.")
    alias: str | None = Field(description="The name that E2B's SDKs gave it.")
    is_build_cache: bool = Field(description="It holds the result of a template build's step.")
    size_bytes: int | None = Field(description="Without holes; before compression and sharing.")
    template: str
    runtime: str
    environment: str
    created_at: datetime

    @classmethod
    def of(cls, row: DescribedSnapshot) -> Self:
        return cls.model_validate(vars(row) | {"label": row.name})


@router.get("/snapshots", openapi_extra=INCUBATING)
async def list_snapshots(
    request: Request,
    snapshots: Snapshots,
    caller: CurrentCaller,
    sandbox_id: str | None = None,
    limit: Limit = 0,
    cursor: Cursor = None,
) -> Page[Snapshot]:
    """List snapshots, newest first, including those of deleted sandboxes."""
    reject_misspelt_query(request, "sandbox_id", "limit", "cursor")
    paging = Paging("snapshots", limit, cursor)
    sandbox_id = None if sandbox_id is None else parse_sandbox_id(sandbox_id)
    rows = await snapshots.list_page(caller, paging, sandbox_id)
    return paging.page([Snapshot.of(row) for row in rows], lambda snapshot: snapshot.id)


@router.get("/sandboxes/{sandbox_id}/snapshots", openapi_extra=INCUBATING)
async def list_sandbox_snapshots(
    request: Request,
    sandboxes: Sandboxes,
    snapshots: Snapshots,
    caller: CurrentCaller,
    sandbox_id: str,
    limit: Limit = 0,
    cursor: Cursor = None,
) -> Page[Snapshot]:
    sandbox = await sandboxes.get(caller, sandbox_id)
    return await list_snapshots(request, snapshots, caller, sandbox.id, limit, cursor)


@router.get("/snapshots/{snapshot_id}", openapi_extra=INCUBATING)
async def get_snapshot(snapshots: Snapshots, caller: CurrentCaller, snapshot_id: str) -> Snapshot:
    return Snapshot.of(await snapshots.describe(caller, _parse_id(snapshot_id)))


@router.get("/sandboxes/{sandbox_id}/snapshots/{snapshot_id}", openapi_extra=INCUBATING)
async def get_sandbox_snapshot(
    snapshots: Snapshots, caller: CurrentCaller, sandbox_id: str, snapshot_id: str
) -> Snapshot:
    sandbox_id = parse_sandbox_id(sandbox_id)
    return Snapshot.of(await snapshots.describe(caller, _parse_id(snapshot_id), sandbox_id))


@router.delete("/snapshots/{snapshot_id}", openapi_extra=INCUBATING)
async def delete_snapshot(
    snapshots: Snapshots, caller: CurrentCaller, subject: Subject, snapshot_id: str
) -> Ok:
    """Delete a named snapshot. Sandboxes that were made from it are not affected."""
    snapshot = await snapshots.get(caller, _parse_id(snapshot_id))
    if snapshot.name:
        subject.set(snapshot.name)
    await snapshots.delete(caller, snapshot.id)
    return Ok()


def _parse_id(text: str) -> str:
    return IdKind.SNAPSHOT.parse(text, "snapshot_id")
