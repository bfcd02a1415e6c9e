"""Which digest a template's name stands for."""

import dataclasses

from space.control.database import Connection
from space.model.errors import InvalidRequest
from space.model.template import Manifest, Reference


async def register(connection: Connection, tags: dict[str, str], manifests: dict[str, Manifest]) -> None:
    for tagged, digest in sorted(tags.items()):
        reference = Reference.parse(tagged)
        await connection.execute(
            """
            WITH template AS (
                INSERT INTO templates (digest, manifest) VALUES ($3, $4) ON CONFLICT DO NOTHING
            ), named AS (
                INSERT INTO template_names (name, digest) VALUES ($1, $3) ON CONFLICT DO NOTHING
            )
            INSERT INTO template_tags (name, tag, digest) VALUES ($1, $2, $3)
            ON CONFLICT (name, tag) DO UPDATE SET digest = excluded.digest
            """,
            *(reference.name, reference.tag, digest, dataclasses.asdict(manifests[digest])),
        )


async def manifest_of(connection: Connection, digest: str) -> Manifest:
    return Manifest(**await connection.fetchval("SELECT manifest FROM templates WHERE digest = $1", digest))


async def resolve(connection: Connection, text: str) -> tuple[str, Manifest]:
    reference = Reference.parse(text)
    if reference.tag:
        query = """
            SELECT digest, manifest FROM template_tags JOIN templates USING (digest)
            WHERE name = $1 AND tag = $2
        """
    else:
        query = """
            SELECT digest, manifest FROM template_names JOIN templates USING (digest)
            WHERE name = $1 AND starts_with(digest, $2)
        """
    rows = await connection.fetch(query, reference.name, reference.tag or reference.digest_prefix)
    if len(rows) > 1:
        raise InvalidRequest(f"{text} matches more than one template; give more digits", field="template")
    if not rows:
        known = await connection.fetch("SELECT name || ':' || tag FROM template_tags ORDER BY 1 LIMIT 20")
        listed = ", ".join(row[0] for row in known)
        raise InvalidRequest(f"there is no template {text}; there are {listed}", field="template")
    return rows[0]["digest"], Manifest(**rows[0]["manifest"])
