"""Queries for API keys, and for the console's sign-ins that stand for them."""

from datetime import datetime, timedelta
from uuid import UUID

import asyncpg

from space.control.db import notify, sql
from space.control.db.database import Connection
from space.control.db.filters import KEY_IS_VALID
from space.control.db.sandboxes import SANDBOX
from space.control.db.sql import RowMapper
from space.control.records.callers import Caller, Principal
from space.control.records.sandboxes import SandboxRecord
from space.control.records.tenancy import KEY_REVOKED, ApiKeyRecord
from space.model import tenancy
from space.model.credentials import Credential, fingerprint
from space.model.errors import Conflict, FailedPrecondition, NotFound, Unauthorized
from space.model.ids import IdKind, uuid7
from space.model.tenancy import Role

_CODE_LIFETIME = timedelta(minutes=5)
_SIGN_IN_LIFETIME = timedelta(hours=12)

_KEY = RowMapper(
    ApiKeyRecord,
    "api_keys",
    organization_id="projects.organization_id",
    organization="organizations.name",
    project="projects.name",
)
_CALLER = RowMapper(
    Caller,
    "api_keys",
    organization_id="projects.organization_id",
    key_id="api_keys.id",
    key_name="api_keys.name",
    organization="organizations.name",
    project="projects.name",
    requests_per_second="organizations.requests_per_second",
    sign_in="$sign_in::bytea",
)
_TABLES = """
    api_keys JOIN projects ON projects.id = project_id
    JOIN organizations ON organizations.id = organization_id
"""
_SELECT = f"SELECT {_KEY.columns} FROM {_TABLES}"
_HAS_OWNER = "projects.name IS NOT NULL AND organizations.name IS NOT NULL"
_BY_KEY = "fingerprint = $fingerprint"
_BY_SIGN_IN = (
    "api_keys.id = (SELECT key_id FROM sign_ins WHERE fingerprint = $fingerprint AND expires_at > now())"
)


async def authenticate(connection: Connection, key: str) -> Caller:
    """Returns the caller that an API key or a console token stands for."""
    query = f"""
        SELECT {_CALLER.columns}, {KEY_IS_VALID} AS is_valid FROM {_TABLES}
        WHERE {_BY_SIGN_IN if _is_console(key) else _BY_KEY} AND {_HAS_OWNER}
    """
    row = await sql.fetch_row(connection, query, fingerprint=_fingerprint(key), sign_in=_sign_in(key))
    return _CALLER.decode(_require_valid(key, row))


async def authenticate_for_sandbox(
    connection: Connection, key: str, sandbox_id: str
) -> tuple[Caller, SandboxRecord | None]:
    """The same, with the sandbox if `sandboxes.get` would give it to that caller."""
    query = f"""
        SELECT {_CALLER.columns}, {SANDBOX.columns}, {KEY_IS_VALID} AS is_valid,
            sandboxes.id IS NOT NULL AS has_sandbox
        FROM {_TABLES} LEFT JOIN sandboxes ON sandboxes.id = $sandbox_id AND state <> 'deleted'
            AND sandboxes.organization_id = organizations.id
            AND (role = '{Role.ADMIN}' OR sandboxes.project_id = projects.id)
        WHERE {_BY_SIGN_IN if _is_console(key) else _BY_KEY} AND {_HAS_OWNER}
    """
    found = await sql.fetch_row(
        connection, query, fingerprint=_fingerprint(key), sign_in=_sign_in(key), sandbox_id=sandbox_id
    )
    row = _require_valid(key, found)
    return _CALLER.decode(row), SANDBOX.decode(row, len(_CALLER.names)) if row["has_sandbox"] else None


def _is_console(key: str) -> bool:
    return Credential.CONSOLE_TOKEN.matches(key)


def _sign_in(key: str) -> bytes | None:
    return fingerprint(key) if _is_console(key) else None


def _fingerprint(key: str) -> bytes:
    """Refuses a malformed key before it costs a query."""
    if Credential.API_KEY.matches(key) or _is_console(key):
        return fingerprint(key)
    if Credential.ATTACHMENT_TOKEN.matches(key):
        raise Unauthorized("this route needs an API key, not an attachment token")
    raise Unauthorized("the API key is not valid")


def _require_valid(key: str, row: asyncpg.Record | None) -> asyncpg.Record:
    if not row:
        raise Unauthorized("this sign-in has ended" if _is_console(key) else "the API key is not valid")
    if not row["is_valid"]:
        raise Unauthorized("the API key has expired")
    return row


