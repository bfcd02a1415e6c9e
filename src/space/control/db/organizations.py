"""Organizations and their projects. A deleted one keeps its row, with no name."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

import asyncpg

from space.control.db import api_keys, builds
from space.control.db.database import Connection
from space.control.tenancy.callers import Caller
from space.model import tenancy
from space.model.errors import Conflict, FailedPrecondition, NotFound
from space.model.ids import uuid7
from space.model.tenancy import DEFAULT

_PROJECT_HOLDINGS = {
    "sandboxes": "sandboxes WHERE state <> 'deleted'",
    "volumes": "volumes WHERE name IS NOT NULL",
    "named snapshots": """snapshots WHERE name IS NOT NULL AND state <> 'deleted'
        AND NOT EXISTS (SELECT FROM build_cache WHERE snapshot_id = snapshots.id)""",
}
_HOLDINGS = _PROJECT_HOLDINGS | {
    "builds under way": "builds WHERE completed_at IS NULL",
    "templates": "template_tags WHERE true",
}


@dataclass(frozen=True)
class OrganizationRecord:
    id: UUID
    name: str
    quotas: dict[str, int]
    requests_per_second: int | None
    created_at: datetime


@dataclass(frozen=True)
class ProjectRecord:
    id: UUID
    organization_id: UUID
    name: str
    created_at: datetime


async def add(connection: Connection, name: str) -> OrganizationRecord:
    """With a default project. Needs a transaction."""
    if await connection.fetchval("SELECT count(name) FROM organizations") >= tenancy.MAX_ORGANIZATIONS:
        raise FailedPrecondition(f"there may be {tenancy.MAX_ORGANIZATIONS} organizations")
    try:
        await connection.execute("INSERT INTO organizations (id, name) VALUES ($1, $2)", uuid7(), name)
    except asyncpg.UniqueViolationError:
        raise Conflict(f"there is already an organization named {name}", field="name") from None
    await add_project(connection, (added := await get(connection, name)).id, DEFAULT)
    return added


async def get(connection: Connection, name: str) -> OrganizationRecord:
    if not (row := await connection.fetchrow("SELECT * FROM organizations WHERE name = $1", name)):
        raise NotFound(f"there is no organization {name}")
    return OrganizationRecord(**row)


async def named_by(connection: Connection, caller: Caller, name: str | None) -> OrganizationRecord:
    """By default the caller's own. Only an operator learns whether there is another of that name."""
    if name not in (None, caller.organization) and not caller.is_operator:
        raise NotFound(f"there is no organization {name}")
    return await get(connection, name or caller.organization)


async def listed(connection: Connection, after: UUID, limit: int) -> list[OrganizationRecord]:
    query = "SELECT * FROM organizations WHERE name IS NOT NULL AND id > $1 ORDER BY id LIMIT $2"
    return [OrganizationRecord(**row) for row in await connection.fetch(query, after, limit)]


async def set_limits(connection: Connection, name: str, changes: dict[str, int | None]) -> OrganizationRecord:
    """Of quotas and `requests_per_second`. None lifts one."""
    quotas = dict(changes)
    await connection.execute(
        """
        UPDATE organizations SET quotas = jsonb_strip_nulls(quotas || $4),
            requests_per_second = CASE WHEN $2 THEN $3 ELSE requests_per_second END
        WHERE name = $1
        """,
        *(name, "requests_per_second" in quotas, quotas.pop("requests_per_second", None), quotas),
    )
    return await get(connection, name)


async def delete(connection: Connection, caller: Caller, organization: OrganizationRecord) -> None:
    """Only one that holds no data; its keys and secrets go with it. Needs a transaction."""
    if organization.name == DEFAULT:
        raise Conflict("the default organization cannot be deleted")
    for what, rows in _HOLDINGS.items():
        if await connection.fetchval(f"SELECT true FROM {rows} AND organization_id = $1", organization.id):
            raise Conflict(f"{organization.name} still has {what}; delete those first")
    for project in await projects(connection, organization.id):
        await _remove(connection, caller, project)
    await builds.drop_cache(connection, organization.id)
    for table in ("secrets", "pools", "template_names"):
        await connection.execute(f"DELETE FROM {table} WHERE organization_id = $1", organization.id)
    # The quota stops a create that was let in a moment before the keys went.
    query = "UPDATE organizations SET name = NULL, quotas = $2 WHERE id = $1"
    await connection.execute(query, organization.id, dict.fromkeys(tenancy.Quota, 0))


async def add_project(connection: Connection, organization_id: UUID, name: str) -> ProjectRecord:
    if len(await projects(connection, organization_id)) >= tenancy.MAX_PROJECTS:
        raise FailedPrecondition(f"an organization may have {tenancy.MAX_PROJECTS} projects")
    query = "INSERT INTO projects (id, organization_id, name) VALUES ($1, $2, $3) RETURNING *"
    try:
        [row] = await connection.fetch(query, uuid7(), organization_id, name)
    except asyncpg.UniqueViolationError:
        raise Conflict(f"there is already a project named {name}", field="name") from None
    return ProjectRecord(**row)


async def projects(connection: Connection, organization_id: UUID) -> list[ProjectRecord]:
    query = "SELECT * FROM projects WHERE organization_id = $1 AND name IS NOT NULL ORDER BY id"
    return [ProjectRecord(**row) for row in await connection.fetch(query, organization_id)]


async def get_project(connection: Connection, organization_id: UUID, name: str) -> ProjectRecord:
    query = "SELECT * FROM projects WHERE (organization_id, name) = ($1, $2)"
    if not (row := await connection.fetchrow(query, organization_id, name)):
        raise NotFound(f"there is no project {name}")
    return ProjectRecord(**row)


async def delete_project(connection: Connection, caller: Caller, project: ProjectRecord) -> None:
    """Its keys and secrets go with it. Needs a transaction."""
    if project.name == DEFAULT:
        raise Conflict("the default project cannot be deleted")
    for what, rows in _PROJECT_HOLDINGS.items():
        query = f"SELECT true FROM {rows} AND (organization_id, project_id) = ($1, $2)"
        if await connection.fetchval(query, project.organization_id, project.id):
            raise Conflict(f"{project.name} still has {what}; delete those first")
    await _remove(connection, caller, project)


async def _remove(connection: Connection, caller: Caller, project: ProjectRecord) -> None:
    for key in await api_keys.of_project(connection, project.id):
        await api_keys.revoke(connection, caller, key)
    await connection.execute("DELETE FROM secrets WHERE project_id = $1", project.id)
    await connection.execute("UPDATE projects SET name = NULL WHERE id = $1", project.id)
