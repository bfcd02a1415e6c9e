"""Creates sandboxes from a template, an image, a snapshot or a fork, and reads them."""

import asyncio
import time
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from space.control import host_mounts
from space.control.db import (
    builds,
    creates,
    idempotency,
    images,
    lineage,
    operations,
    quotas,
    sandbox_names,
    sandboxes,
    snapshots,
    templates,
    volumes,
)
from space.control.db.database import Connection, keyring_of
from space.control.fleet import Fleet
from space.control.notifications import Notifications
from space.control.records.callers import Caller, IdempotencyKey
from space.control.records.e2b import E2bSettings
from space.control.records.encryption import ENV
from space.control.records.operations import NewOperation, OperationArguments, OperationRecord
from space.control.records.sandboxes import (
    Metadata,
    NewSandboxRecord,
    SandboxConfig,
    SandboxRecord,
    StoredPolicy,
)
from space.control.records.templates import ImageRequest
from space.control.services.base import Driver, Service, query
from space.control.services.egress import EgressService
from space.control.services.volumes import lock_for_mounts
from space.model import limits
from space.model.deadlines import Deadline
from space.model.egress.edits import overruled_warning
from space.model.egress.policy import Policy
from space.model.errors import Conflict, FailedPrecondition, InvalidRequest, ServiceUnavailable
from space.model.host_mounts import HostMountRequest
from space.model.idle import IdlePolicy
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind
from space.model.runtimes import RuntimeInfo
from space.model.sandbox_names import names_for
from space.model.shape import ResourceRequest, shape_for
from space.model.template import DEFAULT_TEMPLATE, PACKAGES_PROFILE, STOCK_NAMES, Manifest
from space.model.tenancy import Quota, Role
from space.model.volumes import MountRequest

# Longer than a create from a pool takes, and far shorter than any other.
_FLUSH_AFTER_S = 0.05
_RETRY_FLUSH_EVERY_S = 0.25


@dataclass(frozen=True)
class AwaitedBuild:
    """The build of a stock template or an image. Until it ends, the default template is a placeholder."""

    build_id: str
    resources: ResourceRequest = field(default_factory=ResourceRequest)


@dataclass(frozen=True)
class NewBuild:
    """The build to insert if the image must be imported. The caller then runs it."""

    id: str
    runner: int


@dataclass(frozen=True)
class SandboxRequest:
    """It names a template, a snapshot or an image."""

    template: str | None = None
    snapshot: str | None = None
    image: ImageRequest | None = None
    runtime: str | None = None
    name: str | None = None
    resources: ResourceRequest = field(default_factory=ResourceRequest)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    metadata: Metadata = field(default_factory=dict)
    network_policy: Policy | None = None
    idle_policy: IdlePolicy | None = None
    max_lifetime_s: float | None = None
    queue_timeout_s: float | None = None
    mounts: list[MountRequest] = field(default_factory=list)
    host_mounts: list[HostMountRequest] = field(default_factory=list)
    digest: str | None = None
    """For a build's own sandboxes: the template, which need not have a name."""
    awaited: AwaitedBuild | None = None
    new_build: NewBuild | None = None
    """Required with `image`."""
    deadline: Deadline | None = None
    e2b: E2bSettings | None = None
    purpose: str | None = None
    """Why Space creates this sandbox for the caller. A quota error names it."""
    helper_for: str | None = None
    """The id of the build or the volume that such a sandbox serves."""
    caller_waits: bool = False
    """The caller is going to wait for the sandbox to run, so `create` may do so for a moment."""

    @property
    def may_need_build(self) -> bool:
        """Whether it names an image or a stock template, which is built at its first use."""
        return bool(self.image) or (self.template or "").removesuffix(":latest") in STOCK_NAMES


