"""Routes that name, list and delete templates."""

from fastapi import Response
from pydantic import Field

from space.api.dependencies import Builds, CurrentCaller, Templates
from space.api.e2b.management import build_history, template_names
from space.api.e2b.management.build_history import E2bBuild
from space.api.e2b.management.builds import Name
from space.api.e2b.management.routing import Json, Paged, management_router
from space.api.e2b.management.template_names import Names
from space.api.e2b.requests import E2bBody
from space.api.pagination import id_of_name
from space.control.records.callers import Caller
from space.control.services.builds import BuildService
from space.model.errors import InvalidRequest
from space.model.limits import MAX_PAGE_SIZE
from space.model.template import DEFAULT_TEMPLATE, STOCK_NAMES

router = management_router()


class Tags(E2bBody):
    tags: list[Name] = Field(min_length=1, max_length=100)


class AssignTags(Tags):
    target: Name


class RemoveTags(Tags):
    name: Name


@router.get("/templates/aliases/{named:path}")
async def find_alias(names: Names, builds: Builds, caller: CurrentCaller, named: str) -> Json:
    name, tag = _split(named)
    if not await names.find_snapshot(named) and name not in STOCK_NAMES:
        # A name whose builds have all failed is free, or a program that asks first would never build again.
        records = [
            each
            for each in await _get_history(builds, caller, name)
            if each.manifest or each.status == "building"
        ]
        if not any(not tag or tag in record.tags for record in records):
            raise template_names.missing(named)
    return {"templateID": name, "public": name in (DEFAULT_TEMPLATE, *STOCK_NAMES)}


@router.post("/templates/tags", status_code=201)
async def assign_tags(templates: Templates, builds: Builds, caller: CurrentCaller, body: AssignTags) -> Json:
    name, tag = template_names.split(body.target)
    tags = [each.removeprefix(f"{name}:") for each in body.tags]
    for each in tags:
        template_names.split(f"{name}:{each}")
    wanted = tag or template_names.DEFAULT_TAG
    records = await _get_history(builds, caller, name)
    record = next((each for each in records if wanted in (*each.tags, str(each.id))), None)
    if not record or not record.digest or not record.manifest:
        raise template_names.missing(body.target)
    references = [f"{name}:{template_names.translate_tag(each)}" for each in tags]
    await templates.tag_digest(caller, record.digest, references)
    return {"tags": tags, "buildID": str(record.id)}


@router.delete("/templates/tags", status_code=204)
async def remove_tags(templates: Templates, builds: Builds, caller: CurrentCaller, body: RemoveTags) -> None:
    name, _ = template_names.split(body.name)
    existing = {tag for record in await _get_history(builds, caller, name) for tag in record.tags}
    references = [f"{name}:{template_names.translate_tag(tag)}" for tag in existing.intersection(body.tags)]
    await templates.delete_tags(caller, references)


@router.get("/templates/{named}/tags")
async def list_tags(builds: Builds, caller: CurrentCaller, named: str) -> list[Json]:
    return [
        {"tag": tag, "buildID": str(record.id), "createdAt": record.created_at.isoformat()}
        for record in await _get_history(builds, caller, _split(named)[0])
        for tag in record.tags
    ]


@router.get("/templates/{named}/builds")
async def list_builds(
    builds: Builds, caller: CurrentCaller, named: str, pages: Paged, statuses: str = "", tags: str = ""
) -> Response:
    records = await _get_history(builds, caller, _split(named)[0])
    ids = [str(record.id) for record in records]
    matching = [
        record
        for record in records[ids.index(pages.last_id) + 1 if pages.last_id in ids else 0 :]
        if (not statuses or record.status in statuses.split(","))
        and (not tags or set(tags.split(",")).intersection(record.tags))
    ]
    return pages.reply(matching[: pages.limit], lambda record: str(record.id), E2bBuild.to_json)


@router.get("/templates")
async def list_all_templates(templates: Templates, builds: Builds, caller: CurrentCaller) -> list[Json]:
    """For E2B's command line, which asks for no further page."""
    names: list[str] = []
    while page := await templates.list_own_names(
        caller.organization_id, max(names, default=""), MAX_PAGE_SIZE
    ):
        names += page
    return [_to_json(name, await build_history.of_template(builds, caller, name)) for name in names]


@router.get("/v2/templates")
async def list_templates(
    templates: Templates, builds: Builds, caller: CurrentCaller, pages: Paged
) -> Response:
    own = await templates.list_own_names(caller.organization_id, pages.last_name, pages.limit)
    found = [_to_json(name, await build_history.of_template(builds, caller, name)) for name in own]
    return pages.reply(found, lambda template: id_of_name(template["templateID"]), dict)


@router.get("/v2/templates/{named:path}")
async def get_template(builds: Builds, caller: CurrentCaller, named: str) -> Json:
    return _to_json(name := _split(named)[0], await _get_history(builds, caller, name))


@router.delete("/templates/{named:path}", status_code=204)
async def delete_template(templates: Templates, caller: CurrentCaller, named: str) -> None:
    """Deletes a template or a snapshot."""
    name, tag = _split(named)
    reference = f"{name}:{template_names.translate_tag(tag)}" if tag else name
    if not await templates.delete_snapshots_or_template(
        caller, template_names.snapshot_key(named), reference
    ):
        raise template_names.missing(named)


def _split(named: str) -> tuple[str, str | None]:
    try:
        return template_names.split(named)
    except InvalidRequest:
        raise template_names.missing(named) from None


async def _get_history(builds: BuildService, caller: Caller, name: str) -> list[E2bBuild]:
    if records := await build_history.of_template(builds, caller, name):
        return records
    raise template_names.missing(name)


def _to_json(name: str, records: list[E2bBuild]) -> Json:
    default = next((record for record in records if template_names.DEFAULT_TAG in record.tags), None)
    built = (default or next((record for record in records if record.manifest), records[0])).to_json()
    is_builtin = name in (DEFAULT_TEMPLATE, *STOCK_NAMES)
    return {
        "templateID": name,
        "names": [name],
        "public": is_builtin,
        "isDefault": is_builtin,
        "createdAt": records[-1].created_at.isoformat(),
        "updatedAt": records[0].to_json()["updatedAt"],
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": 0,  # Space does not count them.
        "buildCount": len(records),
        "buildStatus": records[0].status,
        # A list has these beside the rest.
        "aliases": [name],
        **{key: built[key] for key in ("buildID", "cpuCount", "memoryMB", "diskSizeMB", "envdVersion")},
    } | ({"defaultBuild": default.to_json()} if default else {})
