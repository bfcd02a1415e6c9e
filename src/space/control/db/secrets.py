"""Queries for secrets. Only `decrypt_for_sandbox` returns values: for a gateway, or a fork."""

import logging
from collections.abc import Collection, Sequence
from datetime import datetime
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection, keyring_of
from space.control.db.sql import RowMapper
from space.control.keyring import Keyring
from space.control.records.callers import Caller, PageRequest
from space.control.records.sandboxes import SandboxRecord
from space.control.records.secrets import SecretLocation, SecretRecord, SecretValue
from space.model import limits
from space.model.errors import Conflict, FailedPrecondition, NotFound
from space.model.ids import uuid7
from space.model.tenancy import Role
from space.rpc.gateway import GrantedSecret

_SECRET = RowMapper(SecretRecord, "secrets")
_SELECT = f"SELECT {_SECRET.columns} FROM secrets"
_AT_LOCATION = """organization_id = $at.organization_id AND name = $at.name
    AND (project_id, sandbox_id) IS NOT DISTINCT FROM ($at.project_id::uuid, $at.sandbox_id::text)"""
_IS_VISIBLE = "organization_id = $owner.organization_id AND coalesce(project_id = $owner.project_id, true)"
# Whether the API key `$api_key_id` may keep the hosts and headers that the stored row has.
_IS_TRUSTED = f"""(
    secrets.bound_by IS NULL OR secrets.bound_by = $api_key_id
    OR EXISTS (SELECT FROM api_keys WHERE id = secrets.bound_by AND role = '{Role.ADMIN}')
)"""
_KEPT_HEADERS = f"CASE WHEN {_IS_TRUSTED} THEN secrets.headers ELSE '{{}}' END"
_KEPT_QUERY_PARAMETERS = f"CASE WHEN {_IS_TRUSTED} THEN secrets.query_parameters ELSE '{{}}' END"

logger = logging.getLogger(__name__)


async def upsert(
    connection: Connection,
    at: SecretLocation,
    new: SecretValue,
    api_key_id: UUID | None,
    *,
    is_inline: bool = False,
) -> SecretRecord:
    """Needs a transaction.

    Hosts and headers that another member's key chose are not kept: that key could have stored a placeholder
    with its own hosts, and would get the real value at the next rotation.
    """
    keyring = keyring_of(connection)
    secret = await _SECRET.fetch_optional(
        connection,
        f"""
        INSERT INTO secrets (
            id, organization_id, project_id, sandbox_id, name, key_id, sealed, rate_limit_per_minute,
            metadata, hosts, bound_by, is_inline, headers, query_parameters
        ) VALUES (
            $id, $at.organization_id, $at.project_id, $at.sandbox_id, $at.name, $key_id, $sealed,
            nullif($new.per_minute::integer, 0), coalesce($new.metadata::jsonb, '{{}}'),
            coalesce($new.hosts::text[], '{{}}'), $api_key_id, $is_inline,
            coalesce($new.headers::text[], '{{}}'), coalesce($new.query_parameters::text[], '{{}}')
        )
        ON CONFLICT (organization_id, name, coalesce(sandbox_id, project_id::text, '')) DO UPDATE
        SET key_id = excluded.key_id, sealed = excluded.sealed, updated_at = now(),
            version = secrets.version + 1, metadata = coalesce($new.metadata, secrets.metadata),
            rate_limit_per_minute = nullif(coalesce($new.per_minute, secrets.rate_limit_per_minute), 0),
            hosts = coalesce($new.hosts, secrets.hosts), is_inline = $is_inline,
            headers = coalesce($new.headers, {_KEPT_HEADERS}),
            query_parameters = coalesce($new.query_parameters, {_KEPT_QUERY_PARAMETERS}),
            bound_by = CASE WHEN coalesce($new.hosts, $new.headers, $new.query_parameters) IS NULL
                AND secrets.hosts <> '{{}}' THEN secrets.bound_by ELSE $api_key_id END
        WHERE $new.hosts IS NOT NULL OR secrets.hosts = '{{}}' OR {_IS_TRUSTED}
        RETURNING {_SECRET.columns}
        """,
        id=uuid7(),
        at=at,
        new=new,
        key_id=keyring.current,
        sealed=keyring.seal(new.value, at.context),
        api_key_id=api_key_id,
        is_inline=is_inline,
    )
    if not secret:
        raise Conflict(
            f"another key chose the hosts of the secret {at.name}, so name them with its new value, "
            f"as in `space secret set {at.name} --host HOST`",
            field="hosts",
        )
    query = "SELECT count(*) FROM secrets WHERE organization_id = $owner"
    if await sql.fetch_int(connection, query, owner=at.organization_id) > limits.MAX_SECRETS:
        raise FailedPrecondition(f"an organization may have {limits.MAX_SECRETS} secrets")
    return secret


