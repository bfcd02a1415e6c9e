"""Queries for organizations and their projects. A deleted one keeps its row, with no name."""

from uuid import UUID

import asyncpg

from space.control.db import build_cache, sql
from space.control.db.database import Connection
from space.control.db.sql import RowMapper
from space.control.records.tenancy import OrganizationRecord, ProjectRecord
from space.model import tenancy
from space.model.errors import Conflict, FailedPrecondition, NotFound
from space.model.ids import uuid7
from space.model.tenancy import DEFAULT

_ORGANIZATION = RowMapper(OrganizationRecord, "organizations")
_PROJECT = RowMapper(ProjectRecord, "projects")

# The rows that keep a project or an organization from being deleted, by their name in the error.
_PROJECT_RESOURCES = {
    "sandboxes": "sandboxes WHERE state <> 'deleted'",
    "volumes": "volumes WHERE name IS NOT NULL",
    "named snapshots": """snapshots WHERE name IS NOT NULL AND state <> 'deleted'
        AND NOT EXISTS (SELECT FROM build_cache WHERE snapshot_id = snapshots.id)""",
}
_RESOURCES = _PROJECT_RESOURCES | {
    "builds under way": "builds WHERE completed_at IS NULL",
    "templates": "template_tags WHERE true",
}


async def insert(connection: Connection, name: str) -> OrganizationRecord:
    """Also inserts its default project. Needs a transaction."""
    if await sql.fetch_int(connection, "SELECT count(name) FROM organizations") >= tenancy.MAX_ORGANIZATIONS:
        raise FailedPrecondition(f"there may be {tenancy.MAX_ORGANIZATIONS} organizations")
    query = f"INSERT INTO organizations (id, name) VALUES ($id, $name) RETURNING {_ORGANIZATION.columns}"
    try:
        organization = await _ORGANIZATION.fetch_one(connection, query, id=uuid7(), name=name)
    except asyncpg.UniqueViolationError:
        raise Conflict(f"there is already an organization named {name}", field="name") from None
    await insert_project(connection, organization.id, DEFAULT)
    return organization


async def find(connection: Connection, name: str) -> OrganizationRecord | None:
    query = f"SELECT {_ORGANIZATION.columns} FROM organizations WHERE name = $name"
    return await _ORGANIZATION.fetch_optional(connection, query, name=name)


async def get(connection: Connection, name: str) -> OrganizationRecord:
    if not (organization := await find(connection, name)):
        raise NotFound(f"there is no organization {name}")
    return organization


async def list_page(
    connection: Connection, after: UUID, limit: int, name_contains: str = ""
) -> list[OrganizationRecord]:
    query = f"""
        SELECT {_ORGANIZATION.columns} FROM organizations WHERE strpos(name, $part) > 0 AND id > $after
        ORDER BY id LIMIT $limit
    """
    return await _ORGANIZATION.fetch_all(
        connection, query, after=after, limit=limit, part=name_contains.lower()
    )


async def update_limits(
    connection: Connection, name: str, changes: dict[str, int | None]
) -> OrganizationRecord:
    """`changes` may hold quotas and `requests_per_second`. A value of None removes the limit."""
    quotas = dict(changes)
    has_rate, rate = "requests_per_second" in quotas, quotas.pop("requests_per_second", None)
    query = """
        UPDATE organizations SET quotas = jsonb_strip_nulls(quotas || $quotas),
            requests_per_second = CASE WHEN $has_rate THEN $rate ELSE requests_per_second END
        WHERE name = $name
    """
    await sql.execute(connection, query, name=name, has_rate=has_rate, rate=rate, quotas=quotas)
    return await get(connection, name)


async def delete(connection: Connection, organization_id: UUID) -> None:
    """Deletes an organization whose projects have been deleted. Needs a transaction."""
    await build_cache.delete(connection, organization_id)
    for table in ("secrets", "pools", "template_names"):
        await sql.execute(connection, f"DELETE FROM {table} WHERE organization_id = $id", id=organization_id)
    # The quotas stop a create that was authenticated a moment before the keys were revoked.
    query = "UPDATE organizations SET name = NULL, quotas = $quotas WHERE id = $id"
    await sql.execute(connection, query, id=organization_id, quotas=dict.fromkeys(tenancy.Quota, 0))


async def require_empty(
    connection: Connection, name: str, organization_id: UUID, project_id: UUID | None = None
) -> None:
    """Raises Conflict if the organization, or that project of it, still holds data."""
    for what, rows in (_PROJECT_RESOURCES if project_id else _RESOURCES).items():
        query = f"SELECT true FROM {rows} AND organization_id = $owner"
        query += " AND project_id = $project_id" if project_id else ""
        if await sql.fetch_bool(connection, query, owner=organization_id, project_id=project_id):
            raise Conflict(f"{name} still has {what}; delete those first")


async def insert_project(connection: Connection, organization_id: UUID, name: str) -> ProjectRecord:
    if len(await list_projects(connection, organization_id)) >= tenancy.MAX_PROJECTS:
        raise FailedPrecondition(f"an organization may have {tenancy.MAX_PROJECTS} projects")
    query = f"""
        INSERT INTO projects (id, organization_id, name) VALUES ($id, $owner, $name)
        RETURNING {_PROJECT.columns}
    """
    try:
        return await _PROJECT.fetch_one(connection, query, id=uuid7(), owner=organization_id, name=name)
    except asyncpg.UniqueViolationError:
        raise Conflict(f"there is already a project named {name}", field="name") from None


async def list_projects(connection: Connection, organization_id: UUID) -> list[ProjectRecord]:
    query = f"""
        SELECT {_PROJECT.columns} FROM projects WHERE organization_id = $owner AND name IS NOT NULL
        ORDER BY id
    """
    return await _PROJECT.fetch_all(connection, query, owner=organization_id)


async def get_project(connection: Connection, organization_id: UUID, name: str) -> ProjectRecord:
    query = f"SELECT {_PROJECT.columns} FROM projects WHERE (organization_id, name) = ($owner, $name)"
    if not (project := await _PROJECT.fetch_optional(connection, query, owner=organization_id, name=name)):
        raise NotFound(f"there is no project {name}")
    return project


async def delete_project(connection: Connection, project_id: UUID) -> None:
    """Also deletes its secrets. Needs a transaction."""
    await sql.execute(connection, "DELETE FROM secrets WHERE project_id = $id", id=project_id)
    await sql.execute(connection, "UPDATE projects SET name = NULL WHERE id = $id", id=project_id)
