"""Queries for templates, and for the names and tags that point to them."""

from dataclasses import asdict
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection, keyring_of
from space.control.records.encryption import EVERYONE, MANIFEST, Encrypted
from space.control.records.templates import VariantRecord
from space.model import limits
from space.model.errors import Conflict, FailedPrecondition, Forbidden, InvalidRequest, KeyMissing, NotFound
from space.model.sandbox_names import NAME_TAKEN
from space.model.template import STOCK_NAMES, Manifest, Reference, names_image

# A row whose key has been lost becomes readable again when its template is rebuilt. Plaintext is never
# replaced, since the host's own templates need no key.
_RENEWED_MANIFEST = """CASE WHEN jsonb_typeof(templates.manifest) = 'string'
    THEN excluded.manifest ELSE templates.manifest
END"""
_HAS_NO_TAG = """NOT EXISTS (
    SELECT FROM template_tags AS tags
    WHERE (tags.name, tags.digest, tags.organization_id) = (names.name, names.digest, names.organization_id)
)"""
LAST_USED_AT = """CASE WHEN names.digest IN (
    SELECT template_digest FROM sandboxes WHERE organization_id = $owner AND state <> 'deleted'
) THEN now() ELSE names.used_at END"""
_BY_TAG = """
    SELECT digest, manifest FROM template_tags JOIN templates USING (digest)
    WHERE name = $name AND tag = $tag AND organization_id = ANY ($owners)
    ORDER BY organization_id DESC LIMIT 1
"""
_BY_DIGEST = """
    SELECT DISTINCT digest, manifest FROM template_names JOIN templates USING (digest)
    WHERE name = $name AND starts_with(digest, $prefix) AND organization_id = ANY ($owners)
"""


async def register(
    connection: Connection, tags: dict[str, str], manifests: dict[str, Manifest], owner: UUID = EVERYONE
) -> None:
    """`tags` maps each `NAME:TAG` to a digest, and `manifests` each digest to its manifest."""
    for text, digest in sorted(tags.items()):
        reference = Reference.parse(text)
        assert reference.tag
        await upsert_tag(connection, owner, reference.name, reference.tag, digest, manifests[digest])


async def upsert_tag(
    connection: Connection,
    owner: UUID,
    name: str,
    tag: str,
    digest: str,
    manifest: Manifest,
    *,
    may_replace: bool = True,
) -> None:
    """Without `may_replace` it needs a transaction, to undo the other rows if the tag exists."""
    is_written = await sql.fetch_bool(
        connection,
        f"""
        WITH template AS (
            INSERT INTO templates (digest, manifest, min_disk_mib) VALUES ($digest, $manifest, $min_disk_mib)
            ON CONFLICT (digest) DO UPDATE SET is_held = true, manifest = {_RENEWED_MANIFEST}
        ), named AS (
            INSERT INTO template_names (name, digest, organization_id) VALUES ($name, $digest, $owner)
            ON CONFLICT (name, digest, organization_id) DO UPDATE SET used_at = now()
        )
        INSERT INTO template_tags (name, tag, digest, organization_id) VALUES ($name, $tag, $digest, $owner)
        ON CONFLICT (name, tag, organization_id) DO UPDATE SET digest = excluded.digest
        WHERE $may_replace::boolean RETURNING true
        """,
        name=name,
        tag=tag,
        digest=digest,
        owner=owner,
        manifest=manifest if owner == EVERYONE else _encrypt(connection, manifest),
        min_disk_mib=manifest.min_disk_mib,
        may_replace=may_replace,
    )
    if not is_written:
        raise Conflict(f"there is already a template {name}:{tag}", field="template", reason=NAME_TAKEN)


async def upsert_unnamed(connection: Connection, digest: str, manifest: Manifest) -> None:
    """Keeps a template that has no name until the builds that are now running have ended."""
    query = f"""
        INSERT INTO templates (digest, manifest, min_disk_mib) VALUES ($digest, $manifest, $min_disk_mib)
        ON CONFLICT (digest) DO UPDATE SET is_held = true, used_at = now(), manifest = {_RENEWED_MANIFEST}
    """
    encrypted = _encrypt(connection, manifest)
    await sql.execute(
        connection, query, digest=digest, manifest=encrypted, min_disk_mib=manifest.min_disk_mib
    )


