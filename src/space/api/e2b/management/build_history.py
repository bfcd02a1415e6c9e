"""A template's builds as E2B has them, where a tag points at a build and not at a digest."""

from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from space.api.e2b.addresses import uuid_of
from space.api.e2b.management import template_names
from space.api.e2b.management.responses import ENVD_VERSION
from space.api.e2b.management.routing import Json
from space.control.db import builds, pending_uploads, templates
from space.control.db.database import Connection
from space.control.records.builds import BuildState
from space.model.digests import hex_of
from space.model.shape import DEFAULT_SHAPE, shape_for
from space.model.template import Manifest

STATUSES: dict[str, str] = {
    BuildState.BUILDING: "building",
    BuildState.SUCCEEDED: "ready",
    BuildState.FAILED: "error",
    BuildState.CANCELED: "error",
}


@dataclass
class E2bBuild:
    id: UUID
    status: str
    created_at: datetime
    finished_at: datetime | None = None
    resources: dict[str, int] = field(default_factory=dict)
    asked_tags: list[str] = field(default_factory=list)
    digest: str | None = None
    manifest: Manifest | None = None
    tags: list[str] = field(default_factory=list)
    """Those that point at it now, in E2B's spelling."""

    def view(self) -> Json:
        shape = shape_for(self.manifest, {}) if self.manifest else DEFAULT_SHAPE
        return {
            "buildID": str(self.id),
            "status": self.status,
            "createdAt": self.created_at.isoformat(),
            "updatedAt": (self.finished_at or self.created_at).isoformat(),
            "cpuCount": self.resources.get("vcpu", shape.vcpu),
            "memoryMB": self.resources.get("memory_mib", shape.memory_mib),
            "diskSizeMB": shape.disk_mib,
            "envdVersion": ENVD_VERSION,
            "tags": self.tags,
        } | ({"finishedAt": self.finished_at.isoformat()} if self.finished_at else {})


async def of_template(connection: Connection, owner: UUID, name: str) -> list[E2bBuild]:
    """Newest first. Builds are kept for a week; after that, a digest stands in for the one that made it."""
    variants = await templates.list_variants(connection, owner, name=name)
    records = {
        draft.id: E2bBuild(uuid_of(draft.id), "waiting", draft.created_at, None, draft.resources, draft.tags)
        for draft in await pending_uploads.list_builds(connection, owner, name)
    }
    for build in await builds.list_for_template(connection, owner, name):
        # One that is neither announced nor named belongs to a template that has been deleted.
        if build.id in records or any(variant.digest == build.digest for variant in variants):
            record = records.setdefault(build.id, E2bBuild(uuid_of(build.id), "", build.created_at))
            record.status, record.finished_at, record.digest = (
                STATUSES[build.state],
                build.completed_at,
                build.digest,
            )
    listed = sorted(records.values(), key=lambda record: record.created_at, reverse=True)
    for variant in (each for each in variants if each.is_own or each.tags):
        if not (makers := [record for record in listed if record.digest == variant.digest]):
            at = variant.created_at
            makers = [E2bBuild(UUID(hex_of(variant.digest)[:32]), "ready", at, at, digest=variant.digest)]
            listed += makers
        for maker in makers:
            maker.manifest = variant.manifest
        for tag in variant.tags:
            next((each for each in makers if tag in each.asked_tags), makers[0]).tags.append(
                template_names.swapped(tag)
            )
    return sorted(listed, key=lambda record: record.created_at, reverse=True)
