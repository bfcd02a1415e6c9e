"""Routes that build templates: a build is announced, its files are uploaded, and then it is started."""

import re
from typing import Annotated

from fastapi import APIRouter, Path, Query, Request
from pydantic import Field

from space.api.dependencies import (
    Builds,
    CurrentCaller,
    CurrentSettings,
    Egress,
    TemplateBuilder,
    Templates,
    Tokens,
)
from space.api.e2b.addresses import native_id
from space.api.e2b.management import template_names
from space.api.e2b.management.build_history import STATUSES
from space.api.e2b.management.build_steps import Argument, Recipe, TemplateStep
from space.api.e2b.management.network import EgressSetup, OutboundOptions
from space.api.e2b.management.routing import Json, management_router
from space.api.e2b.management.template_names import Names
from space.api.e2b.requests import E2bBody, unsupported
from space.api.middleware import revocation
from space.api.middleware.auth import FOR_MEMBERS
from space.api.schemas.fields import MemoryMib, Vcpu, text_up_to
from space.builds import stock
from space.builds.requests import BuildRequest, FromSteps
from space.control.records.builds import BuildRecord, PendingBuild
from space.control.records.callers import Caller
from space.control.services.builds import BuildService
from space.control.services.templates import TemplateService
from space.model import limits
from space.model.credentials import Credential
from space.model.errors import Conflict, InvalidRequest, NotFound, Unauthorized
from space.model.ids import IdKind, uuid_of
from space.model.images import ImageName
from space.model.shape import ResourceRequest
from space.model.template import DEFAULT_TEMPLATE, INTERPRETER_TEMPLATE, STOCK_NAMESPACE, names_template

router = management_router()
upload_router = APIRouter()

_BUILD = "/templates/{template}/builds/{build_id}"
_TEMPLATES_FOR_IMAGES = {"e2bdev/base": DEFAULT_TEMPLATE, "e2bdev/code-interpreter": INTERPRETER_TEMPLATE}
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
async def announce_build(builds: Builds, caller: CurrentCaller, body: AnnounceBuild) -> Json:
    name, own_tag = template_names.split(body.name or body.alias or "")
    tags = list(dict.fromkeys([*filter(None, [own_tag]), *body.tags])) or [template_names.DEFAULT_TAG]
    for tag in tags:
        template_names.split(f"{name}:{tag}")
    sizes = {"vcpu": body.cpu_count, "memory_mib": body.memory_mb, "free_mib": body.min_free_disk_mb}
    resources = {what: size for what, size in sizes.items() if size}
    pending = await builds.announce(caller, name, list(map(template_names.translate_tag, tags)), resources)
    fields = {"templateID": name, "buildID": str(uuid_of(pending.id)), "public": False}
    return fields | {"names": [name], "aliases": [name], "tags": tags}


@router.get("/templates/{template}/files/{key}", status_code=201, openapi_extra=FOR_MEMBERS)
async def announce_upload(
    request: Request,
    builds: Builds,
    tokens: Tokens,
    caller: CurrentCaller,
    key: Annotated[str, Path(pattern="^[A-Za-z0-9_-]{1,128}$")],
) -> Json:
    upload, is_present = await builds.announce_upload(caller, key)
    # Some SDKs send no API key with the upload, so its URL has to authorize it.
    token = tokens.issue(caller, Credential.UPLOAD_TOKEN, upload.id)
    scheme = "https" if request.headers.get("x-forwarded-proto") == "https" else request.url.scheme
    return {"present": is_present, "url": f"{scheme}://{request.url.netloc}/template-uploads/{token}"}


@upload_router.put("/template-uploads/{token}")
async def upload_files(request: Request, builds: Builds, tokens: Tokens, token: str) -> None:
    claims = await tokens.verify(Credential.UPLOAD_TOKEN, token)
    if not claims or not (upload := await builds.find_upload(claims.subject)):
        raise Unauthorized("this upload's URL is not valid, or has expired")
    revocation.bind_to_key(request, claims.key_id)
    await builds.upload_announced(upload, request.stream())