async def add_tag(
    connection: Connection, organization_id: UUID, name: str, digest: str, *, may_replace: bool = True
) -> None:
    """Points the organization's `NAME:TAG` to a template that is stored already."""
    await require_room_for_tag(connection, organization_id, name)
    reference, manifest = Reference.parse(name), await get_manifest(connection, digest)
    assert reference.tag
    await upsert_tag(
        connection, organization_id, reference.name, reference.tag, digest, manifest, may_replace=may_replace
    )


async def require_room_for_tag(connection: Connection, organization_id: UUID, name: str) -> None:
    query = (
        "SELECT count(*) FROM template_tags WHERE organization_id = $owner AND name || ':' || tag <> $name"
    )
    if await sql.fetch_int(connection, query, owner=organization_id, name=name) >= limits.MAX_TEMPLATE_TAGS:
        raise FailedPrecondition(f"an organization may have {limits.MAX_TEMPLATE_TAGS} tags")


async def has_any(connection: Connection) -> bool:
    return await sql.fetch_bool(connection, "SELECT true FROM template_tags LIMIT 1")


async def filter_shared(connection: Connection, digests: list[str]) -> set[str]:
    """Returns those of the digests that have a tag which all organizations share."""
    query = "SELECT digest FROM template_tags WHERE digest = ANY ($digests) AND organization_id = $owner"
    return set(await sql.fetch_column(connection, query, digests=digests, owner=EVERYONE))


async def filter_stored(connection: Connection, digests: list[str]) -> set[str]:
    """Returns those of the digests that every node can fetch from the object store."""
    query = "SELECT digest FROM templates WHERE digest = ANY ($digests) AND is_stored AND is_held"
    return set(await sql.fetch_column(connection, query, digests=digests))


async def mark_stored(connection: Connection, digests: list[str]) -> None:
    query = "UPDATE templates SET is_stored = true WHERE digest = ANY ($digests)"
    await sql.execute(connection, query, digests=digests)


async def mark_has_files(connection: Connection, digest: str) -> None:
    """If nothing needs the template, the garbage collector then removes its files once more."""
    await sql.execute(connection, "UPDATE templates SET is_held = true WHERE digest = $digest", digest=digest)


async def get_manifest(connection: Connection, digest: str) -> Manifest:
    query = "SELECT manifest FROM templates WHERE digest = $digest"
    return _decrypt(connection, await sql.fetch_value(connection, query, digest=digest))


async def resolve(
    connection: Connection, text: str, organization_id: UUID = EVERYONE
) -> tuple[str, Manifest]:
    """Returns the digest and manifest for a reference. An organization's own tag hides the host's."""
    if names_image(text):
        raise InvalidRequest(
            "a template's name has no /; to run a container image, give it as image (--image), "
            "or name it with `space template import`",
            field="template",
        )
    reference, owners = Reference.parse(text), [organization_id, EVERYONE]
    query = _BY_TAG if reference.tag else _BY_DIGEST
    rows = await sql.fetch_rows(
        connection,
        query,
        name=reference.name,
        tag=reference.tag,
        prefix=reference.digest_prefix,
        owners=owners,
    )
    if len(rows) > 1:
        raise InvalidRequest(f"{text} matches more than one template; give more digits", field="template")
    if not rows:
        query = """
            SELECT DISTINCT name || ':' || tag FROM template_tags
            WHERE organization_id = ANY ($owners) AND name NOT LIKE '%/%' ORDER BY 1 LIMIT 20
        """
        known = await sql.fetch_column(connection, query, owners=owners)
        listed = ", ".join(sorted({*known, *(f"{name}:latest" for name in STOCK_NAMES)}))
        raise InvalidRequest(f"there is no template {text}; there are {listed}", field="template")
    return rows[0]["digest"], _decrypt(connection, rows[0]["manifest"])


