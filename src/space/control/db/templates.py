"""Which digest a template's name stands for."""

import dataclasses
from datetime import datetime
from uuid import UUID

from space.control.db import encryption
from space.control.db.database import Connection, keyring_of
from space.control.db.encryption import MANIFEST
from space.model import limits
from space.model.errors import FailedPrecondition, Forbidden, InvalidRequest, KeyMissing, NotFound
from space.model.template import STOCK_NAMES, Manifest, Reference, names_image

EVERYONE = encryption.EVERYONE
"""In place of an organization, for the host's own templates."""


# A row whose key has been lost opens again once its template is made anew. Plaintext that is there stays,
# since the host's own templates need no key.
_RENEWED_MANIFEST = """CASE WHEN jsonb_typeof(templates.manifest) = 'string'
    THEN excluded.manifest ELSE templates.manifest
END"""
_HAS_NO_TAG = """NOT EXISTS (
    SELECT FROM template_tags AS tags
    WHERE (tags.name, tags.digest, tags.organization_id) = (names.name, names.digest, names.organization_id)
)"""


@dataclasses.dataclass(frozen=True)
class VariantRecord:
    """A digest that a name has, or has had."""

    name: str
    digest: str
    manifest: Manifest
    created_at: datetime
    is_own: bool
    tags: list[str]


def joined(name: str, tag: str) -> str:
    """An image that was named by its digest has that for a tag."""
    return f"{name}@{tag}" if ":" in tag else f"{name}:{tag}"


async def register(
    connection: Connection, tags: dict[str, str], manifests: dict[str, Manifest], owner: UUID = EVERYONE
) -> None:
    for tagged, digest in sorted(tags.items()):
        parsed = Reference.parse(tagged)
        assert parsed.tag
        await set_tag(connection, owner, parsed.name, parsed.tag, digest, manifests[digest])


async def set_tag(
    connection: Connection, owner: UUID, name: str, tag: str, digest: str, manifest: Manifest
) -> None:
    await connection.execute(
        f"""
        WITH template AS (
            INSERT INTO templates (digest, manifest, min_disk_mib) VALUES ($3, $4, $6)
            ON CONFLICT (digest) DO UPDATE SET is_held = true, manifest = {_RENEWED_MANIFEST}
        ), named AS (
            INSERT INTO template_names (name, digest, organization_id) VALUES ($1, $3, $5)
            ON CONFLICT DO NOTHING
        )
        INSERT INTO template_tags (name, tag, digest, organization_id) VALUES ($1, $2, $3, $5)
        ON CONFLICT (name, tag, organization_id) DO UPDATE SET digest = excluded.digest
        """,
        name,
        tag,
        digest,
        dataclasses.asdict(manifest) if owner == EVERYONE else _encrypted(connection, manifest),
        owner,
        manifest.min_disk_mib,
    )


def _encrypted(connection: Connection, manifest: Manifest) -> str:
    return MANIFEST.encrypt(keyring_of(connection), EVERYONE, dataclasses.asdict(manifest))


def _decrypted(connection: Connection, stored: encryption.Encrypted) -> Manifest:
    if not isinstance(stored, str):
        return Manifest.decode(stored)
    return Manifest.decode(MANIFEST.decrypt(keyring_of(connection), EVERYONE, stored))


async def has_any(connection: Connection) -> bool:
    return bool(await connection.fetchval("SELECT true FROM template_tags LIMIT 1"))


async def tagged_among(connection: Connection, digests: list[str]) -> set[str]:
    query = "SELECT digest FROM template_tags WHERE digest = ANY ($1) AND organization_id = $2"
    return {row[0] for row in await connection.fetch(query, digests, EVERYONE)}


async def stored_among(connection: Connection, digests: list[str]) -> set[str]:
    query = "SELECT digest FROM templates WHERE digest = ANY ($1) AND is_stored AND is_held"
    return {row[0] for row in await connection.fetch(query, digests)}


async def mark_stored(connection: Connection, digests: list[str]) -> None:
    await connection.execute("UPDATE templates SET is_stored = true WHERE digest = ANY ($1)", digests)


async def manifest_of(connection: Connection, digest: str) -> Manifest:
    query = "SELECT manifest FROM templates WHERE digest = $1"
    return _decrypted(connection, await connection.fetchval(query, digest))