@router.post(f"/v2{_BUILD}", status_code=202)
async def start_build(
    names: Names,
    templates: Templates,
    builds: Builds,
    egress: Egress,
    caller: CurrentCaller,
    settings: CurrentSettings,
    builder: TemplateBuilder,
    build_id: str,
    body: StartBuild,
) -> None:
    pending, build = await _find(builds, caller, build_id)
    if build or not pending:
        raise Conflict("the build has been started already")
    if bool(body.from_image) == bool(body.from_template):
        raise InvalidRequest("give exactly one of fromImage and fromTemplate")
    template = body.from_template and await names.to_reference(body.from_template)
    image = body.from_image or ""
    if names_template(image, [DEFAULT_TEMPLATE]):
        template = await names.to_reference(image.removeprefix(STOCK_NAMESPACE))
    template = template or _TEMPLATES_FOR_IMAGES.get(image.removesuffix(":latest"))
    keys = [step.files_hash for step in body.steps if step.files_hash]
    uploads = await builds.get_upload_digests(caller.organization_id, keys)
    keeps_start = bool(template and not body.start_cmd and await _has_start(templates, caller, template))
    recipe = Recipe(body.steps, uploads, not template, keeps_start)
    recipe.check()
    start = recipe.command(body.start_cmd or "true") if body.start_cmd or body.ready_cmd else []
    fresh_from = next((line for line, step in enumerate(body.steps, 1) if step.force), None)
    resources, (tag, *more_tags) = dict(pending.resources), pending.tags
    build_request = BuildRequest(
        template=f"{pending.name}:{tag}",
        more_tags=more_tags,
        source=FromSteps(template or image, bool(template), recipe.plan, fresh_from),
        logins=_logins(body, settings.default_registry),
        policy=EgressSetup.of(OutboundOptions(), None, egress.limits, "", set()).policy,
        least_free_mib=resources.pop("free_mib", 0),
        resources=ResourceRequest(**resources),
        start=None if keeps_start else start,
        ready_command=recipe.command(body.ready_cmd) if body.ready_cmd else [],
        ready_timeout_s=_READY_WITHIN_S,
        uses_cache=not body.force,
    )
    await builder.start(caller, build_request, None, build_id=pending.id)


@router.get(f"{_BUILD}/status")
async def get_status(
    builds: Builds,
    caller: CurrentCaller,
    template: str,
    build_id: str,
    offset: Annotated[int, Query(alias="logsOffset", ge=0, lt=2**31)] = 0,
    limit: Annotated[int, Query(ge=1, le=limits.MAX_PAGE_SIZE)] = limits.MAX_PAGE_SIZE,
) -> Json:
    _, build = await _find(builds, caller, build_id)
    lines = await builds.list_log_lines(build.id, offset, limit) if build else []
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
    response = {
        "templateID": template,
        "buildID": build_id,
        "status": status,
        "logs": [],
        "logEntries": entries,
    }
    return response | ({"reason": _reason(build.error.message)} if build and build.error else {})


async def _find(
    builds: BuildService, caller: Caller, build_id: str
) -> tuple[PendingBuild | None, BuildRecord | None]:
    build_id = native_id(IdKind.BUILD, build_id)
    pending = await builds.find_pending(caller.organization_id, build_id)
    try:
        return pending, await builds.get(caller, build_id)
    except NotFound:
        if not pending:
            raise
    return pending, None


async def _has_start(templates: TemplateService, caller: Caller, template: str) -> bool:
    if manifest := await templates.find_manifest(caller, template):
        return bool(manifest.start)
    name = template.removesuffix(":latest")
    return name in stock.DESCRIPTIONS and bool(stock.request_for(name).ready_port)


def _logins(body: StartBuild, default_registry: str | None) -> dict[str, tuple[str, str]]:
    if not (login := body.from_image_registry) or not body.from_image:
        return {}
    if login.type != "registry":
        raise unsupported("fromImageRegistry with a type other than registry")
    name = ImageName.parse(body.from_image, default_registry)
    return {name.registry: (login.username, login.password)}


def _reason(message: str) -> Json:
    """Returns a failure with its step, by which the SDK points at a line of the user's program."""
    if not (match := re.match(r"line (\d+): ", message)):
        return {"message": message, "step": "finalize"}
    step = "base" if match[1] == "0" else match[1]
    return {"message": f"step {step}: {message[match.end() :]}", "step": step}
