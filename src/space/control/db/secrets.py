"""Queries for secrets. Only `decrypt_for_sandbox` returns values: for a gateway, or a fork."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import fields
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.filters import LAST_ID
from space.control.db.sql import RowMapper
from space.control.egress.keyring import Keyring
from space.control.records.callers import Caller
from space.control.records.sandboxes import SandboxRecord
from space.control.records.secrets import SecretLocation, SecretRecord
from space.model import limits
from space.model.errors import Conflict, FailedPrecondition, NotFound
from space.model.ids import uuid7
from space.model.tenancy import Role
from space.rpc.gateway import GrantedSecret

_SECRET = RowMapper(SecretRecord, "secrets")
_SELECT = f"SELECT {_SECRET.columns} FROM secrets"
_AT_LOCATION = """organization_id = $organization_id AND name = $name
    AND (project_id, sandbox_id) IS NOT DISTINCT FROM ($project_id::uuid, $sandbox_id::text)"""
_IS_VISIBLE = "organization_id = $owner AND coalesce(project_id = $project_id, true)"
# Whether the API key `$api_key_id` may keep the hosts and headers that the stored row has.
_IS_TRUSTED = f"""(
    secrets.bound_by IS NULL OR secrets.bound_by = $api_key_id
    OR EXISTS (SELECT FROM api_keys WHERE id = secrets.bound_by AND role = '{Role.ADMIN}')
)"""

logger = logging.getLogger(__name__)


def _at(location: SecretLocation) -> dict[str, object]:
    return {column.name: getattr(location, column.name) for column in fields(SecretLocation)}


async def upsert(
    connection: Connection,
    keyring: Keyring,
    location: SecretLocation,
    value: str,
    *,
    hosts: Sequence[str] | None,
    key_id: UUID | None,
    headers: Sequence[str] | None = None,
    per_minute: int | None = None,
    metadata: dict[str, str] | None = None,
    is_inline: bool = False,
) -> SecretRecord:
    """An argument of None keeps what was stored; a rate limit of 0 removes it. Needs a transaction.

    Hosts and headers that another member's key chose are not kept: that key could have stored a placeholder
    with its own hosts, and would get the real value at the next rotation.
    """
    secret = await _SECRET.fetch_optional(
        connection,
        f"""
        INSERT INTO secrets (
            id, organization_id, project_id, sandbox_id, name, key_id, sealed, rate_limit_per_minute,
            metadata, hosts, bound_by, is_inline, headers
        ) VALUES (
            $id, $organization_id, $project_id, $sandbox_id, $name, $key_id, $sealed,
            nullif($per_minute::integer, 0), coalesce($metadata::jsonb, '{{}}'),
            coalesce($hosts::text[], '{{}}'), $api_key_id, $is_inline, coalesce($headers::text[], '{{}}')
        )
        ON CONFLICT (organization_id, name, coalesce(sandbox_id, project_id::text, '')) DO UPDATE
        SET key_id = excluded.key_id, sealed = excluded.sealed, updated_at = now(),
            version = secrets.version + 1, metadata = coalesce($metadata, secrets.metadata),
            rate_limit_per_minute = nullif(coalesce($per_minute, secrets.rate_limit_per_minute), 0),
            hosts = coalesce($hosts, secrets.hosts), is_inline = $is_inline,
            headers = coalesce($headers, CASE WHEN {_IS_TRUSTED} THEN secrets.headers ELSE '{{}}' END),
            bound_by = CASE WHEN coalesce($hosts, $headers) IS NULL AND secrets.hosts <> '{{}}'
                THEN secrets.bound_by ELSE $api_key_id END
        WHERE $hosts IS NOT NULL OR secrets.hosts = '{{}}' OR {_IS_TRUSTED}
        RETURNING {_SECRET.columns}
        """,
        id=uuid7(),
        key_id=keyring.current,
        sealed=keyring.seal(value, location.context),
        per_minute=per_minute,
        metadata=metadata,
        hosts=hosts,
        headers=headers,
        api_key_id=key_id,
        is_inline=is_inline,
        **_at(location),
    )
    if not secret:
        raise Conflict(
            f"another key chose the hosts of the secret {location.name}, so name them with its new value, "
            f"as in `space secret set {location.name} --host HOST`",
            field="hosts",
        )
    query = "SELECT count(*) FROM secrets WHERE organization_id = $owner"
    if await sql.fetch_int(connection, query, owner=location.organization_id) > limits.MAX_SECRETS:
        raise FailedPrecondition(f"an organization may have {limits.MAX_SECRETS} secrets")
    return secret


async def bind(
    connection: Connection,
    location: SecretLocation,
    hosts: Sequence[str],
    headers: Sequence[str] | None,
    key_id: UUID | None,
) -> SecretRecord:
    """Sets the hosts and headers that the secret may be sent in, and leaves its value."""
    query = f"""
        UPDATE secrets SET hosts = $hosts, bound_by = $api_key_id, updated_at = now(),
            headers = coalesce($headers, CASE WHEN {_IS_TRUSTED} THEN secrets.headers ELSE '{{}}' END)
        WHERE {_AT_LOCATION} RETURNING {_SECRET.columns}
    """
    secret = await _SECRET.fetch_optional(
        connection, query, hosts=hosts, headers=headers, api_key_id=key_id, **_at(location)
    )
    if not secret:
        raise NotFound(f"there is no secret {location.name} in that scope")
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


async def delete(connection: Connection, location: SecretLocation) -> None:
    query = f"DELETE FROM secrets WHERE {_AT_LOCATION} RETURNING true"
    if not await sql.fetch_bool(connection, query, **_at(location)):
        raise NotFound(f"there is no secret {location.name} in that scope")


async def list_inline_names(connection: Connection, sandbox_id: str) -> set[str]:
    """An inline secret holds a value that was written out in one of E2B's header rules."""
    query = "SELECT name FROM secrets WHERE sandbox_id = $sandbox_id AND is_inline"
    return set(await sql.fetch_column(connection, query, sandbox_id=sandbox_id))


