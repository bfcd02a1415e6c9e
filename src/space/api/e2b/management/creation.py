"""Routes that create and fork sandboxes."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Annotated

from pydantic import Field

from space.api.abandonment import Abandonment
from space.api.dependencies import (
    Builds,
    CurrentCaller,
    CurrentSettings,
    Guests,
    Idempotency,
    Lifecycle,
    Notifier,
    Operations,
    Sandboxes,
    Secrets,
    TemplateBuilder,
    VolumeFiles,
    construct,
)
from space.api.e2b.addresses import e2b_id, native_id
from space.api.e2b.errors import as_full
from space.api.e2b.management import responses, template_names
from space.api.e2b.management.network import EgressSetup, Network, Planner
from space.api.e2b.management.responses import Presenter
from space.api.e2b.management.routing import Json, management_router
from space.api.e2b.management.template_names import NameResolver, Names
from space.api.e2b.requests import E2bBody, Seconds, unsupported
from space.api.schemas.fields import Env, MemoryMib, Metadata, Vcpu, text_up_to
from space.builds.builder import Builder
from space.control.records.callers import Caller
from space.control.records.e2b import E2bEgress, E2bSettings
from space.control.records.operations import OperationRecord
from space.control.records.sandboxes import SandboxConfig, SandboxRecord
from space.control.records.secrets import SecretValue
from space.control.services.builds import BuildService
from space.control.services.sandboxes import SandboxRequest
from space.model import limits, volumes
from space.model.deadlines import Deadline
from space.model.errors import Conflict, InvalidRequest, ServiceUnavailable, SpaceError
from space.model.idle import ActivitySource, IdlePolicy
from space.model.ids import IdKind
from space.model.lifecycle import DORMANT
from space.model.shape import ResourceRequest

router = management_router()

DEFAULT_TIMEOUT_S = 300
# The SDKs give a request up after a minute.
_AWAIT_BUILD_S = 50
_AWAIT_DELETE_S = 30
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
    """Ignored: every sandbox is secure."""
    allow_internet_access: bool | None = Field(None, alias="allow_internet_access")
    network: Network = Network()
    metadata: Metadata = Field({})
    env_vars: Env = Field({})
    volume_mounts: list[E2bVolumeMount] = Field([], max_length=limits.MAX_MOUNTS)

    def parsed(self, egress: EgressSetup) -> SandboxRequest:
        if self.auto_resume.enabled and not self.auto_pause_memory:
            raise InvalidRequest("autoResume needs the memory, so it cannot go with autoPauseMemory: false")
        return SandboxRequest(
            template=self.template_id,
            resources=ResourceRequest(self.cpu_count, self.memory_mb),
            env=self.env_vars,
            metadata=self.metadata,
            network_policy=egress.policy,
            idle_policy=IdlePolicy((), (ActivitySource.ACCESS,) * self.auto_resume.enabled),
            mounts=volumes.normalize_mounts(
                [volumes.MountRequest(each.name, each.path, False) for each in self.volume_mounts]
            ),
            deadline=Deadline(self.timeout, self.auto_pause, self.paused_retention_seconds),
            e2b=E2bSettings(
                E2bEgress(self.allow_internet_access, self.network.redacted()),
                self.network.to_stored(),
                self.auto_pause_memory,
            ),
            caller_waits=True,
        )


class ForkRequest(E2bBody):
    timeout: Seconds = DEFAULT_TIMEOUT_S
    count: int = Field(1, ge=1, le=_MAX_FORKS)


@dataclass
class SandboxSetup:
    """The steps that follow both a create and a fork."""

    lifecycle: Lifecycle
    notifications: Notifier
    secrets: Secrets
    guests: Guests
    presenter: Presenter
    caller: CurrentCaller

    @asynccontextmanager
    async def deleting_on_error(self, created: list[SandboxRecord]) -> AsyncIterator[None]:
        """A caller who gets an error learns no id, and so could not delete the sandboxes."""
        try:
            yield
        except SpaceError as error:
            if not error.retryable:  # A repeat with the same key would find them.
                deletes = [await self.lifecycle.delete(self.caller, sandbox.id) for sandbox in created]
                for delete in deletes:  # Until then they hold volumes, which a corrected request needs.
                    await self.notifications.wait(delete, _AWAIT_DELETE_S)
            raise

    async def finish(self, sandbox: SandboxRecord, inline: dict[str, SecretValue]) -> Json:
        await self.secrets.store_inline(sandbox, inline, is_in_policy=True)
        await self.guests.start_sampling(sandbox.id)
        return await self.presenter.with_tokens(sandbox)


Setup = Annotated[SandboxSetup, construct(SandboxSetup)]


@router.post("/sandboxes", status_code=201)
@router.post("/v2/sandboxes", status_code=201)
async def create_sandbox(
    planner: Planner,
    names: Names,
    setup: Setup,
    sandboxes: Sandboxes,
    operations: Operations,
    volume_files: VolumeFiles,
    builds: Builds,
    secrets: Secrets,
    caller: CurrentCaller,
    builder: TemplateBuilder,
    settings: CurrentSettings,
    abandonment: Abandonment,
    body: NewSandbox,
    idempotency: Idempotency,
) -> Json:
    key, queue_ends_at = idempotency.key(body), time.monotonic() + settings.e2b_queue_timeout_s
    egress = await planner.plan(body.network, body.allow_internet_access, "first")
    try:
        request = await _with_source(names, builder, builds, caller, body.parsed(egress))
        request = replace(request, queue_timeout_s=max(0, queue_ends_at - time.monotonic()))
        operation = await volume_files.create_sandbox(caller, request, key)
    except InvalidRequest as error:
        if error.details.get("field") != "template":
            raise
        raise template_names.missing(body.template_id) from None
    operation = await abandonment.watch(key, [operation], operations.wait_succeeded(operation))
    sandbox = await sandboxes.get(caller, operation.sandbox_id)
    async with setup.deleting_on_error([sandbox]):
        await volume_files.make_world_writable(sandbox)  # First, since the delete saves a new volume's mode.
        _require_no_hidden_files(operation, request.mounts)
        await secrets.bind_own(caller, sandbox, egress.policy, egress.named_secrets)
        return await setup.finish(sandbox, egress.inline)


@router.post("/sandboxes/{sandbox_id}/fork", status_code=201)
async def fork_sandbox(
    setup: Setup,
    sandboxes: Sandboxes,
    lifecycle: Lifecycle,
    operations: Operations,
    secrets: Secrets,
    caller: CurrentCaller,
    settings: CurrentSettings,
    abandonment: Abandonment,
    sandbox_id: str,
    body: ForkRequest | None = None,
) -> list[Json]:
    body = body or ForkRequest()
    parent = await sandboxes.get(caller, native_id(IdKind.SANDBOX, sandbox_id))
    if parent.apparent_state in DORMANT:
        raise Conflict(f"sandbox {e2b_id(parent.id)} is paused; resume it before you fork it")
    if not parent.is_suspended_for_memory:
        parent.require(*responses.STATES["running"])
    _require_no_writable_volume(parent, "forked")
    deadline = replace(parent.deadline or Deadline(0, suspends=True), length_s=body.timeout)
    inline = await secrets.read_inline(parent)
    operation = await sandboxes.fork(
        caller,
        parent.id,
        body.count,
        {},
        None,
        deadline,
        needs_processes=True,
        queue_timeout_s=settings.e2b_queue_timeout_s,
    )
    try:
        await abandonment.watch(None, [operation], operations.wait_succeeded(operation))
    except SpaceError as error:  # All of them come up, or none.
        for child_id in operation.arguments.sandbox_ids:  # Those of a save that failed are still there.
            with suppress(SpaceError):
                await lifecycle.delete(caller, child_id)
        status, message = as_full(error) or (error.status, error.message)
        return [{"error": {"code": status, "message": message}}] * body.count
    children = [await sandboxes.get(caller, child_id) for child_id in operation.arguments.sandbox_ids]
    async with setup.deleting_on_error(children):
        return [{"sandbox": await setup.finish(child, inline)} for child in children]


def _require_no_writable_volume(source: SandboxConfig, how: str) -> None:
    """The native API only warns of such a copy, but E2B's responses have no place for a warning."""
    if written := [mount.name for mount in source.writable_mounts]:
        raise InvalidRequest(
            f"a sandbox that mounts volume {', '.join(written)} cannot be {how}, since the copy's writes "
            "there would never be saved; fork or snapshot a sandbox that has no volume"
        )


