"""Routes that make sandboxes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from space.api.context import IdempotencyHeader, Managing, RequestContext
from space.api.e2b.addresses import own_id, shown
from space.api.e2b.management import network, responses, template_names, volume_helpers
from space.api.e2b.management.network import EgressSetup, Network
from space.api.e2b.management.routing import Json, management_router, succeeded
from space.api.e2b.requests import E2bBody, Seconds, unsupported
from space.api.schemas.fields import Env, MemoryMib, Metadata, Vcpu, text_up_to
from space.control.records.e2b import E2bEgress, E2bSettings
from space.control.records.sandboxes import SandboxConfig, SandboxRecord
from space.control.services import creation
from space.control.services.creation import SandboxRequest
from space.model import limits, volumes
from space.model.deadlines import Deadline
from space.model.errors import Conflict, InvalidRequest, ServiceUnavailable, SpaceError
from space.model.idle import IdlePolicy, Source
from space.model.ids import IdKind
from space.model.lifecycle import DORMANT, OperationKind

router = management_router()

DEFAULT_TIMEOUT_S = 300
# The SDKs give a request up after a minute.
_AWAIT_BUILD_S = 50
_MAX_FORKS = 20

Retention = Annotated[int, Field(ge=3600, le=3_153_600_000)]


class AutoResume(E2bBody):
    prefix = "autoResume."

    enabled: bool = False


class E2bVolumeMount(E2bBody):
    prefix = "volumeMounts."

    name: str = Field(pattern=volumes.NAME_PATTERN)
    path: Annotated[str, text_up_to(limits.MAX_PATH_BYTES // 4)]


class NewSandbox(E2bBody):
    template_id: Annotated[str, text_up_to(512)]
    timeout: Seconds = DEFAULT_TIMEOUT_S
    cpu_count: Vcpu | None = None
    memory_mb: MemoryMib | None = None
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: AutoResume = AutoResume()
    paused_retention_seconds: Retention | None = None
    secure: bool = True
    """Every sandbox is."""
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    network: Network = Network()
    metadata: Metadata = Field({})
    env_vars: Env = Field({})
    volume_mounts: list[E2bVolumeMount] = Field([], max_length=limits.MAX_MOUNTS)

    def parsed(self, egress: EgressSetup) -> SandboxRequest:
        if self.auto_resume.enabled and not self.auto_pause_memory:
            raise InvalidRequest("autoResume needs the memory, so it cannot go with autoPauseMemory: false")
        sizes = {"vcpu": self.cpu_count, "memory_mib": self.memory_mb}
        return SandboxRequest(
            template=self.template_id,
            snapshot=None,
            runtime=None,
            name=None,
            resources={name: size for name, size in sizes.items() if size},
            env=self.env_vars,
            metadata=self.metadata,
            network_policy=egress.policy,
            idle_policy=IdlePolicy((), (Source.ACCESS,) * self.auto_resume.enabled),
            max_lifetime_s=None,
            queue_timeout_s=None,
            mounts=volumes.tidied(
                [volumes.MountRequest(each.name, each.path, False) for each in self.volume_mounts]
            ),
            deadline=Deadline(self.timeout, self.auto_pause, self.paused_retention_seconds),
            e2b=E2bSettings(
                E2bEgress(self.allow_internet_access, self.network.shown()),
                self.network.kept(),
                self.auto_pause_memory,
            ),
        )


class ForkRequest(E2bBody):
    timeout: Seconds = DEFAULT_TIMEOUT_S
    count: int = Field(1, ge=1, le=_MAX_FORKS)


@router.post("/sandboxes", status_code=201)
@router.post("/v2/sandboxes", status_code=201)
async def create_sandbox(
    context: Managing, body: NewSandbox, idempotency_key: IdempotencyHeader = None
) -> Json:
    plane, key = context.plane, context.key(idempotency_key, body)
    egress = await network.egress_of(context, body.network, body.allow_internet_access, "first")
    try:
        asked = await _with_source(context, body.parsed(egress))
        operation = await volume_helpers.create_in_their_place(plane, context.caller, asked, key)
    except InvalidRequest as error:
        if error.details.get("field") != "template":
            raise
        raise template_names.missing(body.template_id) from None
    sandbox = await context.sandbox((await succeeded(plane, operation)).sandbox_id)
    async with _deleted_if_refused(context, [sandbox]):
        await volume_helpers.share_new(plane, sandbox)
        await network.bind_secrets(context, sandbox, egress)
        return await _settled(context, sandbox, egress.values)


@router.post("/sandboxes/{sandbox_id}/fork", status_code=201)
async def fork_sandbox(context: Managing, sandbox_id: str, body: ForkRequest | None = None) -> list[Json]:
    plane, body = context.plane, body or ForkRequest()
    parent = await context.sandbox(own_id(IdKind.SANDBOX, sandbox_id))
    if parent.state in DORMANT:
        raise Conflict(f"sandbox {shown(parent.id)} is paused; resume it before you fork it")
    parent.require(*responses.STATES["running"])
    _refuse_copies(parent, "forked")
    deadline = replace(parent.deadline or Deadline(0, suspends=True), length_s=body.timeout)
    values = await network.values_of(plane, parent)
    operation = await creation.fork(
        plane, context.caller, parent.id, body.count, {}, None, deadline, needs_processes=True
    )
    try:
        await succeeded(plane, operation)
    except SpaceError as error:  # All of them come up, or none.
        for child_id in operation.arguments.sandbox_ids:  # Those of a save that failed are still there.
            with suppress(SpaceError):
                await context.lifecycle_request(child_id, None).submit(OperationKind.DELETE)
        return [{"error": {"code": error.status, "message": error.message}}] * body.count
    children = [await context.sandbox(child_id) for child_id in operation.arguments.sandbox_ids]
    async with _deleted_if_refused(context, children):
        return [{"sandbox": await _settled(context, child, values)} for child in children]


def _refuse_copies(source: SandboxConfig, how: str) -> None:
    """The native API warns of this, for which E2B's has no place."""
    if written := [mount.name for mount in source.writable_mounts]:
        raise InvalidRequest(
            f"a sandbox that mounts volume {', '.join(written)} cannot be {how}, since the copy's writes "
            "there would never be saved; fork or snapshot a sandbox that has no volume"
        )


