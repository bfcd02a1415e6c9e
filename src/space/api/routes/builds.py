"""Routes that build templates."""

import json
from binascii import a2b_base64
from collections.abc import AsyncIterator
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, ClassVar, Literal, Self

from fastapi import Request
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from space.api.dependencies import Builds, CurrentCaller, CurrentSettings, Idempotency, TemplateBuilder
from space.api.middleware.auth import FOR_MEMBERS, management_router
from space.api.openapi import INCUBATING
from space.api.pagination import Cursor, Limit, Paging
from space.api.routes.events import LastEventId
from space.api.schemas.fields import Body, Duration, Env, Port, StringOrArgv, text_up_to
from space.api.schemas.requests import Login, Resources
from space.api.schemas.responses import Page
from space.builds.requests import BuildRequest, FromArchive, FromDockerfile, FromImage, FromSandbox
from space.control.records.builds import BuildRecord, SavedDockerfile
from space.control.records.callers import Caller
from space.control.records.templates import ImageRequest
from space.control.services.builds import BuildService
from space.dataplane.events import DESCRIPTION, HEADERS, MEDIA_TYPE
from space.guest.protocol import under_bash
from space.model import limits
from space.model.durations import parse_duration
from space.model.egress.destinations import StrictModel
from space.model.egress.policy import Policy
from space.model.environment import Digest
from space.model.errors import InvalidRequest, ServiceUnavailable
from space.model.ids import IdKind
from space.model.images import ImageName
from space.model.shape import ResourceRequest
from space.model.template import tagged

router = management_router("templates")

_BUILD = "/template-builds/{build_id}"
_SOURCES = ("dockerfile", "image", "archive", "sandbox_id")
_DOCKERFILE_FIELDS = ("context", "build_args", "build_secrets", "target", "platform")
_REREAD_EVERY_S = 0.2
_KEEP_ALIVE_AFTER_READS = 50
_MAX_TIMEOUT_S = 24 * 3600

Short = Annotated[str, text_up_to(1024)]


class BuildSecret(StrictModel):
    id: Short
    data_base64: str = Field(repr=False, examples=["aGk="])

    def data(self) -> bytes:
        try:
            data = a2b_base64("".join(self.data_base64.split()), strict_mode=True)
        except ValueError:
            raise InvalidRequest("a secret's data_base64 is not base64", field="build_secrets") from None
        if len(data) > limits.MAX_BUILD_SECRET_BYTES:
            raise InvalidRequest(
                f"a secret exceeds {limits.MAX_BUILD_SECRET_BYTES} bytes", field="build_secrets"
            )
        return data