async def resolve(
    connection: Connection, text: str, organization_id: UUID = EVERYONE
) -> tuple[str, Manifest]:
    """An organization's own tag hides the host's."""
    if names_image(text):
        raise InvalidRequest(
            "a template's name has no /; to run a container image, give it as image (--image), "
            "or name it with `space template import`",
            field="template",
        )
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
            SELECT DISTINCT name || ':' || tag FROM template_tags
            WHERE organization_id = ANY ($1) AND name NOT LIKE '%/%' ORDER BY 1 LIMIT 20
            """,
            owners,
        )
        listed = ", ".join(sorted({*(row[0] for row in known), *(f"{name}:latest" for name in STOCK_NAMES)}))
        raise InvalidRequest(f"there is no template {text}; there are {listed}", field="template")
    return rows[0]["digest"], _decrypted(connection, rows[0]["manifest"])


async def hold(connection: Connection, digest: str, manifest: Manifest) -> None:
    """Keeps one that has no name for as long as the builds that are under way last."""
    await connection.execute(
        f"""
        INSERT INTO templates (digest, manifest, min_disk_mib) VALUES ($1, $2, $3)
        ON CONFLICT (digest) DO UPDATE SET is_held = true, used_at = now(), manifest = {_RENEWED_MANIFEST}
        """,
        digest,
        _encrypted(connection, manifest),
        manifest.min_disk_mib,
    )


async def require_room_for_tag(connection: Connection, organization_id: UUID, name: str) -> None:
    query = "SELECT count(*) FROM template_tags WHERE organization_id = $1 AND name || ':' || tag <> $2"
    if await connection.fetchval(query, organization_id, name) >= limits.MAX_TEMPLATE_TAGS:
        raise FailedPrecondition(f"an organization may have {limits.MAX_TEMPLATE_TAGS} tags")


async def tag(connection: Connection, organization_id: UUID, name: str, digest: str) -> None:
    await require_room_for_tag(connection, organization_id, name)
    await register(
        connection, {name: digest}, {digest: await manifest_of(connection, digest)}, organization_id
    )


async def variants(
    connection: Connection, organization_id: UUID, *, name: str | None = None, after: str = "", limit: int = 1
) -> list[VariantRecord]:
    """Of the first `limit` names, newest first within each. A tag that the organization hides is left out."""
    rows = await connection.fetch(
        """
        SELECT name, digest, manifest, min_disk_mib, names.created_at, organization_id = $1 AS is_own, ARRAY(
            SELECT tag FROM template_tags AS tags
            WHERE (tags.name, tags.digest) = (names.name, names.digest)
              AND tags.organization_id = names.organization_id
              AND (tags.organization_id = $1 OR NOT EXISTS (
                  SELECT FROM template_tags AS own
                  WHERE (own.name, own.tag, own.organization_id) = (tags.name, tags.tag, $1)
              ))
            ORDER BY tag
        ) AS tags
        FROM template_names AS names JOIN templates USING (digest)
        WHERE organization_id IN ($1, $2) AND name IN (
            SELECT DISTINCT name COLLATE "C" FROM template_names
            WHERE organization_id IN ($1, $2) AND coalesce(name = $3, true) AND name COLLATE "C" > $4
            ORDER BY 1 LIMIT $5
        )
        ORDER BY name COLLATE "C", names.created_at DESC
        """,
        *(organization_id, EVERYONE, name, after, limit),
    )
    found = []
    for row in rows:
        try:
            manifest = _decrypted(connection, row["manifest"])
        except KeyMissing:  # It is still listed, so that it can be removed.
            manifest = Manifest(1, "", "", row["min_disk_mib"])
        found.append(
            VariantRecord(row["name"], row["digest"], manifest, row["created_at"], row["is_own"], row["tags"])
        )
    return found


async def own_names(connection: Connection, organization_id: UUID, after: str, limit: int) -> list[str]:
    """Without those of images."""
    query = """
        SELECT DISTINCT name COLLATE "C" FROM template_names
        WHERE organization_id = $1 AND name COLLATE "C" > $2 AND name NOT LIKE '%/%' ORDER BY 1 LIMIT $3
    """
    return [row[0] for row in await connection.fetch(query, organization_id, after, limit)]


async def remove(connection: Connection, organization_id: UUID, text: str) -> None:
    """A tag, a digest with its tags, or with a bare name all that it has. Needs a transaction."""
    reference = Reference.parse(text)
    is_bare, is_tag = text == reference.name, text != reference.name and reference.tag
    digest = None if is_bare else (await resolve(connection, text, organization_id))[0]
    mine = "organization_id = $1 AND name = $2 AND coalesce(digest = $3, true)"
    where = (organization_id, reference.name, digest)
    untagged = await connection.fetch(
        f"DELETE FROM template_tags WHERE {mine} AND coalesce(tag = $4, true) RETURNING tag",
        *(*where, reference.tag if is_tag else None),
    )
    unnamed = await connection.fetch(
        f"DELETE FROM template_names AS names WHERE {mine} AND {_HAS_NO_TAG} RETURNING name", *where
    )
    if not untagged and not unnamed:
        if not await variants(connection, organization_id, name=reference.name):
            raise NotFound(f"there is no template {text}")
        raise Forbidden(f"{text} comes with the server, and cannot be removed")


async def remove_untagged(connection: Connection, organization_id: UUID, name: str | None = None) -> None:
    await connection.execute(
        f"""
        DELETE FROM template_names AS names
        WHERE organization_id = $1 AND coalesce(name = $2, true) AND {_HAS_NO_TAG}
        """,
        *(organization_id, name),
    )


async def take_unneeded(connection: Connection) -> str | None:
    """One whose files can go."""
    digest: str | None = await connection.fetchval(
        """
        UPDATE templates SET is_held = false WHERE digest = (
            SELECT digest FROM templates AS candidate
            WHERE is_held AND NOT EXISTS (SELECT FROM template_names WHERE digest = candidate.digest)
              AND NOT EXISTS (SELECT FROM build_cache WHERE digest = candidate.digest)
              AND NOT EXISTS (
                  SELECT FROM builds WHERE completed_at IS NULL AND created_at <= candidate.used_at
              )
              AND NOT EXISTS (SELECT FROM snapshots WHERE template_digest = candidate.digest)
              AND NOT EXISTS (
                  SELECT FROM sandboxes WHERE template_digest = candidate.digest AND state <> 'deleted'
              )
            LIMIT 1 FOR UPDATE SKIP LOCKED
        ) RETURNING digest
        """
    )
    return digest
