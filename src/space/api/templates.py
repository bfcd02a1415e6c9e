"""Routes that move templates between installations, by way of buckets."""

from typing import Annotated

from pydantic import BaseModel, Field

from space.api.context import Managing, management_router
from space.api.fields import Body, text_up_to
from space.api.openapi import INCUBATING
from space.control import templates
from space.model.environment import Digest
from space.model.errors import InvalidRequest
from space.model.template import Reference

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


@router.post("/templates:store", openapi_extra=INCUBATING)
async def store_template(context: Managing, body: StoreTemplate) -> Template:
    """Put a template in the object store now, and not with its first snapshot."""
    async with context.plane.database.connection() as connection:
        digest, _ = await templates.resolve(connection, body.template, context.caller.organization_id)
    await context.plane.substrate.store_template(digest)
    return Template(template=body.template, digest=digest)


@router.post("/templates:register", openapi_extra=INCUBATING)
async def register_template(context: Managing, body: RegisterTemplate) -> Template:
    """Copy a template from a bucket that the operator trusts, and name it for this organization."""
    if not (reference := Reference.parse(body.template)).tag:
        raise InvalidRequest("template must be NAME or NAME:TAG", field="template")
    manifest = await context.plane.substrate.import_template(body.digest, body.bucket)
    tagged = f"{reference.name}:{reference.tag}"
    async with context.plane.database.transaction() as connection:
        await templates.register(
            connection, {tagged: body.digest}, {body.digest: manifest}, context.caller.organization_id
        )
    return Template(template=tagged, digest=body.digest)