async def require_valid(connection: Connection, principal: Principal) -> None:
    """Checks the key and the sign-in that a token was issued to, since a token lasts no longer than they."""
    query = f"SELECT {KEY_IS_VALID} FROM api_keys WHERE id = $id"
    if principal.key_id and not await sql.fetch_bool(connection, query, id=principal.key_id):
        raise Unauthorized("the API key that got this token has been revoked, or has expired")
    query = "SELECT expires_at > now() FROM sign_ins WHERE fingerprint = $sign_in"
    if principal.sign_in and not await sql.fetch_bool(connection, query, sign_in=principal.sign_in):
        raise Unauthorized("the sign-in that got this token has ended")


async def has_access(connection: Connection, key_id: UUID, subject: UUID) -> bool:
    """Whether the key is valid, and has access to the sandbox or volume whose id ends in `subject`."""
    query = f"""
        SELECT {KEY_IS_VALID} AND (role = '{Role.ADMIN}' OR project_id = ALL (
            SELECT project_id FROM sandboxes WHERE id = $sandbox_id
            UNION ALL SELECT project_id FROM volumes WHERE id = $volume_id
        )) FROM api_keys WHERE id = $id
    """
    sandbox_id, volume_id = f"{IdKind.SANDBOX}_{subject}", f"{IdKind.VOLUME}_{subject}"
    return await sql.fetch_bool(connection, query, id=key_id, sandbox_id=sandbox_id, volume_id=volume_id)


async def get_sandbox_access(
    connection: Connection, key_id: UUID, sandbox_id: str
) -> tuple[bool, SandboxRecord | None]:
    """The same for a sandbox, which it also returns unless it has been deleted."""
    query = f"""
        SELECT {SANDBOX.columns}, state <> 'deleted' AS has_sandbox
        FROM api_keys LEFT JOIN sandboxes ON sandboxes.id = $sandbox_id
        WHERE api_keys.id = $id AND {KEY_IS_VALID}
          AND (role = '{Role.ADMIN}' OR coalesce(sandboxes.project_id = api_keys.project_id, true))
    """
    row = await sql.fetch_row(connection, query, id=key_id, sandbox_id=sandbox_id)
    return bool(row), SANDBOX.decode(row) if row and row["has_sandbox"] else None


async def lock_valid(connection: Connection, caller: Caller) -> None:
    """Makes a revocation of the caller's key wait for this transaction. Raises if one came first."""
    query = f"SELECT {KEY_IS_VALID} FROM api_keys WHERE id = $id FOR KEY SHARE"
    if not await sql.fetch_bool(connection, query, id=caller.key_id):
        raise Unauthorized("the API key is not valid")


async def insert(
    connection: Connection,
    project_id: UUID,
    name: str,
    role: Role,
    is_operator: bool,
    lifetime_s: float | None,
) -> tuple[ApiKeyRecord, str]:
    """Returns the new key and its secret, which is not stored."""
    query = """
        SELECT count(*) FROM api_keys JOIN projects ON projects.id = project_id
        WHERE organization_id = (SELECT organization_id FROM projects WHERE id = $project_id)
    """
    if await sql.fetch_int(connection, query, project_id=project_id) >= tenancy.MAX_KEYS:
        raise FailedPrecondition(f"an organization may have {tenancy.MAX_KEYS} API keys")
    key_id, secret = uuid7(), Credential.API_KEY.new()
    try:
        await sql.execute(
            connection,
            """
            INSERT INTO api_keys (id, project_id, name, fingerprint, role, is_operator, expires_at)
            VALUES ($id, $project_id, $name, $fingerprint, $role, $is_operator, now() + $lifetime)
            """,
            id=key_id,
            project_id=project_id,
            name=name,
            fingerprint=fingerprint(secret),
            role=role,
            is_operator=is_operator,
            lifetime=timedelta(seconds=lifetime_s) if lifetime_s else None,
        )
    except asyncpg.UniqueViolationError:
        raise Conflict(f"the project already has a key named {name}", field="name") from None
    return await _KEY.fetch_one(connection, f"{_SELECT} WHERE api_keys.id = $id", id=key_id), secret


