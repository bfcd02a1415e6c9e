"""Who a request's credential acts for."""

from dataclasses import dataclass
from typing import Any
from uuid import UUID

from space.control.db.database import Connection
from space.model.credentials import Credential, fingerprint
from space.model.errors import Unauthorized
from space.model.ids import uuid7
from space.model.tenancy import Role

KEY_IS_VALID = "coalesce(api_keys.expires_at > now(), true)"


@dataclass(frozen=True)
class Caller:
    """Space's own work has only the first two."""

    organization_id: UUID
    project_id: UUID
    is_operator: bool = False
    """It may also manage what all organizations share."""
    role: Role = Role.MEMBER
    key_id: UUID | None = None
    key_name: str = ""
    organization: str = ""
    project: str = ""
    requests_per_second: int | None = None
    is_console: bool = False

    @property
    def only_project(self) -> UUID | None:
        """The project whose sandboxes, volumes and snapshots it reaches. An admin reaches all projects'."""
        return None if self.role is Role.ADMIN else self.project_id

    @property
    def reach(self) -> tuple[UUID, UUID | None]:
        """The parameters of `in_reach`."""
        return self.organization_id, self.only_project


def in_reach(first: int) -> str:
    """A condition on a row, whose two parameters, from this number on, are a caller's `reach`."""
    return f"organization_id = ${first} AND (${first + 1}::uuid IS NULL OR project_id = ${first + 1})"


async def authenticate(connection: Connection, key: str) -> Caller:
    """By an API key, or a token of the console's."""
    if Credential.ATTACHMENT_TOKEN.matches(key):
        raise Unauthorized("this route needs an API key, not an attachment token")
    found = "fingerprint = $1"
    if is_console := Credential.CONSOLE_TOKEN.matches(key):
        found = "api_keys.id = (SELECT key_id FROM sign_ins WHERE fingerprint = $1 AND expires_at > now())"
    row = (is_console or Credential.API_KEY.matches(key)) and await connection.fetchrow(
        f"""
        SELECT organization_id, project_id, is_operator, role, api_keys.id AS key_id,
            api_keys.name AS key_name, organizations.name AS organization, projects.name AS project,
            requests_per_second, {KEY_IS_VALID} AS is_valid
        FROM api_keys JOIN projects ON projects.id = project_id
        JOIN organizations ON organizations.id = organization_id
        WHERE {found} AND projects.name IS NOT NULL AND organizations.name IS NOT NULL
        """,
        fingerprint(key),
    )
    if not row:
        raise Unauthorized("this sign-in has ended" if is_console else "the API key is not valid")
    known: dict[str, Any] = dict(row) | {"role": Role(row["role"])}
    if not known.pop("is_valid"):
        raise Unauthorized("the API key has expired")
    return Caller(**known, is_console=is_console)


async def require_valid(connection: Connection, key_id: UUID | None) -> None:
    """For a token, which lasts no longer than the key that got it."""
    query = f"SELECT {KEY_IS_VALID} FROM api_keys WHERE id = $1"
    if key_id and not await connection.fetchval(query, key_id):
        raise Unauthorized("the API key that got this token has been revoked, or has expired")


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
    """Makes the organization and project if need be. An earlier key of that name is revoked."""
    project_id = await connection.fetchval(
        """
        WITH organization AS (
            INSERT INTO organizations (id, name) VALUES ($1, $2)
            ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING id
        )
        INSERT INTO projects (id, organization_id, name) SELECT $3, id, $4 FROM organization
        ON CONFLICT (organization_id, name) DO UPDATE SET name = excluded.name RETURNING id
        """,
        *(uuid7(), organization, uuid7(), project),
    )
    key = (project_id, name, key_fingerprint)
    await connection.execute(
        "DELETE FROM api_keys WHERE (project_id, name) = ($1, $2) AND fingerprint <> $3", *key
    )
    await connection.execute(
        """
        INSERT INTO api_keys (project_id, name, fingerprint, is_operator, id) VALUES ($1, $2, $3, $4, $5)
        ON CONFLICT (project_id, name) DO UPDATE SET fingerprint = $3, is_operator = $4
        """,
        *(*key, is_operator, uuid7()),
    )
