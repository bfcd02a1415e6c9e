"""Organizations, their projects, and the API keys that act for them."""

from dataclasses import dataclass
from uuid import UUID

from space.control.database import Connection
from space.model.credentials import Credential, fingerprint
from space.model.errors import Unauthorized
from space.model.ids import uuid7


@dataclass(frozen=True)
class Caller:
    organization_id: UUID
    project_id: UUID
    is_operator: bool = False
    """It may also manage what all organizations share."""


async def authenticate(connection: Connection, key: str) -> Caller:
    if Credential.ATTACHMENT_TOKEN.matches(key):
        raise Unauthorized("this route needs an API key, not an attachment token")
    row = Credential.API_KEY.matches(key) and await connection.fetchrow(
        """
        SELECT organization_id, project_id, is_operator
        FROM api_keys JOIN projects ON projects.id = project_id
        WHERE fingerprint = $1
        """,
        fingerprint(key),
    )
    if not row:
        raise Unauthorized("the API key is not valid")
    return Caller(**row)


async def id_of(connection: Connection, organization: str) -> UUID:
    found: UUID = await connection.fetchval("SELECT id FROM organizations WHERE name = $1", organization)
    return found


async def set_key(
    connection: Connection,
    organization: str,
    project: str,
    name: str,
    key_fingerprint: bytes,
    *,
    is_operator: bool = False,
) -> None:
    """Makes the organization and project if need be. An earlier key of that name stops working."""
    await connection.execute(
        """
        WITH organization AS (
            INSERT INTO organizations (id, name) VALUES ($1, $2)
            ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING id
        ), project AS (
            INSERT INTO projects (id, organization_id, name) SELECT $3, id, $4 FROM organization
            ON CONFLICT (organization_id, name) DO UPDATE SET name = excluded.name RETURNING id
        )
        INSERT INTO api_keys (id, project_id, name, fingerprint, is_operator)
        SELECT $5, id, $6, $7, $8 FROM project
        ON CONFLICT (project_id, name) DO UPDATE SET fingerprint = $7, is_operator = $8
        """,
        *(uuid7(), organization, uuid7(), project, uuid7(), name, key_fingerprint, is_operator),
    )