@dataclass
class SandboxService(Service):
    _fleet: Fleet
    _reconciler: Driver
    _notifications: Notifications
    _egress: EgressService
    _runtime_aliases: dict[str, str]

    find = query(sandboxes.find)
    list_page = query(sandboxes.list_page)
    list_page_for_e2b = query(sandboxes.list_page_for_e2b)
    list_relatives = query(lineage.list_page)
    update_e2b = query(sandboxes.update_e2b)

    async def get(self, caller: Caller, sandbox_id: str) -> SandboxRecord:
        sandbox_id = parse_sandbox_id(sandbox_id)
        return await self._database.run(sandboxes.get, caller, sandbox_id)

    async def get_by_name(self, caller: Caller, name: str) -> SandboxRecord:
        """Looks only in the key's project, even for an admin, or any member could plant a name."""
        return await self._database.run(sandbox_names.get, caller.project_id, name)

    def choose_runtime(self, name: str | None) -> RuntimeInfo:
        return self._fleet.choose_runtime(name, self._runtime_aliases)

    async def create(
        self,
        caller: Caller,
        request: SandboxRequest,
        count: int | None = None,
        key: IdempotencyKey | None = None,
    ) -> list[OperationRecord]:
        """Creates a sandbox; or, with a count, a batch of them. What it returns is durable."""
        first_id = IdKind.OPERATION.new()
        async with self._database.transaction() as connection:
            # A repeat locks the key's row, which is a write. So its commit also flushes the first request's.
            if earlier_id := await idempotency.claim(connection, key, first_id):
                if count:
                    return await operations.list_batch(connection, earlier_id)
                return [await operations.get(connection, caller, earlier_id)]
            if count and count > 1 and not all(mount.is_read_only for mount in request.mounts):
                raise InvalidRequest(
                    "a volume has one writer, so a batch can only read it", field="volume_mounts"
                )
            names = names_for(request.name, count or 1)
            await sandbox_names.require_free(connection, caller.project_id, names)
            if request.image:
                request = await with_image(connection, caller, request)
            config, manifest = await self._resolve_config(connection, caller, request)
            config = await host_mounts.admitted(self._fleet, caller, config, request.host_mounts)
            lifetime_s = request.max_lifetime_s
            policy = await resolve_policy(connection, self._egress, request.network_policy, manifest)
            env = ENV.decrypt(keyring_of(connection), caller.organization_id, config.env) | request.env
            if policy and PACKAGES_PROFILE in policy.parse().egress.profiles:
                env = self._egress.mirrors.variables | env
            new = NewSandboxRecord(
                caller,
                replace(config, env=env),
                metadata=request.metadata,
                network_policy=policy,
                idle_policy=request.idle_policy,
                lifetime_ends_at=datetime.now(UTC) + timedelta(seconds=lifetime_s) if lifetime_s else None,
                deadline=request.deadline,
                e2b=request.e2b,
                helper_for=request.helper_for,
            )
            arguments = OperationArguments(
                queue_timeout_s=request.queue_timeout_s,
                build_id=request.awaited.build_id if request.awaited else None,
                warning=overruled_warning(request.network_policy) if request.network_policy else None,
            )
            # The commit that finishes a quick create then makes this one durable too.
            defers_flush = request.caller_waits and not count and not request.awaited
            created = []
            for number, name in enumerate(names):
                create = NewOperation(
                    OperationKind.CREATE,
                    arguments,
                    request.snapshot,
                    batch_id=first_id if count else None,
                    id=IdKind.OPERATION.new() if number else first_id,
                )
                # A single sandbox is inserted with its lease, so that starting it needs no second commit.
                lease = await creates.insert(
                    connection,
                    IdKind.SANDBOX.new(),
                    replace(new, name=name),
                    create,
                    self._fleet.single_node,
                    takes_lease=not count,
                    defers_flush=defers_flush,
                )
                if request.mounts:
                    await volumes.set_writer(connection, lease.sandbox)
                created.append(lease)
            await quotas.enforce(connection, caller.organization_id, *Quota, purpose=request.purpose)
        for lease in created:
            self._reconciler.drive(lease.sandbox.id, None if count else lease)
        if defers_flush:
            return [await self._wait_durable(created[0].operation)]
        return [lease.operation for lease in created]

    async def fork(
        self,
        caller: Caller,
        sandbox_id: str,
        count: int,
        metadata: Metadata,
        key: IdempotencyKey | None,
        deadline: Deadline | None = None,
        *,
        name: str | None = None,
        needs_processes: bool = False,
        queue_timeout_s: float | None = None,
    ) -> OperationRecord:
        """Children inherit the parent's E2B options, such as public ports, only if they get a deadline."""
        sandbox_id, fork_id = parse_sandbox_id(sandbox_id), IdKind.OPERATION.new()
        async with self._database.transaction() as connection:
            if earlier_id := await idempotency.claim(connection, key, fork_id):
                return await operations.get(connection, caller, earlier_id)
            parent = await sandboxes.get(connection, caller, sandbox_id, lock=True)
            if len(metadata := parent.metadata | metadata) > limits.MAX_METADATA_ENTRIES:
                raise InvalidRequest(
                    f"metadata: with the parent's, it exceeds {limits.MAX_METADATA_ENTRIES} entries",
                    field="metadata",
                )
            names = names_for(name, count)
            await sandbox_names.require_free(connection, parent.project_id, names)
            pending = await operations.list_unfinished(connection, parent.id)
            if any(each.arguments.build_id for each in pending):
                raise Conflict("cannot fork a sandbox that still waits for its template", state=parent.state)
            shape = parent.spec.shape  # The children are recorded, and counted, in this one.
            if any(size.applied_to(shape) != shape for each in pending if (size := each.arguments.size)):
                raise Conflict("cannot fork a sandbox while its size is changing", state=parent.state)
            # A sandbox with a deadline has no other end, so its children need one or the default policy.
            idle = None if parent.deadline and not deadline else parent.idle_policy
            new = NewSandboxRecord(
                parent.owner,  # Its project decides which secrets the policy names.
                parent,
                metadata=metadata,
                network_policy=parent.network_policy,
                idle_policy=idle,
                lifetime_ends_at=parent.lifetime_ends_at,
                snapshot_id=parent.snapshot_id,
                deadline=deadline,
                e2b=parent.e2b if deadline else None,
            )
            child_ids = [IdKind.SANDBOX.new() for _ in range(count)]
            arguments = OperationArguments(sandbox_ids=child_ids, needs_processes=needs_processes)
            fork = NewOperation(OperationKind.FORK, arguments, id=fork_id)
            operation = await operations.enqueue(connection, parent, fork)
            arguments = OperationArguments(queue_timeout_s=queue_timeout_s, forked_from=parent.id)
            for child_id, child_name in zip(child_ids, names, strict=True):
                create = NewOperation(
                    OperationKind.CREATE, arguments, operation.snapshot_id, batch_id=fork_id
                )
                child = replace(new, name=child_name)
                await creates.insert(connection, child_id, child, create, self._fleet.single_node)
            await quotas.enforce(connection, caller.organization_id, *Quota)
        self._reconciler.drive(sandbox_id)
        return operation

    async def _wait_durable(self, create: OperationRecord) -> OperationRecord:
        create = await self._notifications.wait(create, _FLUSH_AFTER_S)
        deadline = time.monotonic() + limits.DEFAULT_WAIT_S
        while not create.completed_at:
            try:
                is_stored = await self._database.run(creates.flush, create)
            except ServiceUnavailable:
                # It may well be on record, so a short outage must not look like a refusal.
                if time.monotonic() > deadline:
                    raise
                await asyncio.sleep(_RETRY_FLUSH_EVERY_S)
                continue
            if not is_stored:
                raise ServiceUnavailable("the database failed before it had stored the sandbox")
            break
        return create

    async def _resolve_config(
        self, connection: Connection, caller: Caller, request: SandboxRequest
    ) -> tuple[SandboxConfig, Manifest]:
        if request.snapshot:
            # The build cache is the whole organization's, like its templates.
            reader = replace(caller, role=Role.ADMIN) if request.helper_for else caller
            snapshot = await snapshots.get(connection, reader, request.snapshot)
            if snapshot.name is None:
                raise InvalidRequest(
                    "this is where a sandbox was last suspended; fork or checkpoint that sandbox",
                    field="snapshot",
                )
            return snapshot, await templates.get_manifest(connection, snapshot.template_digest)
        runtime_info = self.choose_runtime(request.runtime)
        template = request.template or ""
        if request.digest:
            digest, manifest = request.digest, await templates.get_manifest(connection, request.digest)
        elif request.awaited:
            digest, manifest = await templates.resolve(connection, DEFAULT_TEMPLATE)
            manifest = replace(manifest, resources=request.awaited.resources.encode())
            if request.image:
                manifest = replace(manifest, min_disk_mib=0, network_policy=None)
        else:
            digest, manifest = await templates.resolve(connection, template, caller.organization_id)
        shape = shape_for(manifest, request.resources)
        config = SandboxConfig(
            template=template,
            template_digest=digest,
            runtime=runtime_info.runtime,
            isolation=runtime_info.isolation,
            environment=runtime_info.environment,
            requested=request.resources,
            vcpu=shape.vcpu,
            memory_mib=shape.memory_mib,
            disk_mib=shape.disk_mib,
            env={},
            mounts=await lock_for_mounts(connection, caller, request.mounts) if request.mounts else [],
            host_mounts=[],
        )
        return config, manifest


