"""Routes that build templates: a build is announced, its files are uploaded, and then it is started."""

import re
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from pydantic import Field

from space.api.context import FOR_MEMBERS, Managing, RequestContext
from space.api.e2b.addresses import own_id, uuid_of
from space.api.e2b.management import template_names
from space.api.e2b.management.build_history import STATUSES
from space.api.e2b.management.build_steps import Argument, Recipe, TemplateStep
from space.api.e2b.management.network import OutboundOptions, egress_of
from space.api.e2b.management.routing import Json, management_router
from space.api.e2b.requests import E2bBody, unsupported
from space.api.middleware import revocation
from space.api.schemas.fields import MemoryMib, Vcpu, text_up_to
from space.builds import stock
from space.builds.requests import BuildRequest, FromSteps
from space.control.db import build_logs, builds, pending_uploads, snapshots, templates
from space.control.plane import ControlPlane
from space.control.records.builds import BuildRecord, PendingBuild
from space.control.tenancy import tokens
from space.model import limits
from space.model.credentials import Credential
from space.model.errors import Conflict, InvalidRequest, NotFound, Unauthorized
from space.model.ids import IdKind
from space.model.images import ImageName
from space.model.template import DEFAULT_TEMPLATE, INTERPRETER_TEMPLATE, STOCK_NAMESPACE, names_template

router = management_router()
upload_router = APIRouter()

_BUILD = "/templates/{template}/builds/{build_id}"
_OURS = {"e2bdev/base": DEFAULT_TEMPLATE, "e2bdev/code-interpreter": INTERPRETER_TEMPLATE}
_MAX_STEPS = 1000
_MAX_TAGS = 100
_READY_WITHIN_S = 600

Name = Annotated[str, text_up_to(1024)]


class AnnounceBuild(E2bBody):
    name: Name | None = None
    alias: Name | None = None
    tags: list[Name] = Field([], max_length=_MAX_TAGS)
    cpu_count: Vcpu | None = None
    memory_mb: MemoryMib | None = None
    min_free_disk_mb: int | None = Field(None, alias="minFreeDiskMb", ge=0, le=limits.MAX_DISK_MIB)


class RegistryLogin(E2bBody):
    prefix = "fromImageRegistry."

    type: Name
    username: Name = ""
    password: Annotated[str, text_up_to(16_384)] = Field("", repr=False)


class StartBuild(E2bBody):
    from_image: Name | None = None
    from_template: Name | None = None
    from_image_registry: RegistryLogin | None = None
    force: bool = False
    steps: list[TemplateStep] = Field([], max_length=_MAX_STEPS)
    start_cmd: Argument | None = None
    ready_cmd: Argument | None = None


@router.post("/v3/templates", status_code=202)
async def announce_build(context: Managing, body: AnnounceBuild) -> Json:
    name, own_tag = template_names.split(body.name or body.alias or "")
    tags = list(dict.fromkeys([*filter(None, [own_tag]), *body.tags])) or [template_names.DEFAULT_TAG]
    for tag in tags:
        template_names.split(f"{name}:{tag}")
    sizes = {"vcpu": body.cpu_count, "memory_mib": body.memory_mb, "free_mib": body.min_free_disk_mb}
    resources = {what: size for what, size in sizes.items() if size}
    async with context.plane.database.connection() as connection:
        if await snapshots.list_checkpoints(connection, context.caller, id_or_alias=name, limit=1):
            raise InvalidRequest(f"{name} is a snapshot's name; delete that first")
        draft = await pending_uploads.insert_build(
            connection,
            context.caller.organization_id,
            name,
            list(map(template_names.swapped, tags)),
            resources,
        )
    known = {"templateID": name, "buildID": str(uuid_of(draft.id)), "public": False}
    return known | {"names": [name], "aliases": [name], "tags": tags}


@router.get("/templates/{template}/files/{key}", status_code=201, openapi_extra=FOR_MEMBERS)
async def announce_upload(
    context: Managing, key: Annotated[str, Path(pattern="^[A-Za-z0-9_-]{1,128}$")]
) -> Json:
    plane, owner = context.plane, context.caller.organization_id
    async with plane.database.connection() as connection:
        upload = await pending_uploads.upsert_upload(connection, owner, key)
    # Some SDKs send no key with the upload, so its URL has to open it.
    token = tokens.issue(plane, context.caller, Credential.UPLOAD_TOKEN, upload.id)
    is_present = bool(upload.digest and await plane.build_steps.has_blob(owner, upload.digest))
    is_proxied = context.request.headers.get("x-forwarded-proto") == "https"
    scheme = "https" if is_proxied else context.request.url.scheme
    return {"present": is_present, "url": f"{scheme}://{context.request.url.netloc}/template-uploads/{token}"}


