"""Routes that name templates, and that move them between installations by way of buckets."""

from datetime import datetime
from typing import Annotated, Self

from pydantic import BaseModel, Field

from space.api.context import Managing, RequestContext, management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging, id_of_name
from space.api.schemas.fields import Body, text_up_to
from space.api.schemas.responses import Ok, Page
from space.builds import stock
from space.control.db import build_cache, builds, images, quotas, templates
from space.control.db.database import Connection
from space.control.records.templates import VariantRecord, format_reference
from space.model.environment import Digest
from space.model.errors import Conflict, InvalidRequest, NotFound
from space.model.images import ImageName
from space.model.template import Reference, names_image, tagged
from space.model.tenancy import Quota
from space.model.text import printable

router = management_router("templates")


class StoreTemplate(Body):
    template: Annotated[str, text_up_to(512)] = Field(examples=["base"])


class RegisterTemplate(Body):
    template: Annotated[str, text_up_to(512)] = Field(description="The NAME or NAME:TAG to give it.")
    digest: Digest
    bucket: Annotated[str, text_up_to(1024)] = Field(description="Another installation's object store.")


class Template(BaseModel):
    template: str
    digest: str


class TagTemplate(Body):
    template: Annotated[str, text_up_to(512)] = Field(examples=["base"])
    to: Annotated[str, text_up_to(512)] = Field(description="The NAME or NAME:TAG to give it as well.")


class Variant(BaseModel):
    reference: str
    content_hash: str
    tags: list[str]
    size_mib: int = Field(description="The least disk that it needs.")
    user: str
    cwd: str | None
    resources: dict[str, int]
    start_command: list[str] | None
    created_at: datetime

    @classmethod
    def of(cls, row: VariantRecord) -> Self:
        manifest = row.manifest
        return cls(
            reference=format_reference(row.name, row.tags[0]) if row.tags else f"{row.name}@{row.digest}",
            content_hash=row.digest,
            tags=row.tags,
            size_mib=manifest.min_disk_mib,
            user=manifest.user,
            cwd=manifest.cwd,
            resources=manifest.resources,
            start_command=manifest.start and manifest.start.command,
            created_at=row.created_at,
        )


class NamedTemplate(BaseModel):
    name: str
    description: str | None
    variants: list[Variant] = Field(
        description="Newest first. A stock template has none until its first use."
    )
    created_at: datetime | None
    updated_at: datetime | None

    @classmethod
    def of(cls, name: str, rows: list[VariantRecord]) -> Self:
        variants = [Variant.of(row) for row in rows if row.name == name and (row.is_own or row.tags)]
        times = [variant.created_at for variant in variants]
        return cls(
            name=name,
            description="Imported at its first use" if names_image(name) else stock.DESCRIPTIONS.get(name),
            variants=variants,
            created_at=min(times, default=None),
            updated_at=max(times, default=None),
        )


@router.get("/templates", openapi_extra=INCUBATING)
async def list_templates(context: Managing, limit: Limit = 0, cursor: Cursor = None) -> Page[NamedTemplate]:
    """List templates by name."""
    paging = Paging("templates", limit, cursor)
    after = paging.last_name
    async with context.plane.database.connection() as connection:
        rows = await templates.list_variants(
            connection, context.caller.organization_id, after=after, limit=paging.to_fetch
        )
    names = sorted({*(row.name for row in rows), *(name for name in stock.DESCRIPTIONS if name > after)})
    return paging.page([NamedTemplate.of(name, rows) for name in names], lambda found: id_of_name(found.name))


@router.get("/templates/{name:path}", openapi_extra=INCUBATING)
async def get_template(context: Managing, name: str) -> NamedTemplate:
    if names_image(name):
        image = ImageName.parse(name, context.plane.settings.default_registry)
        name = f"{image.registry}/{image.repository}"
    else:
        name = Reference.parse(name).name
    async with context.plane.database.connection() as connection:
        rows = await templates.list_variants(connection, context.caller.organization_id, name=name)
    if not rows and name not in stock.DESCRIPTIONS:
        raise NotFound(f"there is no template {name}")
    return NamedTemplate.of(name, rows)


@router.delete("/templates/{name:path}", openapi_extra=INCUBATING)
async def delete_template(context: Managing, name: str) -> Ok:
    """Remove `NAME:TAG`, `NAME@DIGEST`, or all of `NAME`; or else the imported image of that name.

    Sandboxes and snapshots keep what they use.
    """
    async with context.plane.database.transaction() as connection:
        try:
            if names_image(name):
                raise NotFound(f"there is no template {printable(name.partition('@')[0])}")
            await templates.delete(connection, context.caller.organization_id, name)
        except (NotFound, InvalidRequest):
            # `python` alone means the stock template, built or not.
            if name in stock.DESCRIPTIONS or not await _remove_image(context, connection, name):
                raise
    context.plane.notifications.publish()
    return Ok()


async def _remove_image(context: RequestContext, connection: Connection, text: str) -> bool:
    try:
        image = ImageName.parse(text, context.plane.settings.default_registry)
    except InvalidRequest:
        return False
    all_tags = ":" not in text.rpartition("/")[2]
    return await images.delete(connection, context.caller.organization_id, image, all_tags=all_tags)


@router.post("/templates:tag", openapi_extra=INCUBATING)
async def tag_template(context: Managing, body: TagTemplate) -> Template:
    name = tagged(body.to, "to")
    async with context.plane.database.transaction() as connection:
        digest, _ = await templates.resolve(connection, body.template, context.caller.organization_id)
        await templates.add_tag(connection, context.caller.organization_id, name, digest)
        await quotas.enforce(connection, context.caller.organization_id, Quota.STORAGE)
    return Template(template=name, digest=digest)


@router.post("/templates:prune", openapi_extra=INCUBATING)
async def prune_templates(context: Managing) -> Ok:
    """Remove the variants that have no tag, the build cache and the uploads."""
    organization_id = context.caller.organization_id
    async with context.plane.database.transaction() as connection:
        if running := await builds.list_unfinished(connection, organization_id):
            raise Conflict(f"{running[0].template} is being built, and may need what this would remove")
        await templates.delete_untagged(connection, organization_id)
        await build_cache.delete(connection, organization_id)
    await context.plane.build_steps.forget_blobs(organization_id)
    context.plane.notifications.publish()
    return Ok()


@router.post("/templates:store", openapi_extra=INCUBATING)
async def store_template(context: Managing, body: StoreTemplate) -> Template:
    """Put a copy of a template in the object store for other installations. Its digest opens it."""
    async with context.plane.database.connection() as connection:
        digest, _ = await templates.resolve(connection, body.template, context.caller.organization_id)
    await context.plane.build_steps.publish_template(context.caller.organization_id, digest)
    return Template(template=body.template, digest=digest)


@router.post("/templates:register", openapi_extra=INCUBATING)
async def register_template(context: Managing, body: RegisterTemplate) -> Template:
    """Copy a template from a bucket that the operator trusts, and name it for this organization."""
    name = tagged(body.template)
    manifest = await context.plane.build_steps.import_template(
        context.caller.organization_id, body.digest, body.bucket
    )
    async with context.plane.database.transaction() as connection:
        await templates.require_room_for_tag(connection, context.caller.organization_id, name)
        await templates.register(
            connection, {name: body.digest}, {body.digest: manifest}, context.caller.organization_id
        )
        await quotas.enforce(connection, context.caller.organization_id, Quota.STORAGE)
    return Template(template=name, digest=body.digest)