def parse_sandbox_id(text: str) -> str:
    return IdKind.SANDBOX.parse(text, "sandbox_id")


async def resolve_policy(
    connection: Connection, egress: EgressService, requested: Policy | None, template: Manifest
) -> StoredPolicy | None:
    """A template's default policy is never refused: the gateway applies the operator's limits anyway."""
    if not requested:
        default = template.network_policy
        return StoredPolicy(Policy.model_validate(default).model_dump()) if default else None
    await egress.admit_in(connection, requested)
    return StoredPolicy(requested.model_dump())


async def with_image(connection: Connection, caller: Caller, request: SandboxRequest) -> SandboxRequest:
    """Returns the request with the image's template or import. A refused create rolls that back."""
    assert request.image
    owner, name, pull = caller.organization_id, request.image.name, request.image.pull
    reference = request.image.reference
    request = replace(request, template=reference)
    if pull != "always" and (digest := await images.find_digest(connection, owner, name)):
        return replace(request, digest=digest)
    if pull == "never":
        raise FailedPrecondition(
            f"{reference} has not been imported, and pull is never; leave pull out to import it",
            field="image",
        )
    running = await builds.lock_unfinished(connection, owner)
    if imports := [build for build in running if build.template == reference]:
        return replace(request, awaited=AwaitedBuild(imports[0].id))
    # An import may have ended since the first look.
    if pull != "always" and (digest := await images.find_digest(connection, owner, name)):
        return replace(request, digest=digest)
    assert request.new_build
    build = await builds.insert(
        connection, owner, request.new_build.id, reference, False, request.new_build.runner
    )
    return replace(request, awaited=AwaitedBuild(build.id))