async def bind(
    connection: Connection,
    at: SecretLocation,
    hosts: list[str],
    headers: list[str] | None,
    query_parameters: list[str] | None,
    key_id: UUID | None,
) -> SecretRecord:
    """Sets where the secret may be sent, and leaves its value."""
    query = f"""
        UPDATE secrets SET hosts = $hosts, bound_by = $api_key_id, updated_at = now(),
            headers = coalesce($headers, {_KEPT_HEADERS}),
            query_parameters = coalesce($parameters, {_KEPT_QUERY_PARAMETERS})
        WHERE {_AT_LOCATION} RETURNING {_SECRET.columns}
    """
    secret = await _SECRET.fetch_optional(
        connection, query, hosts=hosts, headers=headers, parameters=query_parameters, api_key_id=key_id, at=at
    )
    if not secret:
        raise NotFound(f"there is no secret {at.name} in that scope")
    return secret


async def bind_if_own_and_unbound(
    connection: Connection, caller: Caller, secret_id: UUID, hosts: Sequence[str], headers: Sequence[str]
) -> None:
    """E2B's SDKs store a secret without hosts. Only the key that did so may choose them, and only once."""
    query = """
        UPDATE secrets SET hosts = $hosts, headers = $headers
        WHERE (id, bound_by) = ($id, $api_key_id) AND hosts = '{}'
    """
    await sql.execute(connection, query, id=secret_id, api_key_id=caller.key_id, hosts=hosts, headers=headers)


async def lock(connection: Connection, at: SecretLocation) -> SecretRecord:
    """Needs a transaction."""
    if secret := await _SECRET.fetch_optional(
        connection, f"{_SELECT} WHERE {_AT_LOCATION} FOR UPDATE", at=at
    ):
        return secret
    raise NotFound(f"there is no secret {at.name} in that scope")


async def set_rate_limit(connection: Connection, secret_id: UUID, per_minute: int | None) -> SecretRecord:
    query = f"""
        UPDATE secrets SET rate_limit_per_minute = $per_minute, updated_at = now()
        WHERE id = $id RETURNING {_SECRET.columns}
    """
    return await _SECRET.fetch_one(connection, query, id=secret_id, per_minute=per_minute)


async def delete(connection: Connection, at: SecretLocation) -> None:
    """Records the revocation, and forgets the organization's oldest beyond the limit."""
    query = f"""
        WITH deleted AS (
            DELETE FROM secrets WHERE {_AT_LOCATION} RETURNING organization_id, project_id, sandbox_id, name
        )
        INSERT INTO secret_revocations (organization_id, project_id, sandbox_id, name) SELECT * FROM deleted
        ON CONFLICT (organization_id, name, coalesce(sandbox_id, project_id::text, ''))
        DO UPDATE SET revoked_at = now() RETURNING true
    """
    if not await sql.fetch_bool(connection, query, at=at):
        raise NotFound(f"there is no secret {at.name} in that scope")
    query = """
        DELETE FROM secret_revocations WHERE organization_id = $owner AND revoked_at <= (
            SELECT revoked_at FROM secret_revocations WHERE organization_id = $owner
            ORDER BY revoked_at DESC OFFSET $kept LIMIT 1
        )
    """
    await sql.execute(connection, query, owner=at.organization_id, kept=limits.MAX_SECRET_REVOCATIONS)


async def last_revoked_at(connection: Connection, at: SecretLocation) -> datetime | None:
    query = f"SELECT revoked_at FROM secret_revocations WHERE {_AT_LOCATION}"
    revoked_at: datetime | None = await sql.fetch_value(connection, query, at=at)
    return revoked_at


