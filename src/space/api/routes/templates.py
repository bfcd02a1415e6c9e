"""Routes that name templates, and that move them between installations by way of buckets."""

from datetime import datetime, timedelta
from typing import Annotated, Self

from fastapi import Query
from pydantic import BaseModel, Field

from space.api.dependencies import CurrentCaller, Templates
from space.api.middleware.auth import management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging, id_of_name
from space.api.schemas.fields import Body, Duration, text_up_to
from space.api.schemas.responses import Ok, Page
from space.builds import stock
from space.control.records.callers import Caller
from space.control.records.templates import VariantRecord, format_reference
from space.model.durations import parse_duration
from space.model.environment import Digest
from space.model.template import names_image, tagged
from space.model.tenancy import Role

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


class Pruned(Ok):
    images: list[str] = Field(description="The imported images that were removed.")


class Variant(BaseModel):
    reference: str
    content_hash: str
    tags: list[str]
    size_mib: int = Field(description="The least disk that it needs.")
    user: str
    cwd: str | None
    resources: dict[str, int]
    start_command: list[str] | None
    architecture: str = Field(examples=["x86_64"])
    entrypoint: list[str]
    cmd: list[str]
    env: dict[str, str] | None = Field(description="Its `ENV`. Null for a `read-only` key.")
    created_at: datetime
    last_used_at: datetime | None = Field(
        description="When it last had a sandbox, or got this name. Null for the server's own templates."
    )

    @classmethod
    def of(cls, row: VariantRecord, caller: Caller) -> Self:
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
            architecture=manifest.architecture,
            entrypoint=manifest.entrypoint,
            cmd=manifest.cmd,
            env=manifest.env if caller.role.covers(Role.MEMBER) else None,
            created_at=row.created_at,
            last_used_at=row.last_used_at,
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
    def of(cls, name: str, rows: list[VariantRecord], caller: Caller) -> Self:
        variants = [Variant.of(row, caller) for row in rows if row.name == name and (row.is_own or row.tags)]
        times = [variant.created_at for variant in variants]
        return cls(
            name=name,
            description="Imported at its first use" if names_image(name) else stock.DESCRIPTIONS.get(name),
            variants=variants,
            created_at=min(times, default=None),
            updated_at=max(times, default=None),
        )


@router.get("/templates", openapi_extra=INCUBATING)
async def list_templates(
    templates: Templates, caller: CurrentCaller, limit: Limit = 0, cursor: Cursor = None
) -> Page[NamedTemplate]:
    """List templates by name."""
    paging = Paging("templates", limit, cursor)
    after = paging.last_name
    rows = await templates.list_variants(caller.organization_id, after=after, limit=paging.limit)
    names = sorted({*(row.name for row in rows), *(name for name in stock.DESCRIPTIONS if name > after)})
    named = [NamedTemplate.of(name, rows, caller) for name in names]
    return paging.page(named, lambda found: id_of_name(found.name))


@router.get("/templates/{name:path}", openapi_extra=INCUBATING)
async def get_template(templates: Templates, caller: CurrentCaller, name: str) -> NamedTemplate:
    return NamedTemplate.of(*await templates.get_variants(caller, name), caller)


@router.delete("/templates/{name:path}", openapi_extra=INCUBATING)
async def delete_template(templates: Templates, caller: CurrentCaller, name: str) -> Ok:
    """Remove `NAME:TAG`, `NAME@DIGEST`, or all of `NAME`; or else the imported image of that name.

    Sandboxes and snapshots keep what they use.
    """
    await templates.delete(caller, name)
    return Ok()


@router.post("/templates:tag", openapi_extra=INCUBATING)
async def tag_template(templates: Templates, caller: CurrentCaller, body: TagTemplate) -> Template:
    name = tagged(body.to, "to")
    return Template(template=name, digest=await templates.tag(caller, body.template, name))


@router.post("/templates:prune", openapi_extra=INCUBATING)
async def prune_templates(
    templates: Templates,
    caller: CurrentCaller,
    unused_for: Annotated[
        Duration | None,
        Query(description="Also remove the imported images that have had no sandbox for this long."),
    ] = None,
) -> Pruned:
    """Remove the variants that have no tag, the build cache and the uploads."""
    age = timedelta(seconds=parse_duration(unused_for)) if unused_for else None
    return Pruned(images=await templates.prune(caller, age))


@router.post("/templates:store", openapi_extra=INCUBATING)
async def store_template(templates: Templates, caller: CurrentCaller, body: StoreTemplate) -> Template:
    """Copy a template to the object store, where other installations can register it by its digest."""
    return Template(template=body.template, digest=await templates.publish(caller, body.template))


@router.post("/templates:register", openapi_extra=INCUBATING)
async def register_template(templates: Templates, caller: CurrentCaller, body: RegisterTemplate) -> Template:
    """Copy a template from a bucket that the operator trusts, and name it for this organization."""
    name = tagged(body.template)
    await templates.register(caller, name, body.digest, body.bucket)
    return Template(template=name, digest=body.digest)
