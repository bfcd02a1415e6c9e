"""Routes for snapshots, which are Space's checkpoints."""

from dataclasses import replace
from typing import Annotated

from fastapi import Query, Response

from space.api.context import Managing
from space.api.e2b.addresses import find_id, shown
from space.api.e2b.management import template_names
from space.api.e2b.management.routing import Json, Paged, management_router, succeeded
from space.api.e2b.management.sandboxes import present
from space.api.e2b.requests import E2bBody, unsupported
from space.control.db import snapshots, templates
from space.control.records.snapshots import SnapshotRecord
from space.model.errors import InvalidRequest
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind
from space.model.template import STOCK_NAMES

router = management_router()


class NewSnapshot(E2bBody):
    name: str | None = None
    memory: bool = True


@router.post("/sandboxes/{sandbox_id}/snapshots", status_code=201)
async def create_snapshot(context: Managing, sandbox_id: str, body: NewSnapshot | None = None) -> Json:
    body, alias = body or NewSnapshot(), None
    if not body.memory:
        raise unsupported("a snapshot with memory: false (mode filesystem)")
    if body.name:
        name, tag = template_names.split(body.name)
        if find_id(IdKind.SNAPSHOT, name):
            raise InvalidRequest("a snapshot's name must not look like an id")
        async with context.plane.database.connection() as connection:
            if name in STOCK_NAMES or await templates.list_variants(
                connection, context.caller.organization_id, name=name
            ):
                raise InvalidRequest(f"{name} is a template's name, and a snapshot would hide that")
        alias = f"{name}:{tag or template_names.DEFAULT_TAG}"
    asking = context.lifecycle_request((await present(context, sandbox_id)).id, None)
    operation = await succeeded(
        context.plane, await asking.submit(OperationKind.CHECKPOINT, needs_processes=True)
    )
    async with context.plane.database.transaction() as connection:
        snapshot = await snapshots.get(connection, context.caller, operation.snapshot_id or "")
        if alias:
            await snapshots.move_alias(connection, snapshot, alias)
    context.plane.notifications.publish()
    return _view(replace(snapshot, alias=alias))


@router.get("/snapshots")
async def list_snapshots(
    context: Managing,
    pages: Paged,
    sandbox_id: Annotated[str | None, Query(alias="sandboxID")] = None,
    name: str | None = None,
) -> Response:
    async with context.plane.database.connection() as connection:
        rows = await snapshots.list_checkpoints(
            connection,
            context.caller,
            id_or_alias=template_names.snapshot_key(name) if name else None,
            sandbox_id=(find_id(IdKind.SANDBOX, sandbox_id) or "") if sandbox_id else None,
            before=pages.last_id,
            limit=pages.to_fetch,
        )
    return pages.reply(rows, lambda snapshot: snapshot.id, _view)


def _view(snapshot: SnapshotRecord) -> Json:
    return {
        "snapshotID": snapshot.alias or f"{shown(snapshot.id)}:{template_names.DEFAULT_TAG}",
        "names": [snapshot.alias] if snapshot.alias else [],
    }