async def list_inline_names(connection: Connection, sandbox_id: str) -> set[str]:
    """An inline secret holds a value that was written out in one of E2B's header rules."""
    query = "SELECT name FROM secrets WHERE sandbox_id = $sandbox_id AND is_inline"
    return set(await sql.fetch_column(connection, query, sandbox_id=sandbox_id))


async def delete_inline(connection: Connection, sandbox_id: str, names: Collection[str]) -> None:
    query = "DELETE FROM secrets WHERE sandbox_id = $sandbox_id AND is_inline AND name = ANY ($names)"
    await sql.execute(connection, query, sandbox_id=sandbox_id, names=list(names))


async def list_page(connection: Connection, caller: Caller, page: PageRequest) -> list[SecretRecord]:
    """Returns the secrets of the caller's organization, its project and that project's sandboxes."""
    query = f"{_SELECT} WHERE {_IS_VISIBLE} AND id::text > $page.after ORDER BY id LIMIT $page.limit"
    return await _SECRET.fetch_all(connection, query, owner=caller, page=page)


async def list_names(connection: Connection, caller: Caller) -> set[str]:
    query = f"SELECT name FROM secrets WHERE {_IS_VISIBLE}"
    return set(await sql.fetch_column(connection, query, owner=caller))


async def list_for_project(
    connection: Connection, caller: Caller, page: PageRequest, id_or_name: str | None = None
) -> list[SecretRecord]:
    """Returns the secrets whose scope is the caller's project, newest first."""
    query = f"""
        {_SELECT} WHERE (organization_id, project_id) = ($caller.organization_id, $caller.project_id)
          AND sandbox_id IS NULL AND coalesce($id_or_name IN (id::text, name), true)
          AND id::text COLLATE "C" < $page.before
        ORDER BY id DESC LIMIT $page.limit
    """
    return await _SECRET.fetch_all(connection, query, caller=caller, page=page, id_or_name=id_or_name)


async def resolve(
    connection: Connection, owner: Caller | SandboxRecord, names: Collection[str]
) -> list[SecretRecord]:
    """Returns, for each name, the secret of the narrowest scope: for a sandbox, or a caller's new one."""
    query = f"""
        SELECT DISTINCT ON (name) {_SECRET.columns} FROM secrets
        WHERE {_IS_VISIBLE} AND (sandbox_id IS NULL OR sandbox_id = $sandbox_id) AND name = ANY ($names)
        ORDER BY name, sandbox_id IS NULL, project_id IS NULL
    """
    sandbox_id = owner.id if isinstance(owner, SandboxRecord) else None
    return await _SECRET.fetch_all(connection, query, owner=owner, sandbox_id=sandbox_id, names=list(names))


async def decrypt_for_sandbox(
    connection: Connection, sandbox: SandboxRecord, names: Collection[str]
) -> dict[str, GrantedSecret]:
    """A secret that cannot be decrypted is left out. No secret of a wider scope takes its place."""
    keyring, granted = keyring_of(connection), {}
    for secret in await resolve(connection, sandbox, names):
        if (value := keyring.open(secret.key_id, secret.sealed, secret.context)) is None:
            logger.error("secret %s does not open with key %s", secret.id, secret.key_id)
        else:
            granted[secret.name] = GrantedSecret(
                str(secret.id),
                value,
                secret.rate_limit_per_minute,
                tuple(secret.hosts),
                tuple(secret.headers),
                tuple(secret.query_parameters),
            )
    return granted


async def lock_table(connection: Connection) -> None:
    """Waits for every write in progress, and keeps others out until the transaction ends."""
    await sql.execute(connection, "LOCK TABLE secrets IN EXCLUSIVE MODE")


async def reencrypt(connection: Connection, keyring: Keyring) -> tuple[int, int]:
    """Puts every secret under the current key. Returns how many it did, and how many it could not decrypt."""
    query = f"{_SELECT} WHERE key_id <> $key_id FOR UPDATE"
    stale = await _SECRET.fetch_all(connection, query, key_id=keyring.current)
    changes = [
        {"id": secret.id, "key_id": keyring.current, "sealed": keyring.seal(value, secret.context)}
        for secret in stale
        if (value := keyring.open(secret.key_id, secret.sealed, secret.context)) is not None
    ]
    query = "UPDATE secrets SET key_id = $key_id, sealed = $sealed WHERE id = $id"
    await sql.execute_many(connection, query, changes)
    return len(changes), len(stale) - len(changes)
