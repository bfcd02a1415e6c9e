"""Requests that make sandboxes: from a template, from a snapshot, or by a fork."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta

from space.control.db import (
    builds,
    idempotency,
    images,
    leases,
    operations,
    quotas,
    sandboxes,
    snapshots,
    templates,
    volumes,
)
from space.control.db.database import Connection, keyring_of
from space.control.plane import ControlPlane
from space.control.records.callers import Caller, IdempotencyKey
from space.control.records.e2b import E2bSettings
from space.control.records.encryption import ENV
from space.control.records.leases import OperationLease, SandboxLocation
from space.control.records.operations import OperationArguments, OperationRecord
from space.control.records.sandboxes import Metadata, NewSandboxRecord, SandboxConfig
from space.control.records.templates import ImageRequest
from space.model import limits
from space.model.deadlines import Deadline
from space.model.egress.policy import Policy
from space.model.errors import Conflict, FailedPrecondition, InvalidRequest
from space.model.idle import IdlePolicy
from space.model.ids import IdKind
from space.model.lifecycle import OperationKind, OperationState
from space.model.shape import shape_for
from space.model.template import DEFAULT_TEMPLATE, PACKAGES_PROFILE, Manifest
from space.model.tenancy import Quota, Role
from space.model.volumes import MountRequest


@dataclass(frozen=True)
class AwaitedBuild:
    """The build of a stock template or an image. Until it ends, the default template is a placeholder."""

    build_id: str
    resources: dict[str, int]


@dataclass(frozen=True)
class NewBuild:
    """The build to insert if the image must be imported. The caller then runs it."""

    id: str
    runner: int


@dataclass(frozen=True)
class SandboxRequest:
    template: str | None
    snapshot: str | None
    """One of these two, or `image`."""
    runtime: str | None
    name: str | None
    resources: dict[str, int]
    """Those fields of a Shape that the caller gave."""
    env: dict[str, str] = field(repr=False)
    metadata: Metadata
    network_policy: Policy | None
    idle_policy: IdlePolicy | None
    max_lifetime_s: float | None
    queue_timeout_s: float | None
    mounts: list[MountRequest] = field(default_factory=list)
    digest: str | None = None
    """For a build's own sandboxes: the template, which need not have a name."""
    awaited: AwaitedBuild | None = None
    deadline: Deadline | None = None
    e2b: E2bSettings | None = None
    purpose: str | None = None
    """Of one that Space makes for the caller, who could otherwise not tell what passed a quota."""
    helper_for: str | None = None
    """The id of the build or the volume that such a sandbox serves."""
    image: ImageRequest | None = None
    new_build: NewBuild | None = None
    """It goes with `image`."""


async def create(
    plane: ControlPlane,
    caller: Caller,
    request: SandboxRequest,
    count: int | None,
    key: IdempotencyKey | None,
) -> list[OperationRecord]:
    """Creates a sandbox; or, with a count, a batch of them."""
    first_id = IdKind.OPERATION.new()
    async with plane.database.transaction() as connection:
        if earlier_id := await idempotency.claim(connection, key, first_id):
            if count:
                return await operations.list_batch(connection, earlier_id)
            return [await operations.get(connection, caller, earlier_id)]
        if count and count > 1 and not all(mount.is_read_only for mount in request.mounts):
            raise InvalidRequest(
                "a volume has one writer, so a batch can only read it", field="volume_mounts"
            )
        if request.image:
            request = await _with_image(connection, caller, request)
        config, manifest = await _resolve_config(plane, connection, caller, request)
        ends_at = (
            datetime.now(UTC) + timedelta(seconds=request.max_lifetime_s) if request.max_lifetime_s else None
        )
        policy = await plane.policy_to_store(connection, request.network_policy, manifest)
        env = ENV.decrypt(keyring_of(connection), caller.organization_id, config.env) | request.env
        if policy and PACKAGES_PROFILE in policy.parse().egress.profiles:
            env = plane.mirrors.variables | env
        new = NewSandboxRecord(
            caller,
            replace(config, env=env),
            name=request.name,
            metadata=request.metadata,
            network_policy=policy,
            idle_policy=request.idle_policy,
            ends_at=ends_at,
            deadline=request.deadline,
            e2b=request.e2b,
            helper_for=request.helper_for,
        )
        arguments = OperationArguments(
            queue_timeout_s=request.queue_timeout_s,
            build_id=request.awaited.build_id if request.awaited else None,
        )
        created = []
        for number in range(count or 1):
            # A single sandbox is inserted with its lease, so that starting it needs no second commit.
            sandbox = await sandboxes.insert(
                connection, new, None if count else leases.LEASE, plane.fleet.single_node
            )
            if request.mounts:
                await volumes.set_writer(connection, sandbox)
            operation = await operations.insert(
                connection,
                IdKind.OPERATION.new() if number else first_id,
                sandbox,
                OperationKind.CREATE,
                OperationState.QUEUED if count else OperationState.RUNNING,
                arguments,
                snapshot_id=request.snapshot,
                batch_id=first_id if count else None,
            )
            created.append(OperationLease(operation, sandbox, SandboxLocation(sandbox.node, None)))
        await quotas.enforce(connection, caller.organization_id, *Quota, purpose=request.purpose)
    for lease in created:
        plane.reconciler.drive(lease.sandbox.id, None if count else lease)
    return [lease.operation for lease in created]


