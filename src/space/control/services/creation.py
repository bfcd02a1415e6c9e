"""Requests that make sandboxes: from a template, from a snapshot, or by a fork."""

from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Any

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
from space.control.db.encryption import ENV
from space.control.db.images import ImageRequest
from space.control.db.leases import OperationLease, SandboxLocation
from space.control.db.operations import OperationRecord
from space.control.db.sandboxes import Lineage, Metadata, NewSandboxRecord
from space.control.plane import ControlPlane
from space.control.tenancy.callers import Caller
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
    """Of a stock template or an image. Until it ends, the default template stands in."""

    build_id: str
    resources: dict[str, int]


@dataclass(frozen=True)
class NewBuild:
    """What to record if the image must be imported. Whoever asked then runs the build."""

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
    term: Deadline | None = None
    e2b: dict[str, Any] | None = None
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
    asked: SandboxRequest,
    count: int | None,
    key: idempotency.IdempotencyKey | None,
) -> list[OperationRecord]:
    """With a count, they are a batch."""
    first_id = IdKind.OPERATION.new()
    async with plane.database.transaction() as connection:
        if earlier_id := await idempotency.earlier(connection, key, first_id):
            if count:
                return await operations.of_batch(connection, earlier_id)
            return [await operations.get(connection, caller, earlier_id)]
        if count and count > 1 and not all(mount.is_read_only for mount in asked.mounts):
            raise InvalidRequest(
                "a volume has one writer, so a batch can only read it", field="volume_mounts"
            )
        if asked.image:
            asked = await _with_image(connection, caller, asked)
        lineage, manifest = await _lineage(plane, connection, caller, asked)
        ends_at = (
            datetime.now(UTC) + timedelta(seconds=asked.max_lifetime_s) if asked.max_lifetime_s else None
        )
        policy = await plane.policy_to_store(connection, asked.network_policy, manifest)
        env = ENV.decrypt(keyring_of(connection), caller.organization_id, lineage.env) | asked.env
        if policy and PACKAGES_PROFILE in policy["egress"]["profiles"]:
            env = plane.mirrors.variables | env
        lineage = replace(lineage, env=env)
        draft = NewSandboxRecord(
            caller, lineage, asked.name, asked.metadata, policy, asked.idle_policy, ends_at
        )
        draft = replace(draft, term=asked.term, e2b=asked.e2b, helper_for=asked.helper_for)
        given = {
            "queue_timeout_s": asked.queue_timeout_s,
            "build_id": asked.awaited and asked.awaited.build_id,
        }
        arguments = {name: value for name, value in given.items() if value}
        claims = []
        for number in range(count or 1):
            # One alone is born claimed, so that the request that made it can drive it with no second commit.
            sandbox = await sandboxes.add(
                connection, draft, None if count else leases.LEASE, plane.fleet.sole_node
            )
            if asked.mounts:
                await volumes.claim(connection, sandbox)
            operation = await operations.add(
                connection,
                IdKind.OPERATION.new() if number else first_id,
                sandbox,
                OperationKind.CREATE,
                OperationState.QUEUED if count else OperationState.RUNNING,
                arguments,
                snapshot_id=asked.snapshot,
                batch_id=first_id if count else None,
            )
            claims.append(OperationLease(operation, sandbox, SandboxLocation(sandbox.node, None)))
        await quotas.enforce(connection, caller.organization_id, *Quota, purpose=asked.purpose)
    for claim in claims:
        plane.reconciler.drive(claim.sandbox.id, None if count else claim)
    return [claim.operation for claim in claims]