class CreateBuild(Body):
    """It has one source: `dockerfile`, `image`, `archive` or `sandbox_id`."""

    synonyms: ClassVar = {
        "name": "template",
        "tag": "template",
        "args": "build_args",
        "secrets": "build_secrets",
        "start": "start_command",
    }
    unsupported = ("env", "user")

    template: Short = Field(description="The NAME or NAME:TAG to give it.")
    dockerfile: Annotated[str, text_up_to(limits.MIB)] | None = Field(
        None, description="The text of a Dockerfile."
    )
    context: Digest | None = Field(None, description="An upload: a tar of the files that COPY takes.")
    build_args: Env = Field({})
    target: Short | None = None
    platform: Short | None = Field(None, description="It must be the host's, such as `linux/amd64`.")
    build_secrets: list[BuildSecret] = Field(
        [],
        max_length=limits.MAX_BUILD_SECRETS,
        description="For `RUN --mount=type=secret`. They are never stored.",
    )
    image: Short | None = Field(None, description="The name of an image in a registry.")
    archive: Digest | None = Field(None, description="An upload: an image's archive, or a root's tar.")
    sandbox_id: str | None = None
    logins: list[Login] = Field([], max_length=16, description="For registries. They are never stored.")
    network_policy: Policy | None = Field(None, description="For RUN. By default, the package mirrors.")
    default_network_policy: Policy | None = Field(None, description="For the template's sandboxes.")
    resources: Resources | None = Field(None, description="For the template's sandboxes; also RUN's minimum.")
    start_command: StringOrArgv | Annotated[list[str], Field(max_length=0)] | None = Field(
        None, description="By default, ENTRYPOINT and CMD. An empty list: none. A string runs under bash."
    )
    ready_command: StringOrArgv | None = Field(None, description="Repeated until it succeeds.")
    ready_port: Port | None = None
    ready_timeout: Duration | None = Field(None, description="By default, 2 minutes.")
    runtime: Short | None = None
    no_cache: bool = False
    replace: bool = Field(True, description="If false, it is a 409 if a template or a build has the name.")
    timeout: Duration = "1h"

    def parsed(self) -> BuildRequest:
        return BuildRequest(
            template=tagged(self.template),
            source=self._source(),
            logins=_by_registry(self.logins),
            secrets={secret.id: secret.data() for secret in self.build_secrets},
            policy=self.network_policy,
            default_policy=self.default_network_policy,
            resources=ResourceRequest(**dict(self.resources or Resources())),
            start=_argv(self.start_command),
            ready_command=_argv(self.ready_command) or [],
            ready_port=self.ready_port,
            ready_timeout_s=_parse_timeout(self.ready_timeout, limits.MAX_READY_TIMEOUT_S, "ready_timeout"),
            runtime=self.runtime,
            uses_cache=not self.no_cache,
            may_replace=self.replace,
            timeout_s=_parse_timeout(self.timeout, _MAX_TIMEOUT_S, "timeout") or _MAX_TIMEOUT_S,
        )

    def saved(self) -> SavedDockerfile | None:
        given = self.model_dump(
            exclude_defaults=True, exclude={"template", "dockerfile", "no_cache", "replace"}
        )
        others = [name for name, value in given.items() if value != {}]
        return None if self.dockerfile is None else SavedDockerfile(self.dockerfile, others)

    def _source(self) -> FromDockerfile | FromImage | FromArchive | FromSandbox:
        if sum(getattr(self, name) is not None for name in _SOURCES) != 1:
            raise InvalidRequest(f"give exactly one of {', '.join(_SOURCES)}", field="body")
        if self.dockerfile is not None:
            return FromDockerfile(
                self.dockerfile, self.context, self.build_args, self.target, self.platform or ""
            )
        if stray := [name for name in _DOCKERFILE_FIELDS if getattr(self, name)]:
            raise InvalidRequest(f"{stray[0]} goes only with dockerfile", field=stray[0])
        if self.sandbox_id is not None:
            return FromSandbox(IdKind.SANDBOX.parse(self.sandbox_id, "sandbox_id"))
        return FromArchive(self.archive) if self.archive else FromImage(self.image or "")


class Build(BaseModel):
    id: str
    template: str
    state: str = Field(description="building, succeeded, failed or canceled.")
    digest: str | None
    error: dict[str, Any] | None
    created_at: datetime
    completed_at: datetime | None

    @classmethod
    def of(cls, row: BuildRecord) -> Self:
        return cls.model_validate(vars(row) | {"error": row.error and vars(row.error)})


class BuildDockerfile(BaseModel):
    text: str
    other_fields: list[str] = Field(description="The request's other fields. Their values are not kept.")


class ImportImage(Body):
    image: Short = Field(description="The name of an image in a registry.")
    pull: Literal["missing", "always"] = Field("missing", description="When to ask the registry.")
    logins: list[Login] = Field([], max_length=16, description="For registries. They are never stored.")

    def parsed(self, default_registry: str | None) -> ImageRequest:
        try:
            name = ImageName.parse(self.image, default_registry)
        except InvalidRequest as error:
            raise InvalidRequest(error.message, field="image") from None
        return ImageRequest(self.image, name, self.pull, _by_registry(self.logins))


class ImageImport(BaseModel):
    template: str = Field(description="The image's full name.")
    digest: str | None = Field(description="Set if the image has been imported already.")
    build_id: str | None = Field(description="Otherwise, the build that imports it.")
    is_shared: bool = Field(description="Whether another request started that build.")


class Upload(BaseModel):
    digest: str


@router.post(
    "/template-uploads",
    status_code=201,
    openapi_extra=INCUBATING
    | {
        "requestBody": {
            "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
        }
    },
)
async def upload_for_build(request: Request, builds: Builds, caller: CurrentCaller) -> Upload:
    """Upload a build context or an image archive. It is kept for a day after its last use."""
    return Upload(digest=await builds.upload(caller, request.stream()))


