"""E2B's names for templates and snapshots, which are one kind of thing there."""

import re
from dataclasses import dataclass
from typing import Annotated
from uuid import UUID

from space.api.dependencies import Builds, CurrentCaller, Snapshots, Templates, construct
from space.api.e2b.addresses import find_id
from space.control.records.callers import PageRequest
from space.control.records.snapshots import SnapshotRecord
from space.model.errors import InvalidRequest, NotFound
from space.model.ids import UUID_PATTERN, IdKind
from space.model.template import Reference
from space.model.text import printable

DEFAULT_TAG = "default"


def translate_tag(tag: str) -> str:
    """Translates a tag in either direction. E2B's default is `default`, Space's is `latest`."""
    return {DEFAULT_TAG: "latest", "latest": DEFAULT_TAG}.get(tag, tag)


def split(text: str) -> tuple[str, str | None]:
    """Returns the validated name, and the tag if there is one."""
    if "@" in text:
        raise InvalidRequest("a template is named NAME or NAME:TAG")
    reference = Reference.parse(text)
    return reference.name, reference.tag if ":" in text else None


def missing(text: str) -> NotFound:
    return NotFound(f"template '{printable(text, 300)}' not found")


def snapshot_key(text: str) -> str:
    """Returns the id or the alias by which to look a snapshot up."""
    name, tag = split(text)
    return find_id(IdKind.SNAPSHOT, name) or (f"{name}:{tag}" if tag else name)


@dataclass
class NameResolver:
    templates: Templates
    snapshots: Snapshots
    builds: Builds
    caller: CurrentCaller

    async def find_snapshot(self, text: str) -> SnapshotRecord | None:
        try:
            key = snapshot_key(text if ":" in text else f"{text}:{DEFAULT_TAG}")
        except InvalidRequest:
            return None
        found = await self.snapshots.list_checkpoints(self.caller, PageRequest(1), key)
        return found[0] if found else None

    async def to_reference(self, text: str) -> str:
        """Returns the native reference for a template's name, whose tag may be the id of a build."""
        if "@" in text:
            return text
        name, tag = split(text)
        if not tag:
            return name
        if re.fullmatch(UUID_PATTERN, tag):
            try:
                digest = (await self.builds.get(self.caller, f"{IdKind.BUILD}_{tag}")).digest
            except NotFound:  # Once a build's record is gone, it is listed with its digest's start for an id.
                digest = f"sha256:{UUID(tag).hex}"
            if not digest:
                raise missing(text)
            return f"{name}@{digest}"
        reference = f"{name}:{translate_tag(tag)}"
        # A template that was built through the native API has its `latest` untranslated.
        is_native = tag == "latest" and not await self.templates.find_manifest(self.caller, reference)
        return text if is_native else reference


Names = Annotated[NameResolver, construct(NameResolver)]