async def fork(
    plane: ControlPlane,
    caller: Caller,
    sandbox_id: str,
    count: int,
    metadata: Metadata,
    key: IdempotencyKey | None,
    deadline: Deadline | None = None,
    *,
    needs_processes: bool = False,
) -> OperationRecord:
    """The children get their parent's E2B options, public ports among them, only if they get a deadline."""
    fork_id = IdKind.OPERATION.new()
    async with plane.database.transaction() as connection:
        if earlier_id := await idempotency.claim(connection, key, fork_id):
            return await operations.get(connection, caller, earlier_id)
        parent = await sandboxes.get(connection, caller, sandbox_id, lock=True)
        if len(metadata := parent.metadata | metadata) > limits.MAX_METADATA_ENTRIES:
            raise InvalidRequest(
                f"metadata: with the parent's, it exceeds {limits.MAX_METADATA_ENTRIES} entries",
                field="metadata",
            )
        if any(
            pending.arguments.build_id for pending in await operations.list_unfinished(connection, parent.id)
        ):
            raise Conflict("cannot fork a sandbox that still waits for its template", state=parent.state)
        # The parent's project, since that decides which secrets its policy names.
        owner = parent.owner
        # A sandbox with a deadline has no other end, so its children need one or the default policy.
        idle = None if parent.deadline and not deadline else parent.idle_policy
        new = NewSandboxRecord(
            owner,
            parent,
            metadata=metadata,
            network_policy=parent.network_policy,
            idle_policy=idle,
            ends_at=parent.ends_at,
            snapshot_id=parent.snapshot_id,
            deadline=deadline,
            e2b=parent.e2b if deadline else None,
        )
        children = [
            await sandboxes.insert(connection, new, None, plane.fleet.single_node) for _ in range(count)
        ]
        arguments = OperationArguments(
            sandbox_ids=[child.id for child in children], needs_processes=needs_processes
        )
        operation = await operations.enqueue(
            connection, parent, OperationKind.FORK, arguments, operation_id=fork_id
        )
        for child in children:
            await operations.insert(
                connection,
                IdKind.OPERATION.new(),
                child,
                OperationKind.CREATE,
                OperationState.QUEUED,
                OperationArguments(forked_from=parent.id),
                snapshot_id=operation.snapshot_id,
                batch_id=fork_id,
            )
        await quotas.enforce(connection, caller.organization_id, *Quota)
    plane.reconciler.drive(sandbox_id)
    return operation


async def _with_image(connection: Connection, caller: Caller, request: SandboxRequest) -> SandboxRequest:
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
    if under_way := [build for build in running if build.template == reference]:
        return replace(request, awaited=AwaitedBuild(under_way[0].id, {}))
    # An import may have ended since the first look.
    if pull != "always" and (digest := await images.find_digest(connection, owner, name)):
        return replace(request, digest=digest)
    assert request.new_build
    build = await builds.insert(
        connection, owner, request.new_build.id, reference, False, request.new_build.runner
    )
    return replace(request, awaited=AwaitedBuild(build.id, {}))


async def _resolve_config(
    plane: ControlPlane, connection: Connection, caller: Caller, request: SandboxRequest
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
        manifest = await templates.get_manifest(connection, snapshot.template_digest)
        return snapshot, manifest
    runtime_info = plane.fleet.choose_runtime(request.runtime, plane.runtime_aliases)
    named = request.template or ""
    if request.digest:
        digest, manifest = request.digest, await templates.get_manifest(connection, request.digest)
    elif request.awaited:
        digest, manifest = await templates.resolve(connection, DEFAULT_TEMPLATE)
        manifest = replace(manifest, resources=request.awaited.resources)
        if request.image:
            manifest = replace(manifest, min_disk_mib=0, network_policy=None)
    else:
        digest, manifest = await templates.resolve(connection, named, caller.organization_id)
    shape = shape_for(manifest, request.resources)
    config = SandboxConfig(
        template=named,
        template_digest=digest,
        runtime=runtime_info.runtime,
        isolation=runtime_info.isolation,
        environment=runtime_info.environment,
        requested=request.resources,
        vcpu=shape.vcpu,
        memory_mib=shape.memory_mib,
        disk_mib=shape.disk_mib,
        env={},
        mounts=await volumes.lock_for_mounts(connection, caller, request.mounts),
    )
    return config, manifest
