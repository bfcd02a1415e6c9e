"""Queries for the build cache, which maps a step's key to its result."""

from datetime import timedelta
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.sql import RowMapper
from space.control.records.builds import CachedStep

_KEPT_UNUSED = timedelta(days=7)
_STEP = RowMapper(CachedStep, "build_cache")


async def find(connection: Connection, organization_id: UUID, key: str) -> CachedStep | None:
    """Also marks the entry, and its template, as used."""
    query = f"""
        WITH found AS (
            UPDATE build_cache SET used_at = now()
            WHERE (organization_id, key) = ($owner, $key)
              AND NOT EXISTS (SELECT FROM snapshots WHERE id = snapshot_id AND name IS NULL)
            RETURNING {_STEP.columns}
        ), used AS (
            UPDATE templates SET used_at = now() WHERE digest IN (SELECT digest FROM found)
        )
        SELECT {_STEP.columns} FROM found AS build_cache
    """
    return await _STEP.fetch_optional(connection, query, owner=organization_id, key=key)


async def upsert(connection: Connection, organization_id: UUID, key: str, result: CachedStep) -> None:
    query = """
        WITH replaced AS (
            UPDATE snapshots SET name = NULL
            WHERE id IN (SELECT snapshot_id FROM build_cache WHERE (organization_id, key) = ($owner, $key))
        )
        INSERT INTO build_cache (organization_id, key, snapshot_id, digest)
        VALUES ($owner, $key, $result.snapshot_id, $result.digest) ON CONFLICT (organization_id, key)
        DO UPDATE SET snapshot_id = $result.snapshot_id, digest = $result.digest, used_at = now()
    """
    await sql.execute(connection, query, owner=organization_id, key=key, result=result)


async def delete(connection: Connection, organization_id: UUID | None) -> None:
    """Deletes all entries of an organization; or, given None, all that have long been unused."""
    query = """
        WITH dropped AS (
            DELETE FROM build_cache
            WHERE coalesce(organization_id = $owner, used_at < now() - $kept::interval)
            RETURNING snapshot_id
        )
        UPDATE snapshots SET name = NULL WHERE id IN (SELECT snapshot_id FROM dropped)
    """
    await sql.execute(connection, query, owner=organization_id, kept=_KEPT_UNUSED)