@asynccontextmanager
async def _deleted_if_refused(context: RequestContext, made: list[SandboxRecord]) -> AsyncIterator[None]:
    """A caller who gets an error learns no id, and so could not delete them."""
    try:
        yield
    except SpaceError as error:
        if not error.retryable:  # A repeat with the same key would find them.
            for sandbox in made:
                await context.lifecycle_request(sandbox.id, None).submit(OperationKind.DELETE)
        raise


async def _with_source(context: RequestContext, asked: SandboxRequest) -> SandboxRequest:
    named = asked.template or ""
    async with context.plane.database.connection() as connection:
        snapshot = await template_names.find_snapshot(connection, context.caller, named)
    if snapshot:
        if asked.mounts:
            raise unsupported("volumeMounts on a sandbox that is made from a snapshot")
        _refuse_copies(snapshot, "copied from its snapshot")
        if any(getattr(snapshot, name) != size for name, size in asked.resources.items()):
            raise unsupported("a cpuCount or memoryMB other than the snapshot's own")
        kept = replace(asked.e2b or E2bSettings(), snapshot=snapshot.alias or shown(snapshot.id))
        return replace(asked, template=None, snapshot=snapshot.id, e2b=kept)
    template = await template_names.own_template(context, named)
    # Before the sandbox is made, or a client that gave up would leave one behind.
    if awaited := await context.builder.stock_build(context.caller, template):
        try:
            await asyncio.wait_for(
                context.builder.wait_built(context.caller, awaited.build_id), _AWAIT_BUILD_S
            )
        except TimeoutError:
            raise ServiceUnavailable(
                f"{template} is being built for its first use; `space run -t {template} -- true` waits"
            ) from None
    return replace(asked, template=template)


async def _settled(
    context: RequestContext, sandbox: SandboxRecord, values: dict[str, network.HeaderValue]
) -> Json:
    if values:
        await network.store_values(context.plane, sandbox, values)
        await context.plane.gateways.grant(sandbox)
    # Its metrics begin now. It is made, whatever its agent says to that.
    with suppress(SpaceError):
        await context.plane.fleet.agent(sandbox.id).usage()
    return await responses.opened(context, sandbox)
