"""Builds and uploads that a client announces before it sends them."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import UUID

from space.control.db.database import Connection
from space.model import limits
from space.model.errors import RateLimited
from space.model.ids import IdKind, uuid7

_EXPECTED_FOR = timedelta(hours=1)


@dataclass(frozen=True)
class PendingBuild:
    """One row. Its build takes its id."""

    id: str
    organization_id: UUID
    name: str
    tags: list[str]
    resources: dict[str, int]
    created_at: datetime


@dataclass(frozen=True)
class PendingUpload:
    """One row."""

    id: UUID
    organization_id: UUID
    key: str
    digest: str | None
    asked_at: datetime


async def add(
    connection: Connection, organization_id: UUID, name: str, tags: list[str], resources: dict[str, int]
) -> PendingBuild:
    await _require_room(connection, organization_id, "build_drafts", "builds")
    [row] = await connection.fetch(
        "INSERT INTO build_drafts VALUES ($1, $2, $3, $4, $5) RETURNING *",
        *(IdKind.BUILD.new(), organization_id, name, tags, resources),
    )
    return PendingBuild(**row)


async def of_template(connection: Connection, organization_id: UUID, name: str) -> list[PendingBuild]:
    """Newest first."""
    query = "SELECT * FROM build_drafts WHERE (organization_id, name) = ($1, $2) ORDER BY id DESC"
    return [PendingBuild(**row) for row in await connection.fetch(query, organization_id, name)]


async def find(connection: Connection, organization_id: UUID, build_id: str) -> PendingBuild | None:
    query = "SELECT * FROM build_drafts WHERE (organization_id, id) = ($1, $2)"
    row = await connection.fetchrow(query, organization_id, build_id)
    return PendingBuild(**row) if row else None


async def forget(connection: Connection, organization_id: UUID, name: str) -> bool:
    query = "DELETE FROM build_drafts WHERE (organization_id, name) = ($1, $2) RETURNING true"
    return bool(await connection.fetch(query, organization_id, name))


async def announce(connection: Connection, organization_id: UUID, key: str) -> PendingUpload:
    """An id that is half spent gives way to a new one, so that none is ever renewed."""
    known = "SELECT true FROM build_uploads WHERE (organization_id, key) = ($1, $2)"
    if not await connection.fetchval(known, organization_id, key):
        await _require_room(connection, organization_id, "build_uploads", "uploads")
    [row] = await connection.fetch(
        """
        INSERT INTO build_uploads AS old (id, organization_id, key) VALUES ($1, $2, $3)
        ON CONFLICT (organization_id, key) DO UPDATE SET
            id = CASE WHEN old.asked_at > now() - $4::interval THEN old.id ELSE excluded.id END,
            asked_at = CASE WHEN old.asked_at > now() - $4::interval THEN old.asked_at ELSE now() END
        RETURNING *
        """,
        *(uuid7(), organization_id, key, _EXPECTED_FOR / 2),
    )
    return PendingUpload(**row)


async def expected(connection: Connection, upload_id: UUID) -> PendingUpload | None:
    query = "SELECT * FROM build_uploads WHERE id = $1 AND asked_at > now() - $2::interval"
    row = await connection.fetchrow(query, upload_id, _EXPECTED_FOR)
    return PendingUpload(**row) if row else None


async def arrived(connection: Connection, upload: PendingUpload, digest: str) -> None:
    query = "UPDATE build_uploads SET digest = $3 WHERE (organization_id, key) = ($1, $2)"
    await connection.execute(query, upload.organization_id, upload.key, digest)


async def digests(connection: Connection, organization_id: UUID, keys: list[str]) -> dict[str, str]:
    query = "SELECT key, digest FROM build_uploads WHERE organization_id = $1 AND key = ANY ($2)"
    return {key: digest for key, digest in await connection.fetch(query, organization_id, keys) if digest}


async def _require_room(connection: Connection, organization_id: UUID, table: str, what: str) -> None:
    query = f"SELECT count(*) FROM {table} WHERE organization_id = $1"
    if await connection.fetchval(query, organization_id) >= limits.MAX_DRAFTS:
        raise RateLimited(f"an organization may announce {limits.MAX_DRAFTS} {what} in a week")