async def list_variants(
    connection: Connection, organization_id: UUID, *, name: str | None = None, after: str = "", limit: int = 1
) -> list[VariantRecord]:
    """Returns the variants of the first `limit` names, newest first within each, without hidden tags."""
    query = f"""
        SELECT name, digest, manifest, min_disk_mib, names.created_at, organization_id = $owner
        AS is_own, ARRAY(
            SELECT tag FROM template_tags AS tags
            WHERE (tags.name, tags.digest) = (names.name, names.digest)
              AND tags.organization_id = names.organization_id
              AND (tags.organization_id = $owner OR NOT EXISTS (
                  SELECT FROM template_tags AS own
                  WHERE (own.name, own.tag, own.organization_id) = (tags.name, tags.tag, $owner)
              ))
            ORDER BY tag
        ) AS tags, CASE WHEN organization_id = $owner THEN {LAST_USED_AT} END AS last_used_at
        FROM template_names AS names JOIN templates USING (digest)
        WHERE organization_id IN ($owner, $everyone) AND name IN (
            SELECT DISTINCT name COLLATE "C" FROM template_names
            WHERE organization_id IN ($owner, $everyone) AND coalesce(name = $name, true)
              AND name COLLATE "C" > $after
            ORDER BY 1 LIMIT $limit
        )
        ORDER BY name COLLATE "C", names.created_at DESC
    """
    variants = []
    for row in await sql.fetch_rows(
        connection, query, owner=organization_id, everyone=EVERYONE, name=name, after=after, limit=limit
    ):
        try:
            manifest = _decrypt(connection, row["manifest"])
        except KeyMissing:  # It is still listed, so that it can be deleted.
            manifest = Manifest(1, "", "", row["min_disk_mib"])
        variants.append(
            VariantRecord(
                row["name"],
                row["digest"],
                manifest,
                row["created_at"],
                row["is_own"],
                row["tags"],
                row["last_used_at"],
            )
        )
    return variants


async def list_own_names(connection: Connection, organization_id: UUID, after: str, limit: int) -> list[str]:
    """Leaves out imported images."""
    query = """
        SELECT DISTINCT name COLLATE "C" FROM template_names
        WHERE organization_id = $owner AND name COLLATE "C" > $after AND name NOT LIKE '%/%'
        ORDER BY 1 LIMIT $limit
    """
    return await sql.fetch_column(connection, query, owner=organization_id, after=after, limit=limit)


async def list_users(connection: Connection, digest: str) -> list[UUID]:
    """Returns the organizations that use the template in any way."""
    query = """
        SELECT organization_id FROM template_names WHERE digest = $digest
        UNION SELECT organization_id FROM build_cache WHERE digest = $digest
        UNION SELECT organization_id FROM builds WHERE digest = $digest
        UNION SELECT organization_id FROM snapshots WHERE template_digest = $digest
        UNION SELECT organization_id FROM sandboxes WHERE template_digest = $digest AND state <> 'deleted'
    """
    return await sql.fetch_column(connection, query, digest=digest)


async def delete(connection: Connection, organization_id: UUID, text: str) -> None:
    """Deletes a tag, a digest with its tags, or everything under a bare name. Needs a transaction."""
    reference = Reference.parse(text)
    name, is_bare = reference.name, text == reference.name
    digest = None if is_bare else (await resolve(connection, text, organization_id))[0]
    tag = None if is_bare else reference.tag
    matches = "organization_id = $owner AND name = $name AND coalesce(digest = $digest, true)"
    query = f"DELETE FROM template_tags WHERE {matches} AND coalesce(tag = $tag, true) RETURNING tag"
    tags = await sql.fetch_column(connection, query, owner=organization_id, name=name, digest=digest, tag=tag)
    query = f"DELETE FROM template_names AS names WHERE {matches} AND {_HAS_NO_TAG} RETURNING name"
    names = await sql.fetch_column(connection, query, owner=organization_id, name=name, digest=digest)
    if not tags and not names:
        if not await list_variants(connection, organization_id, name=name):
            raise NotFound(f"there is no template {text}")
        raise Forbidden(f"{text} comes with the server, and cannot be removed")


async def delete_untagged(connection: Connection, organization_id: UUID, name: str | None = None) -> None:
    query = f"""
        DELETE FROM template_names AS names
        WHERE organization_id = $owner AND coalesce(name = $name, true) AND {_HAS_NO_TAG}
    """
    await sql.execute(connection, query, owner=organization_id, name=name)


async def claim_garbage(connection: Connection) -> str | None:
    """Returns the digest of one template that nothing needs, and marks its files as removed."""
    query = """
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
    digest: str | None = await sql.fetch_value(connection, query)
    return digest


def _encrypt(connection: Connection, manifest: Manifest) -> str:
    return MANIFEST.encrypt(keyring_of(connection), EVERYONE, asdict(manifest))


def _decrypt(connection: Connection, stored: Encrypted) -> Manifest:
    if not isinstance(stored, str):
        return Manifest.decode(stored)
    return Manifest.decode(MANIFEST.decrypt(keyring_of(connection), EVERYONE, stored))
