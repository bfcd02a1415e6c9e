"""Routes for snapshots, which are Space's checkpoints."""

from typing import Annotated

from fastapi import Query, Response

from space.api.dependencies import CurrentCaller, Lifecycle, Operations, Sandboxes, Snapshots
from space.api.e2b.addresses import e2b_id, find_id
from space.api.e2b.management import template_names
from space.api.e2b.management.routing import Json, Paged, management_router
from space.api.e2b.management.sandboxes import get_live
from space.api.e2b.requests import E2bBody, unsupported
from space.control.records.snapshots import SnapshotRecord
from space.model.errors import InvalidRequest
from space.model.ids import IdKind

router = management_router()


class NewSnapshot(E2bBody):
    name: str | None = None
    memory: bool = True


@router.post("/sandboxes/{sandbox_id}/snapshots", status_code=201)
async def create_snapshot(
    sandboxes: Sandboxes,
    lifecycle: Lifecycle,
    operations: Operations,
    snapshots: Snapshots,
    caller: CurrentCaller,
    sandbox_id: str,
    body: NewSnapshot | None = None,
) -> Json:
    body, alias = body or NewSnapshot(), None
    if not body.memory:
        raise unsupported("a snapshot with memory: false (mode filesystem)")
    if body.name:
        name, tag = template_names.split(body.name)
        if find_id(IdKind.SNAPSHOT, name):
            raise InvalidRequest("a snapshot's name must not look like an id")
        await snapshots.require_no_template(caller, name)
        alias = f"{name}:{tag or template_names.DEFAULT_TAG}"
    sandbox = await get_live(sandboxes, caller, sandbox_id)
    operation = await lifecycle.checkpoint(caller, sandbox.id, needs_processes=True)
    await operations.wait_succeeded(operation)
    return _to_json(await snapshots.set_alias(caller, operation.snapshot_id or "", alias))


@router.get("/snapshots")
async def list_snapshots(
    snapshots: Snapshots,
    caller: CurrentCaller,
    pages: Paged,
    sandbox_id: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
) -> Response:
    sandbox_id = (find_id(IdKind.SANDBOX, sandbox_id) or "") if sandbox_id else None
    key = template_names.snapshot_key(name) if name else None
    rows = await snapshots.list_checkpoints(caller, pages, key, sandbox_id)
    return pages.reply(rows, lambda snapshot: snapshot.id, _to_json)


def _to_json(snapshot: SnapshotRecord) -> Json:
    return {
        "snapshotID": snapshot.alias or f"{e2b_id(snapshot.id)}:{template_names.DEFAULT_TAG}",
        "names": [snapshot.alias] if snapshot.alias else [],
    }
