"""API keys, and the console's sign-ins that stand for them."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from uuid import UUID

import asyncpg

from space.control.db.database import Connection
from space.control.db.leases import ENDED_CHANNEL
from space.control.tenancy.callers import KEY_IS_VALID, Caller
from space.model import tenancy
from space.model.credentials import Credential, fingerprint
from space.model.errors import Conflict, FailedPrecondition, Forbidden, NotFound, Unauthorized
from space.model.ids import uuid7
from space.model.tenancy import DEFAULT, LOCAL_KEY, Role

REVOKED = "revoked"
"""The news's topic for any key. Each key's id is one too."""

_CODE_LIFE = timedelta(minutes=5)
_SIGN_IN_LIFE = timedelta(hours=12)
_KEYS = """
    SELECT api_keys.id, api_keys.name, organization_id, organizations.name AS organization,
        projects.name AS project, role, is_operator, api_keys.created_at, expires_at
    FROM api_keys JOIN projects ON projects.id = project_id
    JOIN organizations ON organizations.id = organization_id
"""


@dataclass(frozen=True)
class ApiKeyRecord:
    id: UUID
    name: str
    organization_id: UUID
    organization: str
    project: str
    role: str
    is_operator: bool
    created_at: datetime
    expires_at: datetime | None


async def add(
    connection: Connection, project_id: UUID, name: str, role: Role, is_operator: bool, life_s: float | None
) -> tuple[ApiKeyRecord, str]:
    """With its secret, which is not stored."""
    query = """
        SELECT count(*) FROM api_keys JOIN projects ON projects.id = project_id
        WHERE organization_id = (SELECT organization_id FROM projects WHERE id = $1)
    """
    if await connection.fetchval(query, project_id) >= tenancy.MAX_KEYS:
        raise FailedPrecondition(f"an organization may have {tenancy.MAX_KEYS} API keys")
    key_id, secret = uuid7(), Credential.API_KEY.new()
    try:
        await connection.execute(
            """
            INSERT INTO api_keys (id, project_id, name, fingerprint, role, is_operator, expires_at)
            VALUES ($1, $2, $3, $4, $5, $6, now() + $7)
            """,
            *(key_id, project_id, name, fingerprint(secret), role, is_operator),
            timedelta(seconds=life_s) if life_s else None,
        )
    except asyncpg.UniqueViolationError:
        raise Conflict(f"the project already has a key named {name}", field="name") from None
    [row] = await connection.fetch(f"{_KEYS} WHERE api_keys.id = $1", key_id)
    return ApiKeyRecord(**row), secret


async def hold(connection: Connection, caller: Caller) -> None:
    """A revocation of the caller's key comes before this transaction, which then fails, or after it."""
    query = f"SELECT {KEY_IS_VALID} FROM api_keys WHERE id = $1 FOR KEY SHARE"
    if not await connection.fetchval(query, caller.key_id):
        raise Unauthorized("the API key is not valid")


async def listed(
    connection: Connection, organization_id: UUID, after: UUID, limit: int
) -> list[ApiKeyRecord]:
    query = f"{_KEYS} WHERE organization_id = $1 AND api_keys.id > $2 ORDER BY api_keys.id LIMIT $3"
    return [ApiKeyRecord(**row) for row in await connection.fetch(query, organization_id, after, limit)]


async def of_project(connection: Connection, project_id: UUID) -> list[ApiKeyRecord]:
    return [
        ApiKeyRecord(**row) for row in await connection.fetch(f"{_KEYS} WHERE project_id = $1", project_id)
    ]


async def get(connection: Connection, caller: Caller, key_id: UUID) -> ApiKeyRecord:
    query = f"{_KEYS} WHERE api_keys.id = $1 AND ($2 OR organization_id = $3)"
    if not (row := await connection.fetchrow(query, key_id, caller.is_operator, caller.organization_id)):
        raise NotFound(f"there is no API key {key_id}")
    return ApiKeyRecord(**row)


async def revoke(connection: Connection, caller: Caller, key: ApiKeyRecord) -> None:
    """Every api hears of it at the commit, and cuts what the key has open."""
    if key.is_operator and not caller.is_operator:
        raise Forbidden(f"only an operator may revoke {key.name}, which is an operator's key")
    if (key.organization, key.project, key.name) == (DEFAULT, DEFAULT, LOCAL_KEY):
        raise Conflict("this is the installation's own key; replace its file and restart the server")
    await connection.execute("DELETE FROM api_keys WHERE id = $1", key.id)
    await connection.execute("SELECT pg_notify($1, $2)", ENDED_CHANNEL, f"{key.id} {REVOKED}")


async def add_code(connection: Connection, caller: Caller) -> tuple[str, datetime]:
    """The key's sign-ins that expire first make way."""
    expires_at = await connection.fetchval(
        """
        WITH oldest AS (
            DELETE FROM sign_ins WHERE fingerprint IN (
                SELECT fingerprint FROM sign_ins WHERE key_id = $2 ORDER BY expires_at DESC OFFSET $4 - 1
            )
        )
        INSERT INTO sign_ins SELECT $1, id, now() + $3 FROM api_keys WHERE id = $2 FOR KEY SHARE
        RETURNING expires_at
        """,
        *(fingerprint(code := Credential.SIGN_IN_CODE.new()), caller.key_id),
        *(_CODE_LIFE, tenancy.MAX_SIGN_INS),
    )
    if not expires_at:
        raise Unauthorized("the API key is not valid")
    return code, expires_at


async def sign_in(connection: Connection, code: str) -> tuple[str, datetime]:
    """One statement, so a code works once."""
    token = Credential.CONSOLE_TOKEN.new()
    expires_at = Credential.SIGN_IN_CODE.matches(code) and await connection.fetchval(
        f"""
        UPDATE sign_ins SET fingerprint = $2, expires_at = least(now() + $3, api_keys.expires_at)
        FROM api_keys
        WHERE sign_ins.fingerprint = $1 AND sign_ins.expires_at > now() AND id = key_id AND {KEY_IS_VALID}
        RETURNING sign_ins.expires_at
        """,
        *(fingerprint(code), fingerprint(token), _SIGN_IN_LIFE),
    )
    if not expires_at:
        raise Unauthorized("this link has been used, or has expired; `space console` prints another")
    return token, expires_at


async def sign_out(connection: Connection, token: str) -> None:
    await connection.execute("DELETE FROM sign_ins WHERE fingerprint = $1", fingerprint(token))