@upload_router.put("/template-uploads/{token}")
async def upload_files(request: Request, token: str) -> None:
    plane: ControlPlane = request.app.state.plane
    grant = await tokens.verify(plane, Credential.UPLOAD_TOKEN, token)
    async with plane.database.connection() as connection:
        upload = await pending_uploads.find_upload(connection, grant.subject) if grant else None
    if not (grant and upload):
        raise Unauthorized("this upload's URL is not valid, or has expired")
    revocation.tie(request, grant.key_id)
    digest = await plane.build_steps.put_blob(upload.organization_id, request.stream())
    async with plane.database.connection() as connection:
        await pending_uploads.update_digest(connection, upload, digest)


@router.post(f"/v2{_BUILD}", status_code=202)
async def start_build(context: Managing, build_id: str, body: StartBuild) -> None:
    draft, build = await _find(context, build_id)
    if build or not draft:
        raise Conflict("the build has been started already")
    if bool(body.from_image) == bool(body.from_template):
        raise InvalidRequest("give exactly one of fromImage and fromTemplate")
    template = body.from_template and await template_names.own_template(context, body.from_template)
    image = body.from_image or ""
    if names_template(image, [DEFAULT_TEMPLATE]):
        template = await template_names.own_template(context, image.removeprefix(STOCK_NAMESPACE))
    template = template or _OURS.get(image.removesuffix(":latest"))
    keys = [step.files_hash for step in body.steps if step.files_hash]
    async with context.plane.database.connection() as connection:
        uploads = await pending_uploads.get_digests(connection, context.caller.organization_id, keys)
    keeps_start = bool(template and not body.start_cmd and await _has_start(context, template))
    recipe = Recipe(body.steps, uploads, not template, keeps_start)
    recipe.check()
    start = recipe.command(body.start_cmd or "true") if body.start_cmd or body.ready_cmd else []
    fresh_from = next((line for line, step in enumerate(body.steps, 1) if step.force), None)
    resources, (tag, *more_tags) = dict(draft.resources), draft.tags
    request = BuildRequest(
        template=f"{draft.name}:{tag}",
        more_tags=more_tags,
        source=FromSteps(template or image, bool(template), recipe.plan, fresh_from),
        logins=_logins(context, body),
        policy=(await egress_of(context, OutboundOptions(), None, "")).policy,
        least_free_mib=resources.pop("free_mib", 0),
        resources=resources,
        start=None if keeps_start else start,
        ready_command=recipe.command(body.ready_cmd) if body.ready_cmd else [],
        ready_timeout_s=_READY_WITHIN_S,
        uses_cache=not body.force,
    )
    await context.builder.start(context.caller, request, None, build_id=draft.id)


@router.get(f"{_BUILD}/status")
async def get_status(
    context: Managing,
    template: str,
    build_id: str,
    offset: Annotated[int, Query(alias="logsOffset", ge=0, lt=2**31)] = 0,
    limit: Annotated[int, Query(ge=1, le=limits.MAX_PAGE_SIZE)] = limits.MAX_PAGE_SIZE,
) -> Json:
    _, build = await _find(context, build_id)
    async with context.plane.database.connection() as connection:
        lines = await build_logs.list_lines(connection, build.id, offset, limit) if build else []
    # The oldest SDK stops reading at the first answer that is final.
    status = "waiting" if not build else "building" if len(lines) == limit else STATUSES[build.state]
    entries = [
        {
            "timestamp": at.isoformat(),
            "level": "info",
            "message": re.sub(r"^\[line (\d+)\]", r"[step \1]", line),
        }
        for at, line in lines
    ]
    answer = {
        "templateID": template,
        "buildID": build_id,
        "status": status,
        "logs": [],
        "logEntries": entries,
    }
    return answer | ({"reason": _reason(build.error.message)} if build and build.error else {})


async def _find(context: RequestContext, build_id: str) -> tuple[PendingBuild | None, BuildRecord | None]:
    owner, build_id = context.caller.organization_id, own_id(IdKind.BUILD, build_id)
    async with context.plane.database.connection() as connection:
        draft = await pending_uploads.find_build(connection, owner, build_id)
        try:
            return draft, await builds.get(connection, owner, build_id)
        except NotFound:
            if not draft:
                raise
    return draft, None


async def _has_start(context: RequestContext, template: str) -> bool:
    async with context.plane.database.connection() as connection:
        with suppress(InvalidRequest):
            return bool(
                (await templates.resolve(connection, template, context.caller.organization_id))[1].start
            )
    name = template.removesuffix(":latest")
    return name in stock.DESCRIPTIONS and bool(stock.request_for(name).ready_port)


def _logins(context: RequestContext, body: StartBuild) -> dict[str, tuple[str, str]]:
    if not (login := body.from_image_registry) or not body.from_image:
        return {}
    if login.type != "registry":
        raise unsupported("fromImageRegistry with a type other than registry")
    name = ImageName.parse(body.from_image, context.request.app.state.settings.default_registry)
    return {name.registry: (login.username, login.password)}


def _reason(message: str) -> Json:
    """By its step, the SDK points at the line of the user's program."""
    if not (match := re.match(r"line (\d+): ", message)):
        return {"message": message, "step": "finalize"}
    step = "base" if match[1] == "0" else match[1]
    return {"message": f"step {step}: {message[match.end() :]}", "step": step}