async def upsert(
    connection: Connection,
    organization: str,
    project: str,
    name: str,
    key_fingerprint: bytes,
    *,
    is_operator: bool = False,
) -> None:
    """Creates the organization and project if need be, and revokes any other key of that name."""
    project_id = await sql.fetch_value(
        connection,
        """
        WITH organization AS (
            INSERT INTO organizations (id, name) VALUES ($organization_id, $organization)
            ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING id
        )
        INSERT INTO projects (id, organization_id, name) SELECT $project_id, id, $project FROM organization
        ON CONFLICT (organization_id, name) DO UPDATE SET name = excluded.name RETURNING id
        """,
        organization_id=uuid7(),
        organization=organization,
        project_id=uuid7(),
        project=project,
    )
    query = "DELETE FROM api_keys WHERE (project_id, name) = ($project_id, $name) AND fingerprint <> $kept"
    await sql.execute(connection, query, project_id=project_id, name=name, kept=key_fingerprint)
    await sql.execute(
        connection,
        """
        INSERT INTO api_keys (id, project_id, name, fingerprint, is_operator)
        VALUES ($id, $project_id, $name, $fingerprint, $is_operator)
        ON CONFLICT (project_id, name) DO UPDATE SET fingerprint = $fingerprint, is_operator = $is_operator
        """,
        id=uuid7(),
        project_id=project_id,
        name=name,
        fingerprint=key_fingerprint,
        is_operator=is_operator,
    )


async def list_page(
    connection: Connection, organization_id: UUID, after: UUID, limit: int
) -> list[ApiKeyRecord]:
    query = f"""
        {_SELECT} WHERE organization_id = $owner AND api_keys.id > $after ORDER BY api_keys.id LIMIT $limit
    """
    return await _KEY.fetch_all(connection, query, owner=organization_id, after=after, limit=limit)


async def list_for_project(connection: Connection, project_id: UUID) -> list[ApiKeyRecord]:
    return await _KEY.fetch_all(connection, f"{_SELECT} WHERE project_id = $id", id=project_id)


async def get(connection: Connection, caller: Caller, key_id: UUID) -> ApiKeyRecord:
    query = f"""
        {_SELECT} WHERE api_keys.id = $id
          AND ($caller.is_operator OR organization_id = $caller.organization_id)
    """
    if not (key := await _KEY.fetch_optional(connection, query, id=key_id, caller=caller)):
        raise NotFound(f"there is no API key {key_id}")
    return key


async def delete(connection: Connection, key_id: UUID) -> None:
    """At the commit, every api closes the key's open requests."""
    await sql.execute(connection, "DELETE FROM api_keys WHERE id = $id", id=key_id)
    await notify.send(connection, notify.OPERATION_ENDED, f"{key_id} {KEY_REVOKED}")


async def insert_sign_in_code(connection: Connection, caller: Caller) -> tuple[str, datetime]:
    """Returns the code and its expiry. At the limit, the key's sign-ins that expire first are deleted."""
    code = Credential.SIGN_IN_CODE.new()
    expires_at = await sql.fetch_value(
        connection,
        """
        WITH oldest AS (
            DELETE FROM sign_ins WHERE fingerprint IN (
                SELECT fingerprint FROM sign_ins WHERE key_id = $key_id
                ORDER BY expires_at DESC OFFSET $limit - 1
            )
        )
        INSERT INTO sign_ins SELECT $code, id, now() + $lifetime FROM api_keys WHERE id = $key_id
        FOR KEY SHARE
        RETURNING expires_at
        """,
        code=fingerprint(code),
        key_id=caller.key_id,
        lifetime=_CODE_LIFETIME,
        limit=tenancy.MAX_SIGN_INS,
    )
    if not expires_at:
        raise Unauthorized("the API key is not valid")
    return code, expires_at


async def redeem_sign_in_code(connection: Connection, code: str) -> tuple[str, datetime]:
    """Returns a console token and its expiry. It takes one statement, so a code works only once."""
    token = Credential.CONSOLE_TOKEN.new()
    query = f"""
        UPDATE sign_ins SET fingerprint = $token, expires_at = least(now() + $lifetime, api_keys.expires_at)
        FROM api_keys
        WHERE sign_ins.fingerprint = $code AND sign_ins.expires_at > now() AND id = key_id AND {KEY_IS_VALID}
        RETURNING sign_ins.expires_at
    """
    expires_at = Credential.SIGN_IN_CODE.matches(code) and await sql.fetch_value(
        connection, query, code=fingerprint(code), token=fingerprint(token), lifetime=_SIGN_IN_LIFETIME
    )
    if not expires_at:
        raise Unauthorized("this link has been used, or has expired; `space console` prints another")
    return token, expires_at


async def delete_sign_in(connection: Connection, caller: Caller) -> None:
    """Every api then closes the sign-in's open requests, and those of the tokens that it got."""
    await sql.execute(connection, "DELETE FROM sign_ins WHERE fingerprint = $sign_in", sign_in=caller.sign_in)
    await notify.send(connection, notify.OPERATION_ENDED, f"{caller.key_id} {KEY_REVOKED}")