def _require_no_hidden_files(create: OperationRecord, mounts: Sequence[volumes.MountRequest]) -> None:
    """The native API only warns of it. A create that names volumes has no other warning."""
    if mounts and create.result and create.result.details.warning:
        raise InvalidRequest(
            "the template's start command has its working directory or an open file under "
            f"{' or '.join(mount.path for mount in mounts)}, so its writes there would never reach the "
            "volume; mount the volume elsewhere, or change the start command"
        )


async def _with_source(
    names: NameResolver, builder: Builder, builds: BuildService, caller: Caller, request: SandboxRequest
) -> SandboxRequest:
    name = request.template or ""
    if snapshot := await names.find_snapshot(name):
        if request.mounts:
            raise unsupported("volumeMounts on a sandbox that is made from a snapshot")
        _require_no_writable_volume(snapshot, "copied from its snapshot")
        if any(getattr(snapshot, field) != size for field, size in request.resources.encode().items()):
            raise unsupported("a cpuCount or memoryMB other than the snapshot's own")
        settings = replace(request.e2b or E2bSettings(), snapshot=snapshot.alias or e2b_id(snapshot.id))
        return replace(request, template=None, snapshot=snapshot.id, e2b=settings)
    template = await names.to_reference(name)
    # Before the sandbox is made, or a client that gave up would leave one behind.
    if awaited := await builder.stock_build(caller, template):
        try:
            await asyncio.wait_for(builds.wait_succeeded(caller, awaited.build_id), _AWAIT_BUILD_S)
        except TimeoutError:
            raise ServiceUnavailable(
                f"{template} is being built for its first use; `space run -t {template} -- true` waits"
            ) from None
    return replace(request, template=template)