async def fork(
    plane: ControlPlane,
    caller: Caller,
    sandbox_id: str,
    count: int,
    metadata: Metadata,
    key: idempotency.IdempotencyKey | None,
    term: Deadline | None = None,
    *,
    needs_processes: bool = False,
) -> OperationRecord:
    """Only with a term do the children get their parent's E2B options, public ports among them."""
    fork_id = IdKind.OPERATION.new()
    async with plane.database.transaction() as connection:
        if earlier_id := await idempotency.earlier(connection, key, fork_id):
            return await operations.get(connection, caller, earlier_id)
        parent = await sandboxes.get(connection, caller, sandbox_id, lock=True)
        if len(metadata := parent.metadata | metadata) > limits.MAX_METADATA_ENTRIES:
            raise InvalidRequest(
                f"metadata: with the parent's, it exceeds {limits.MAX_METADATA_ENTRIES} entries",
                field="metadata",
            )
        if any("build_id" in ahead.arguments for ahead in await operations.unfinished(connection, parent.id)):
            raise Conflict("cannot fork a sandbox that still waits for its template", state=parent.state)
        # The parent's project, since that decides which secrets its policy names.
        owner = parent.owner
        # One with a term has no other end, so its children need that or the default policy.
        idle = None if parent.idle_policy is None or (parent.term and not term) else parent.idle
        draft = NewSandboxRecord(
            owner, parent, None, metadata, parent.network_policy, idle, parent.ends_at, parent.snapshot_id
        )
        draft = replace(draft, term=term, e2b=parent.e2b if term else None)
        children = [await sandboxes.add(connection, draft, None, plane.fleet.sole_node) for _ in range(count)]
        arguments: dict[str, Any] = {"sandbox_ids": [child.id for child in children]}
        if needs_processes:
            arguments["needs_processes"] = True
        operation = await operations.request(
            connection, parent, OperationKind.FORK, arguments, operation_id=fork_id
        )
        for child in children:
            await operations.add(
                connection,
                IdKind.OPERATION.new(),
                child,
                OperationKind.CREATE,
                OperationState.QUEUED,
                {"forked_from": parent.id},
                snapshot_id=operation.snapshot_id,
                batch_id=fork_id,
            )
        await quotas.enforce(connection, caller.organization_id, *Quota)
    plane.reconciler.drive(sandbox_id)
    return operation


async def _with_image(connection: Connection, caller: Caller, asked: SandboxRequest) -> SandboxRequest:
    """With the image's template, or its import. A create that is refused takes that back."""
    assert asked.image
    owner, name, pull = caller.organization_id, asked.image.name, asked.image.pull
    reference = images.reference_of(name)
    asked = replace(asked, template=reference)
    if pull != "always" and (digest := await images.digest_of(connection, owner, name)):
        return replace(asked, digest=digest)
    if pull == "never":
        raise FailedPrecondition(
            f"{reference} has not been imported, and pull is never; leave pull out to import it",
            field="image",
        )
    running = await builds.lock_unfinished(connection, owner)
    if under_way := [build for build in running if build.template == reference]:
        return replace(asked, awaited=AwaitedBuild(under_way[0].id, {}))
    # An import may have ended since the first look.
    if pull != "always" and (digest := await images.digest_of(connection, owner, name)):
        return replace(asked, digest=digest)
    assert asked.new_build
    build = await builds.add(connection, owner, asked.new_build.id, reference, False, asked.new_build.runner)
    return replace(asked, awaited=AwaitedBuild(build.id, {}))


async def _lineage(
    plane: ControlPlane, connection: Connection, caller: Caller, asked: SandboxRequest
) -> tuple[Lineage, Manifest]:
    if asked.snapshot:
        # The build cache is the whole organization's, like its templates.
        reader = replace(caller, role=Role.ADMIN) if asked.helper_for else caller
        snapshot = await snapshots.get(connection, reader, asked.snapshot)
        if snapshot.name is None:
            raise InvalidRequest(
                "this is where a sandbox was last suspended; fork or checkpoint that sandbox",
                field="snapshot",
            )
        manifest = await templates.manifest_of(connection, snapshot.template_digest)
        return snapshot, manifest
    offer = plane.fleet.choose(asked.runtime, plane.runtime_aliases)
    named = asked.template or ""
    if asked.digest:
        digest, manifest = asked.digest, await templates.manifest_of(connection, asked.digest)
    elif asked.awaited:
        digest, manifest = await templates.resolve(connection, DEFAULT_TEMPLATE)
        manifest = replace(manifest, resources=asked.awaited.resources)
        if asked.image:
            manifest = replace(manifest, min_disk_mib=0, network_policy=None)
    else:
        digest, manifest = await templates.resolve(connection, named, caller.organization_id)
    shape = shape_for(manifest, asked.resources)
    lineage = Lineage(
        *(named, digest, offer.runtime, offer.isolation, offer.environment),
        *(asked.resources, shape.vcpu, shape.memory_mib, shape.disk_mib, {}),
        await volumes.reserve(connection, caller, asked.mounts),
    )
    return lineage, manifest
