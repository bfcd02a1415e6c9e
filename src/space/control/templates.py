"""Which digest a template's name stands for."""

import dataclasses
from uuid import UUID

from space.control.database import Connection
from space.model.errors import InvalidRequest
from space.model.template import Manifest, Reference

EVERYONE = UUID(int=0)
"""In place of an organization, for the host's own templates."""


async def register(
    connection: Connection, tags: dict[str, str], manifests: dict[str, Manifest], owner: UUID = EVERYONE
) -> None:
    for tagged, digest in sorted(tags.items()):
        reference = Reference.parse(tagged)
        await connection.execute(
            """
            WITH template AS (
                INSERT INTO templates (digest, manifest) VALUES ($3, $4) ON CONFLICT DO NOTHING
            ), named AS (
                INSERT INTO template_names (name, digest, organization_id) VALUES ($1, $3, $5)
                ON CONFLICT DO NOTHING
            )
            INSERT INTO template_tags (name, tag, digest, organization_id) VALUES ($1, $2, $3, $5)
            ON CONFLICT (name, tag, organization_id) DO UPDATE SET digest = excluded.digest
            """,
            *(reference.name, reference.tag, digest, dataclasses.asdict(manifests[digest]), owner),
        )


async def manifest_of(connection: Connection, digest: str) -> Manifest:
    return Manifest(**await connection.fetchval("SELECT manifest FROM templates WHERE digest = $1", digest))


async def resolve(
    connection: Connection, text: str, organization_id: UUID = EVERYONE
) -> tuple[str, Manifest]:
    """An organization's own tag hides the host's."""
    reference = Reference.parse(text)
    if reference.tag:
        query = """
            SELECT digest, manifest FROM template_tags JOIN templates USING (digest)
            WHERE name = $1 AND tag = $2 AND organization_id = ANY ($3) ORDER BY organization_id DESC LIMIT 1
        """
    else:
        query = """
            SELECT DISTINCT digest, manifest FROM template_names JOIN templates USING (digest)
            WHERE name = $1 AND starts_with(digest, $2) AND organization_id = ANY ($3)
        """
    owners = [organization_id, EVERYONE]
    rows = await connection.fetch(query, reference.name, reference.tag or reference.digest_prefix, owners)
    if len(rows) > 1:
        raise InvalidRequest(f"{text} matches more than one template; give more digits", field="template")
    if not rows:
        known = await connection.fetch(
            """
            SELECT DISTINCT name || ':' || tag FROM template_tags WHERE organization_id = ANY ($1)
            ORDER BY 1 LIMIT 20
            """,
            owners,
        )
        listed = ", ".join(row[0] for row in known)
        raise InvalidRequest(f"there is no template {text}; there are {listed}", field="template")
    return rows[0]["digest"], Manifest(**rows[0]["manifest"])
