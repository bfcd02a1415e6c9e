"""Queries for the builds and uploads that a client announces before it sends them."""

from datetime import timedelta
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.sql import RowMapper
from space.control.records.builds import PendingBuild, PendingUpload
from space.model import limits
from space.model.errors import RateLimited
from space.model.ids import IdKind, uuid7

_UPLOAD_LIFETIME = timedelta(hours=1)
_BUILD = RowMapper(PendingBuild, "build_drafts")
_UPLOAD = RowMapper(PendingUpload, "build_uploads")


async def insert_build(
    connection: Connection, organization_id: UUID, name: str, tags: list[str], resources: dict[str, int]
) -> PendingBuild:
    query = "SELECT count(*) FROM build_drafts WHERE organization_id = $owner"
    _require_room(await sql.fetch_int(connection, query, owner=organization_id), "builds")
    query = (
        f"INSERT INTO build_drafts VALUES ($id, $owner, $name, $tags, $resources) RETURNING {_BUILD.columns}"
    )
    return await _BUILD.fetch_one(
        connection,
        query,
        id=IdKind.BUILD.new(),
        owner=organization_id,
        name=name,
        tags=tags,
        resources=resources,
    )


async def list_builds(connection: Connection, organization_id: UUID, name: str) -> list[PendingBuild]:
    """Returns a template's pending builds, newest first."""
    query = f"""
        SELECT {_BUILD.columns} FROM build_drafts WHERE (organization_id, name) = ($owner, $name)
        ORDER BY id DESC
    """
    return await _BUILD.fetch_all(connection, query, owner=organization_id, name=name)


async def find_build(connection: Connection, organization_id: UUID, build_id: str) -> PendingBuild | None:
    query = f"SELECT {_BUILD.columns} FROM build_drafts WHERE (organization_id, id) = ($owner, $id)"
    return await _BUILD.fetch_optional(connection, query, owner=organization_id, id=build_id)


async def delete_builds(connection: Connection, organization_id: UUID, name: str) -> bool:
    """Returns whether the template had any pending build."""
    query = "DELETE FROM build_drafts WHERE (organization_id, name) = ($owner, $name) RETURNING id"
    return bool(await sql.fetch_column(connection, query, owner=organization_id, name=name))


async def upsert_upload(connection: Connection, organization_id: UUID, key: str) -> PendingUpload:
    """An upload that is past half of its lifetime gets a new id, so that no id is ever renewed."""
    query = "SELECT true FROM build_uploads WHERE (organization_id, key) = ($owner, $key)"
    if not await sql.fetch_bool(connection, query, owner=organization_id, key=key):
        query = "SELECT count(*) FROM build_uploads WHERE organization_id = $owner"
        _require_room(await sql.fetch_int(connection, query, owner=organization_id), "uploads")
    query = f"""
        INSERT INTO build_uploads (id, organization_id, key) VALUES ($id, $owner, $key)
        ON CONFLICT (organization_id, key) DO UPDATE SET
            id = CASE WHEN build_uploads.asked_at > now() - $age::interval
                THEN build_uploads.id ELSE excluded.id END,
            asked_at = CASE WHEN build_uploads.asked_at > now() - $age::interval
                THEN build_uploads.asked_at ELSE now() END
        RETURNING {_UPLOAD.columns}
    """
    return await _UPLOAD.fetch_one(
        connection, query, id=uuid7(), owner=organization_id, key=key, age=_UPLOAD_LIFETIME / 2
    )


async def find_upload(connection: Connection, upload_id: UUID) -> PendingUpload | None:
    query = (
        f"SELECT {_UPLOAD.columns} FROM build_uploads WHERE id = $id AND asked_at > now() - $age::interval"
    )
    return await _UPLOAD.fetch_optional(connection, query, id=upload_id, age=_UPLOAD_LIFETIME)


async def update_digest(connection: Connection, upload: PendingUpload, digest: str) -> None:
    query = "UPDATE build_uploads SET digest = $digest WHERE (organization_id, key) = ($owner, $key)"
    await sql.execute(connection, query, owner=upload.organization_id, key=upload.key, digest=digest)


async def get_digests(connection: Connection, organization_id: UUID, keys: list[str]) -> dict[str, str]:
    """Returns the digests of the uploads that have arrived, by key."""
    query = "SELECT key, digest FROM build_uploads WHERE organization_id = $owner AND key = ANY ($keys)"
    rows = await sql.fetch_rows(connection, query, owner=organization_id, keys=keys)
    return {key: digest for key, digest in rows if digest}


def _require_room(count: int, what: str) -> None:
    if count >= limits.MAX_PENDING_UPLOADS:
        raise RateLimited(f"an organization may announce {limits.MAX_PENDING_UPLOADS} {what} in a week")
