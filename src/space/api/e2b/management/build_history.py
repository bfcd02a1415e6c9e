"""A template's builds as E2B has them, where a tag points at a build and not at a digest."""

from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from space.api.e2b.management import template_names
from space.api.e2b.management.responses import ENVD_VERSION
from space.api.e2b.management.routing import Json
from space.control.records.builds import BuildState
from space.control.records.callers import Caller
from space.control.services.builds import BuildService
from space.model.digests import hex_of
from space.model.ids import uuid_of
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
    requested_tags: list[str] = field(default_factory=list)
    digest: str | None = None
    manifest: Manifest | None = None
    tags: list[str] = field(default_factory=list)
    """Those that point at it now, in E2B's spelling."""

    def to_json(self) -> Json:
        shape = shape_for(self.manifest) if self.manifest else DEFAULT_SHAPE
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


async def of_template(service: BuildService, caller: Caller, name: str) -> list[E2bBuild]:
    """Returns builds newest first. After a week a build's record is gone, and its digest stands in."""
    variants, pending, builds = await service.get_history(caller, name)
    records = {
        each.id: E2bBuild(uuid_of(each.id), "waiting", each.created_at, None, each.resources, each.tags)
        for each in pending
    }
    for build in builds:
        # One that is neither announced nor named belongs to a template that has been deleted.
        if build.id in records or any(variant.digest == build.digest for variant in variants):
            record = records.setdefault(build.id, E2bBuild(uuid_of(build.id), "", build.created_at))
            record.status = STATUSES[build.state]
            record.finished_at, record.digest = build.completed_at, build.digest
    listed = sorted(records.values(), key=lambda record: record.created_at, reverse=True)
    for variant in (each for each in variants if each.is_own or each.tags):
        if not (producers := [record for record in listed if record.digest == variant.digest]):
            at = variant.created_at
            producers = [E2bBuild(UUID(hex_of(variant.digest)[:32]), "ready", at, at, digest=variant.digest)]
            listed += producers
        for producer in producers:
            producer.manifest = variant.manifest
        for tag in variant.tags:
            next((each for each in producers if tag in each.requested_tags), producers[0]).tags.append(
                template_names.translate_tag(tag)
            )
    return sorted(listed, key=lambda record: record.created_at, reverse=True)
