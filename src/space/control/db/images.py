"""Queries for the container images that an organization has imported as templates by using them."""

from datetime import timedelta
from uuid import UUID

from space.control.db import sql, templates
from space.control.db.database import Connection
from space.control.records.templates import format_reference, image_name_and_tag
from space.model.images import ImageName


async def find_digest(connection: Connection, organization_id: UUID, image: ImageName) -> str | None:
    """Returns the digest of the image's template, if the organization has imported the image."""
    name, tag = image_name_and_tag(image)
    query = "SELECT digest FROM template_tags WHERE (organization_id, name, tag) = ($owner, $name, $tag)"
    digest: str | None = await sql.fetch_value(connection, query, owner=organization_id, name=name, tag=tag)
    return digest


async def upsert(connection: Connection, organization_id: UUID, image: ImageName, digest: str) -> None:
    """Drops what the tag stood for until now, since nothing could name that. Needs a transaction."""
    name, tag = image_name_and_tag(image)
    manifest = await templates.get_manifest(connection, digest)
    await templates.require_room_for_tag(connection, organization_id, f"{name}:{tag}")
    await templates.upsert_tag(connection, organization_id, name, tag, digest, manifest)
    await templates.delete_untagged(connection, organization_id, name)


async def mark_used(connection: Connection, organization_id: UUID, image: ImageName) -> None:
    name, tag = image_name_and_tag(image)
    query = """
        UPDATE template_names SET used_at = now() WHERE (organization_id, name, digest) = (
            SELECT organization_id, name, digest FROM template_tags
            WHERE (organization_id, name, tag) = ($owner, $name, $tag)
        )
    """
    await sql.execute(connection, query, owner=organization_id, name=name, tag=tag)


async def untag_unused(connection: Connection, organization_id: UUID, unused_for: timedelta) -> list[str]:
    """Returns the references of the images that no sandbox has used for that long."""
    query = f"""
        DELETE FROM template_tags AS tags USING template_names AS names
        WHERE (tags.name, tags.digest, tags.organization_id) = (names.name, names.digest, $owner)
          AND names.organization_id = $owner AND names.name LIKE '%/%'
          AND {templates.LAST_USED_AT} < now() - $unused_for::interval
        RETURNING tags.name, tags.tag
    """
    rows = await sql.fetch_rows(connection, query, owner=organization_id, unused_for=unused_for)
    return sorted(format_reference(row["name"], row["tag"]) for row in rows)


async def delete(connection: Connection, organization_id: UUID, image: ImageName, *, all_tags: bool) -> bool:
    """Returns whether there was anything to delete. Needs a transaction."""
    name, tag = image_name_and_tag(image)
    query = """
        DELETE FROM template_tags WHERE organization_id = $owner AND name = $name
        AND (tag = $tag OR $all_tags)
        RETURNING tag
    """
    deleted = await sql.fetch_column(
        connection, query, owner=organization_id, name=name, tag=tag, all_tags=all_tags
    )
    await templates.delete_untagged(connection, organization_id, name)
    return bool(deleted)
