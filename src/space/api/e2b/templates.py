"""Routes that name, list and delete templates."""

from fastapi import Response
from pydantic import Field

from space.api.context import Context, Managing
from space.api.e2b import history, names
from space.api.e2b.bodies import Body
from space.api.e2b.builds import Name
from space.api.e2b.history import Record
from space.api.e2b.management import Json, Paged, management_router
from space.api.pages import id_of_name
from space.control import drafts, snapshots, templates
from space.control.tenancy import quotas
from space.model.errors import InvalidRequest, NotFound
from space.model.template import DEFAULT_TEMPLATE, STOCK_NAMES
from space.model.tenancy import Quota

router = management_router()


class Tags(Body):
    tags: list[Name] = Field(min_length=1, max_length=100)


class AssignTags(Tags):
    target: Name


class RemoveTags(Tags):
    name: Name


@router.get("/templates/aliases/{named:path}")
async def find_alias(context: Managing, named: str) -> Json:
    name, tag = _split(named)
    async with context.plane.database.connection() as connection:
        snapshot = await names.find_snapshot(connection, context.caller, named)
    if not snapshot and name not in STOCK_NAMES:
        # A name whose builds have all failed is free, or a program that asks first would never build again.
        records = [
            each for each in await _records(context, name) if each.manifest or each.status == "building"
        ]
        if not any(not tag or tag in record.tags for record in records):
            raise names.missing(named)
    return {"templateID": name, "public": name in (DEFAULT_TEMPLATE, *STOCK_NAMES)}


@router.post("/templates/tags", status_code=201)
async def assign_tags(context: Managing, body: AssignTags) -> Json:
    (name, tag), owner = names.split(body.target), context.caller.organization_id
    tags = [each.removeprefix(f"{name}:") for each in body.tags]
    for each in tags:
        names.split(f"{name}:{each}")
    wanted = tag or names.DEFAULT_TAG
    records = await _records(context, name)
    record = next((each for each in records if wanted in (*each.tags, str(each.id))), None)
    if not record or not record.digest or not record.manifest:
        raise names.missing(body.target)
    async with context.plane.database.transaction() as connection:
        for each in tags:
            await templates.tag(connection, owner, f"{name}:{names.swapped(each)}", record.digest)
        await quotas.enforce(connection, owner, Quota.STORAGE)
    return {"tags": tags, "buildID": str(record.id)}


@router.delete("/templates/tags", status_code=204)
async def remove_tags(context: Managing, body: RemoveTags) -> None:
    name, _ = names.split(body.name)
    held = {tag for record in await _records(context, name) for tag in record.tags}
    async with context.plane.database.transaction() as connection:
        for tag in held.intersection(body.tags):
            await templates.remove(connection, context.caller.organization_id, f"{name}:{names.swapped(tag)}")
    context.plane.news.tell()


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
    return pages.reply(matching[: pages.to_fetch], lambda record: str(record.id), Record.view)


@router.get("/v2/templates")
async def list_templates(context: Managing, pages: Paged) -> Response:
    owner = context.caller.organization_id
    async with context.plane.database.connection() as connection:
        own = await templates.own_names(connection, owner, pages.last_name, pages.to_fetch)
        found = [_view(name, await history.of_template(connection, owner, name)) for name in own]
    return pages.reply(found, lambda template: id_of_name(template["templateID"]), dict)


@router.get("/v2/templates/{named:path}")
async def get_template(context: Managing, named: str) -> Json:
    return _view(name := _split(named)[0], await _records(context, name))


@router.delete("/templates/{named:path}", status_code=204)
async def delete_template(context: Managing, named: str) -> None:
    """Or a snapshot."""
    (name, tag), owner = _split(named), context.caller.organization_id
    async with context.plane.database.transaction() as connection:
        if saved := await snapshots.checkpoints(connection, context.caller, named=names.snapshot_key(named)):
            for snapshot in saved:
                await snapshots.delete(connection, context.caller, snapshot.id)
        else:
            had_drafts = not tag and await drafts.forget(connection, owner, name)
            try:
                await templates.remove(connection, owner, f"{name}:{names.swapped(tag)}" if tag else name)
            except (NotFound, InvalidRequest):
                if not had_drafts:
                    raise names.missing(named) from None
    context.plane.news.tell()


def _split(named: str) -> tuple[str, str | None]:
    try:
        return names.split(named)
    except InvalidRequest:
        raise names.missing(named) from None


async def _records(context: Context, name: str) -> list[Record]:
    async with context.plane.database.connection() as connection:
        if records := await history.of_template(connection, context.caller.organization_id, name):
            return records
    raise names.missing(name)


def _view(name: str, records: list[Record]) -> Json:
    default = next((record for record in records if names.DEFAULT_TAG in record.tags), None)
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