@router.post("/template-builds", status_code=202, openapi_extra=INCUBATING)
async def create_build(
    caller: CurrentCaller, builder: TemplateBuilder, body: CreateBuild, idempotency: Idempotency
) -> Build:
    """Start a build. The template gets its name after a sandbox has started from it once."""
    # Not even a password's digest is stored.
    key = idempotency.key(body.model_copy(update={"logins": [], "build_secrets": []}))
    return Build.of(await builder.start(caller, body.parsed(), key, saved=body.saved()))


@router.post("/templates:import", status_code=202, openapi_extra=INCUBATING)
async def import_image(
    caller: CurrentCaller,
    builder: TemplateBuilder,
    settings: CurrentSettings,
    body: ImportImage,
    idempotency: Idempotency,
) -> ImageImport:
    """Import an image under its own name, where a create with `image` finds it."""
    image = body.parsed(settings.default_registry)
    found = await builder.import_image(caller, image, idempotency.key(body))
    return ImageImport(template=image.reference, **vars(found))


@router.get("/template-builds", openapi_extra=INCUBATING)
async def list_builds(
    builds: Builds, caller: CurrentCaller, limit: Limit = 0, cursor: Cursor = None
) -> Page[Build]:
    """List the last week's builds, newest first."""
    paging = Paging("builds", limit, cursor)
    rows = await builds.list_page(caller.organization_id, paging)
    return paging.page(list(map(Build.of, rows)), lambda build: build.id)


@router.get(_BUILD, openapi_extra=INCUBATING)
async def get_build(builds: Builds, caller: CurrentCaller, build_id: str) -> Build:
    return Build.of(await builds.get(caller, build_id))


@router.get(f"{_BUILD}/dockerfile", openapi_extra=INCUBATING | FOR_MEMBERS)
async def get_build_dockerfile(builds: Builds, caller: CurrentCaller, build_id: str) -> BuildDockerfile:
    """Get the Dockerfile that a build was given. It is a 404 if the build had another source."""
    return BuildDockerfile(**vars(await builds.get_dockerfile(await builds.get(caller, build_id))))


@router.post(f"{_BUILD}:cancel", openapi_extra=INCUBATING)
async def cancel_build(builds: Builds, caller: CurrentCaller, build_id: str) -> Build:
    return Build.of(await builds.cancel(caller, build_id))


@router.get(
    f"{_BUILD}/logs",
    openapi_extra=INCUBATING,
    response_class=StreamingResponse,
    responses={200: DESCRIPTION},
)
async def follow_build(
    builds: Builds, caller: CurrentCaller, build_id: str, last_event_id: LastEventId = None
) -> StreamingResponse:
    """Stream a build's `log` events, from the start or after `Last-Event-ID`, and then `completed`."""
    build, after = await builds.get(caller, build_id), min(int(last_event_id or 0), 2**31 - 1)
    return StreamingResponse(_follow(builds, caller, build.id, after), headers=HEADERS, media_type=MEDIA_TYPE)


async def _follow(builds: BuildService, caller: Caller, build_id: str, after: int) -> AsyncIterator[str]:
    reads = 0
    # After an outage of the database, the client goes on from where it was.
    with builds.following(caller, build_id) as ending, suppress(ServiceUnavailable):
        while True:
            build, entries = await builds.read_log(caller, build_id, after)
            for after, text in entries:
                yield f"id: {after}\nevent: log\ndata: {json.dumps({'type': 'log', 'text': text})}\n\n"
            if entries:
                continue
            if build.completed_at:
                ended = {"type": "completed", "build": Build.of(build).model_dump(mode="json")}
                yield f"event: completed\ndata: {json.dumps(ended)}\n\n"
                return
            if not (reads := reads + 1) % _KEEP_ALIVE_AFTER_READS:
                yield ": keep-alive\n\n"
            await ending.wait(_REREAD_EVERY_S)


def _by_registry(logins: list[Login]) -> dict[str, tuple[str, str]]:
    return {login.registry.strip().lower(): (login.username, login.password) for login in logins}


def _argv(command: str | list[str] | None) -> list[str] | None:
    return under_bash(command) if isinstance(command, str) else command


def _parse_timeout(duration: str | None, max_s: int, field: str) -> float | None:
    if duration and parse_duration(duration) > max_s:
        raise InvalidRequest(f"{field} must be at most {max_s}s", field=field)
    return parse_duration(duration) if duration else None
