"""Container images that an organization has imported by using them.

Each is a template under the image's full name. That holds a `/`, which no other template's name can.
"""

from dataclasses import dataclass, field
from typing import Literal
from uuid import UUID

from space.control.db import templates
from space.control.db.database import Connection
from space.model.images import ImageName

Pull = Literal["missing", "always", "never"]


@dataclass(frozen=True)
class ImageRequest:
    text: str
    """As the caller wrote it."""
    name: ImageName
    pull: Pull = "missing"
    logins: dict[str, tuple[str, str]] = field(default_factory=dict, repr=False)
    """By registry. They are never stored."""


def reference_of(image: ImageName) -> str:
    """The same for all of an image's spellings. Beside a digest, a tag says nothing."""
    return templates.joined(*_name_and_tag(image))


async def digest_of(connection: Connection, organization_id: UUID, image: ImageName) -> str | None:
    """Of its template, if the organization has one."""
    query = "SELECT digest FROM template_tags WHERE (organization_id, name, tag) = ($1, $2, $3)"
    digest: str | None = await connection.fetchval(query, organization_id, *_name_and_tag(image))
    return digest


async def record(connection: Connection, organization_id: UUID, image: ImageName, digest: str) -> None:
    """What the tag stood for until now is dropped, since nothing could name it. Needs a transaction."""
    name, tag = _name_and_tag(image)
    manifest = await templates.manifest_of(connection, digest)
    await templates.require_room_for_tag(connection, organization_id, f"{name}:{tag}")
    await templates.set_tag(connection, organization_id, name, tag, digest, manifest)
    await templates.remove_untagged(connection, organization_id, name)


async def remove(connection: Connection, organization_id: UUID, image: ImageName, *, all_tags: bool) -> bool:
    """Whether there was any. Needs a transaction."""
    name, tag = _name_and_tag(image)
    removed = await connection.fetch(
        """
        DELETE FROM template_tags WHERE organization_id = $1 AND name = $2 AND (tag = $3 OR $4) RETURNING tag
        """,
        *(organization_id, name, tag, all_tags),
    )
    await templates.remove_untagged(connection, organization_id, name)
    return bool(removed)


def _name_and_tag(image: ImageName) -> tuple[str, str]:
    return f"{image.registry}/{image.repository}", image.digest or image.tag or "latest"