async def delete_inline(connection: Connection, sandbox_id: str, names: Collection[str]) -> None:
    query = "DELETE FROM secrets WHERE sandbox_id = $sandbox_id AND is_inline AND name = ANY ($names)"
    await sql.execute(connection, query, sandbox_id=sandbox_id, names=list(names))


async def list_page(
    connection: Connection, caller: Caller, after: str | None, limit: int
) -> list[SecretRecord]:
    """Returns the secrets of the caller's organization, its project and that project's sandboxes."""
    query = f"{_SELECT} WHERE {_IS_VISIBLE} AND id::text > $after ORDER BY id LIMIT $limit"
    return await _SECRET.fetch_all(
        connection,
        query,
        owner=caller.organization_id,
        project_id=caller.project_id,
        after=after or "",
        limit=limit,
    )


async def list_names(connection: Connection, caller: Caller) -> set[str]:
    query = f"SELECT name FROM secrets WHERE {_IS_VISIBLE}"
    return set(
        await sql.fetch_column(connection, query, owner=caller.organization_id, project_id=caller.project_id)
    )


async def list_for_project(
    connection: Connection,
    caller: Caller,
    *,
    id_or_name: str | None = None,
    before: str | None = None,
    limit: int = 1,
) -> list[SecretRecord]:
    """Returns the secrets whose scope is the caller's project, newest first."""
    return await _SECRET.fetch_all(
        connection,
        f"""
        {_SELECT} WHERE (organization_id, project_id) = ($owner, $project_id) AND sandbox_id IS NULL
          AND coalesce($id_or_name IN (id::text, name), true) AND id::text COLLATE "C" < $before
        ORDER BY id DESC LIMIT $limit
        """,
        owner=caller.organization_id,
        project_id=caller.project_id,
        id_or_name=id_or_name,
        before=before or LAST_ID,
        limit=limit,
    )


async def resolve(
    connection: Connection, owner: Caller | SandboxRecord, names: Collection[str]
) -> list[SecretRecord]:
    """Returns, for each name, the secret of the narrowest scope: for a sandbox, or a caller's new one."""
    return await _SECRET.fetch_all(
        connection,
        f"""
        SELECT DISTINCT ON (name) {_SECRET.columns} FROM secrets
        WHERE {_IS_VISIBLE} AND (sandbox_id IS NULL OR sandbox_id = $sandbox_id) AND name = ANY ($names)
        ORDER BY name, sandbox_id IS NULL, project_id IS NULL
        """,
        owner=owner.organization_id,
        project_id=owner.project_id,
        sandbox_id=owner.id if isinstance(owner, SandboxRecord) else None,
        names=list(names),
    )


async def decrypt_for_sandbox(
    connection: Connection, keyring: Keyring, sandbox: SandboxRecord, names: Collection[str]
) -> dict[str, GrantedSecret]:
    """A secret that cannot be decrypted is left out. No secret of a wider scope takes its place."""
    granted = {}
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
