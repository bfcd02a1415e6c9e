"""E2B's names for templates and snapshots, which are one kind of thing there."""

import re
from contextlib import suppress

from space.api.context import RequestContext
from space.api.e2b.addresses import find_id
from space.control.db import builds, snapshots, templates
from space.control.db.database import Connection
from space.control.records.callers import Caller
from space.control.records.snapshots import SnapshotRecord
from space.model.errors import InvalidRequest, NotFound
from space.model.ids import UUID_PATTERN, IdKind
from space.model.template import Reference
from space.model.text import printable

DEFAULT_TAG = "default"


def swapped(tag: str) -> str:
    """Its spelling on the other side. Each has its word for the default, and lets users take the other."""
    return {DEFAULT_TAG: "latest", "latest": DEFAULT_TAG}.get(tag, tag)


def split(text: str) -> tuple[str, str | None]:
    """A valid name, and the tag if it has one."""
    if "@" in text:
        raise InvalidRequest("a template is named NAME or NAME:TAG")
    reference = Reference.parse(text)
    return reference.name, reference.tag if ":" in text else None


def missing(text: str) -> NotFound:
    return NotFound(f"template '{printable(text, 300)}' not found")


def snapshot_key(text: str) -> str:
    """What `snapshots.list_checkpoints` finds it by."""
    name, tag = split(text)
    return find_id(IdKind.SNAPSHOT, name) or (f"{name}:{tag}" if tag else name)


async def find_snapshot(connection: Connection, caller: Caller, text: str) -> SnapshotRecord | None:
    with suppress(InvalidRequest):
        key = snapshot_key(text if ":" in text else f"{text}:{DEFAULT_TAG}")
        return next(
            iter(await snapshots.list_checkpoints(connection, caller, id_or_alias=key, limit=1)), None
        )
    return None


async def own_template(context: RequestContext, text: str) -> str:
    """Space's reference for it. A tag may also be the id of a build."""
    if "@" in text:
        return text
    name, tag = split(text)
    if not tag:
        return name
    owner = context.caller.organization_id
    async with context.plane.database.connection() as connection:
        if re.fullmatch(UUID_PATTERN, tag):
            if not (digest := (await builds.get(connection, owner, f"{IdKind.BUILD}_{tag.lower()}")).digest):
                raise missing(text)
            return f"{name}@{digest}"
        try:
            await templates.resolve(connection, own := f"{name}:{swapped(tag)}", owner)
        except InvalidRequest:
            return text if tag == "latest" else own  # For one that was not built through this edge.
    return own
