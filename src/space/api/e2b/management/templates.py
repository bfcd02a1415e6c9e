"""Routes that name, list and delete templates."""

from fastapi import Response
from pydantic import Field

from space.api.context import Managing, RequestContext
from space.api.e2b.management import build_history, template_names
from space.api.e2b.management.build_history import E2bBuild
from space.api.e2b.management.builds import Name
from space.api.e2b.management.routing import Json, Paged, management_router
from space.api.e2b.requests import E2bBody
from space.api.pagination import id_of_name
from space.control.db import pending_uploads, quotas, snapshots, templates
from space.model.errors import InvalidRequest, NotFound
from space.model.template import DEFAULT_TEMPLATE, STOCK_NAMES
from space.model.tenancy import Quota

router = management_router()


class Tags(E2bBody):
    tags: list[Name] = Field(min_length=1, max_length=100)


class AssignTags(Tags):
    target: Name


class RemoveTags(Tags):
    name: Name


@router.get("/templates/aliases/{named:path}")
async def find_alias(context: Managing, named: str) -> Json:
    name, tag = _split(named)
    async with context.plane.database.connection() as connection:
        snapshot = await template_names.find_snapshot(connection, context.caller, named)
    if not snapshot and name not in STOCK_NAMES:
        # A name whose builds have all failed is free, or a program that asks first would never build again.
        records = [
            each for each in await _records(context, name) if each.manifest or each.status == "building"
        ]
        if not any(not tag or tag in record.tags for record in records):
            raise template_names.missing(named)
    return {"templateID": name, "public": name in (DEFAULT_TEMPLATE, *STOCK_NAMES)}


@router.post("/templates/tags", status_code=201)
async def assign_tags(context: Managing, body: AssignTags) -> Json:
    (name, tag), owner = template_names.split(body.target), context.caller.organization_id
    tags = [each.removeprefix(f"{name}:") for each in body.tags]
    for each in tags:
        template_names.split(f"{name}:{each}")
    wanted = tag or template_names.DEFAULT_TAG
    records = await _records(context, name)
    record = next((each for each in records if wanted in (*each.tags, str(each.id))), None)
    if not record or not record.digest or not record.manifest:
        raise template_names.missing(body.target)
    async with context.plane.database.transaction() as connection:
        for each in tags:
            await templates.add_tag(
                connection, owner, f"{name}:{template_names.swapped(each)}", record.digest
            )
        await quotas.enforce(connection, owner, Quota.STORAGE)
    return {"tags": tags, "buildID": str(record.id)}


@router.delete("/templates/tags", status_code=204)
async def remove_tags(context: Managing, body: RemoveTags) -> None:
    name, _ = template_names.split(body.name)
    held = {tag for record in await _records(context, name) for tag in record.tags}
    async with context.plane.database.transaction() as connection:
        for tag in held.intersection(body.tags):
            await templates.delete(
                connection, context.caller.organization_id, f"{name}:{template_names.swapped(tag)}"
            )
    context.plane.notifications.publish()


@router.get("/templates/{named}/tags")
async def list_tags(context: Managing, named: str) -> list[Json]:
    return [
        {"tag": tag, "buildID": str(record.id), "createdAt": record.created_at.isoformat()}
        for record in await _records(context, _split(named)[0])
        for tag in record.tags
    ]


@router.get("/templates/{named}/builds")
async def list_builds(
    context: Managing, named: str, pages: Paged, statuses: str = "", tags: str = ""
) -> Response:
    records = await _records(context, _split(named)[0])
    ids = [str(record.id) for record in records]
    matching = [
        record
        for record in records[ids.index(pages.last_id) + 1 if pages.last_id in ids else 0 :]
        if (not statuses or record.status in statuses.split(","))
        and (not tags or set(tags.split(",")).intersection(record.tags))
    ]
    return pages.reply(matching[: pages.to_fetch], lambda record: str(record.id), E2bBuild.view)


@router.get("/v2/templates")
async def list_templates(context: Managing, pages: Paged) -> Response:
    owner = context.caller.organization_id
    async with context.plane.database.connection() as connection:
        own = await templates.list_own_names(connection, owner, pages.last_name, pages.to_fetch)
        found = [_view(name, await build_history.of_template(connection, owner, name)) for name in own]
    return pages.reply(found, lambda template: id_of_name(template["templateID"]), dict)


@router.get("/v2/templates/{named:path}")
async def get_template(context: Managing, named: str) -> Json:
    return _view(name := _split(named)[0], await _records(context, name))


@router.delete("/templates/{named:path}", status_code=204)
async def delete_template(context: Managing, named: str) -> None:
    """Or a snapshot."""
    (name, tag), owner = _split(named), context.caller.organization_id
    async with context.plane.database.transaction() as connection:
        if saved := await snapshots.list_checkpoints(
            connection, context.caller, id_or_alias=template_names.snapshot_key(named)
        ):
            for snapshot in saved:
                await snapshots.delete(connection, context.caller, snapshot.id)
        else:
            had_drafts = not tag and await pending_uploads.delete_builds(connection, owner, name)
            try:
                await templates.delete(
                    connection, owner, f"{name}:{template_names.swapped(tag)}" if tag else name
                )
            except (NotFound, InvalidRequest):
                if not had_drafts:
                    raise template_names.missing(named) from None
    context.plane.notifications.publish()


def _split(named: str) -> tuple[str, str | None]:
    try:
        return template_names.split(named)
    except InvalidRequest:
        raise template_names.missing(named) from None


async def _records(context: RequestContext, name: str) -> list[E2bBuild]:
    async with context.plane.database.connection() as connection:
        if records := await build_history.of_template(connection, context.caller.organization_id, name):
            return records
    raise template_names.missing(name)


def _view(name: str, records: list[E2bBuild]) -> Json:
    default = next((record for record in records if template_names.DEFAULT_TAG in record.tags), None)
    built = (default or next((record for record in records if record.manifest), records[0])).view()
    is_ours = name in (DEFAULT_TEMPLATE, *STOCK_NAMES)
    return {
        "templateID": name,
        "names": [name],
        "public": is_ours,
        "isDefault": is_ours,
        "createdAt": records[-1].created_at.isoformat(),
        "updatedAt": records[0].view()["updatedAt"],
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": 0,  # Space does not count them.
        "buildCount": len(records),
        "buildStatus": records[0].status,
        # A list has these beside the rest.
        "aliases": [name],
        **{key: built[key] for key in ("buildID", "cpuCount", "memoryMB", "diskSizeMB", "envdVersion")},
    } | ({"defaultBuild": default.view()} if default else {})
