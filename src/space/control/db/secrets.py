"""Secrets as the database holds them. Only `of_sandbox` gives values out: for a gateway, or a fork."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from uuid import UUID

from space.control.db.database import Connection
from space.control.db.sandboxes import SandboxRecord
from space.control.egress.keyring import Keyring
from space.control.tenancy.callers import Caller
from space.model import limits
from space.model.errors import Conflict, FailedPrecondition, NotFound
from space.model.ids import uuid7
from space.model.tenancy import Role
from space.rpc.gateway import GrantedSecret

# Of the row `old`: whether the key in the parameter {0} may build on its hosts and headers.
_IS_TRUSTED = f"""(
    old.bound_by IS NULL OR old.bound_by = {{0}}
    OR EXISTS (SELECT FROM api_keys WHERE id = old.bound_by AND role = '{Role.ADMIN}')
)"""

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SecretLocation:
    """A secret's name and scope. With no project and no sandbox, it is the whole organization's."""

    organization_id: UUID
    project_id: UUID | None
    sandbox_id: str | None
    name: str

    @property
    def context(self) -> str:
        return f"{self.organization_id}/{self.project_id}/{self.sandbox_id}/{self.name}"


@dataclass(frozen=True)
class SecretRecord(SecretLocation):
    id: UUID
    key_id: str
    sealed: bytes = field(repr=False)
    rate_limit_per_minute: int | None
    created_at: datetime
    updated_at: datetime
    version: int
    metadata: dict[str, str]
    hosts: list[str]
    bound_by: UUID | None
    is_inline: bool
    headers: list[str]


async def put(
    connection: Connection,
    keyring: Keyring,
    place: SecretLocation,
    value: str,
    *,
    hosts: Sequence[str] | None,
    key_id: UUID | None,
    headers: Sequence[str] | None = None,
    per_minute: int | None = None,
    metadata: dict[str, str] | None = None,
    is_inline: bool = False,
) -> SecretRecord:
    """Needs a transaction. None keeps what was there; a rate limit of 0 removes it.

    Hosts and headers that another member's key chose are not kept: it could have stored a stand-in with its
    own, and would get the real value at the next rotation.
    """
    is_trusted = _IS_TRUSTED.format("$11")
    row = await connection.fetchrow(
        f"""
        INSERT INTO secrets AS old (
            id, organization_id, project_id, sandbox_id, name, key_id, sealed, rate_limit_per_minute,
            metadata, hosts, bound_by, is_inline, headers
        ) VALUES (
            $1, $2, $3, $4, $5, $6, $7, nullif($8::integer, 0),
            coalesce($9::jsonb, '{{}}'), coalesce($10::text[], '{{}}'), $11, $12,
            coalesce($13::text[], '{{}}')
        )
        ON CONFLICT (organization_id, name, coalesce(sandbox_id, project_id::text, '')) DO UPDATE
        SET key_id = excluded.key_id, sealed = excluded.sealed, updated_at = now(),
            version = old.version + 1, metadata = coalesce($9, old.metadata),
            rate_limit_per_minute = nullif(coalesce($8, old.rate_limit_per_minute), 0),
            hosts = coalesce($10, old.hosts), is_inline = $12,
            headers = coalesce($13, CASE WHEN {is_trusted} THEN old.headers ELSE '{{}}' END),
            bound_by = CASE WHEN coalesce($10, $13) IS NULL AND old.hosts <> '{{}}'
                THEN old.bound_by ELSE $11 END
        WHERE $10 IS NOT NULL OR old.hosts = '{{}}' OR {is_trusted}
        RETURNING *
        """,
        *(uuid7(), place.organization_id, place.project_id, place.sandbox_id, place.name),
        *(keyring.current, keyring.seal(value, place.context), per_minute, metadata),
        *(hosts, key_id, is_inline, headers),
    )
    if not row:
        raise Conflict(
            f"another key chose the hosts of the secret {place.name}, so name them with its new value, "
            f"as in `space secret set {place.name} --host HOST`",
            field="hosts",
        )
    count = await connection.fetchval(
        "SELECT count(*) FROM secrets WHERE organization_id = $1", place.organization_id
    )
    if count > limits.MAX_SECRETS:
        raise FailedPrecondition(f"an organization may have {limits.MAX_SECRETS} secrets")
    return SecretRecord(**row)


async def bind(
    connection: Connection,
    place: SecretLocation,
    hosts: Sequence[str],
    headers: Sequence[str] | None,
    key_id: UUID | None,
) -> SecretRecord:
    row = await connection.fetchrow(
        f"""
        UPDATE secrets AS old SET hosts = $5, bound_by = $6, updated_at = now(),
            headers = coalesce($7, CASE WHEN {_IS_TRUSTED.format("$6")} THEN old.headers ELSE '{{}}' END)
        WHERE organization_id = $1 AND name = $2
          AND (project_id, sandbox_id) IS NOT DISTINCT FROM ($3::uuid, $4::text)
        RETURNING *
        """,
        *(place.organization_id, place.name, place.project_id, place.sandbox_id, hosts, key_id, headers),
    )
    if not row:
        raise NotFound(f"there is no secret {place.name} in that scope")
    return SecretRecord(**row)


async def bind_if_own_and_unbound(
    connection: Connection, caller: Caller, secret_id: UUID, hosts: Sequence[str], headers: Sequence[str]
) -> None:
    """E2B's SDKs store a secret without hosts. Only the key that did so may choose them, and only once."""
    query = "UPDATE secrets SET hosts = $3, headers = $4 WHERE (id, bound_by) = ($1, $2) AND hosts = '{}'"
    await connection.execute(query, secret_id, caller.key_id, hosts, headers)


async def delete(connection: Connection, place: SecretLocation) -> None:
    found = await connection.fetchval(
        """
        DELETE FROM secrets
        WHERE organization_id = $1 AND name = $2
          AND (project_id, sandbox_id) IS NOT DISTINCT FROM ($3::uuid, $4::text)
        RETURNING true
        """,
        *(place.organization_id, place.name, place.project_id, place.sandbox_id),
    )
    if not found:
        raise NotFound(f"there is no secret {place.name} in that scope")


async def inline_names(connection: Connection, sandbox_id: str) -> set[str]:
    query = "SELECT name FROM secrets WHERE sandbox_id = $1 AND is_inline"
    return {row[0] for row in await connection.fetch(query, sandbox_id)}


async def forget_inline(connection: Connection, sandbox_id: str, names: Collection[str]) -> None:
    await connection.execute(
        "DELETE FROM secrets WHERE sandbox_id = $1 AND is_inline AND name = ANY ($2)", sandbox_id, list(names)
    )


async def visible(
    connection: Connection, caller: Caller, after: str | None, limit: int
) -> list[SecretRecord]:
    rows = await connection.fetch(
        """
        SELECT * FROM secrets
        WHERE organization_id = $1 AND coalesce(project_id = $2, true) AND id::text > $3
        ORDER BY id LIMIT $4
        """,
        *(caller.organization_id, caller.project_id, after or "", limit),
    )
    return [SecretRecord(**row) for row in rows]


async def names(connection: Connection, caller: Caller) -> set[str]:
    query = "SELECT name FROM secrets WHERE organization_id = $1 AND coalesce(project_id = $2, true)"
    return {row[0] for row in await connection.fetch(query, caller.organization_id, caller.project_id)}


async def of_project(
    connection: Connection,
    caller: Caller,
    *,
    named: str | None = None,
    before: str | None = None,
    limit: int = 1,
) -> list[SecretRecord]:
    """Newest first. `named` is an id or a name."""
    rows = await connection.fetch(
        """
        SELECT * FROM secrets
        WHERE (organization_id, project_id) = ($1, $2) AND sandbox_id IS NULL
          AND coalesce($3 IN (id::text, name), true) AND id::text COLLATE "C" < $4
        ORDER BY id DESC LIMIT $5
        """,
        *(caller.organization_id, caller.project_id, named, before or "~", limit),
    )
    return [SecretRecord(**row) for row in rows]


async def narrowest(
    connection: Connection, owner: Caller | SandboxRecord, names: Collection[str]
) -> list[SecretRecord]:
    """For each name, the one that a sandbox gets, or that a caller's new sandbox would."""
    rows = await connection.fetch(
        """
        SELECT DISTINCT ON (name) * FROM secrets
        WHERE organization_id = $1 AND coalesce(project_id = $2, true)
          AND (sandbox_id IS NULL OR sandbox_id = $3) AND name = ANY ($4)
        ORDER BY name, sandbox_id IS NULL, project_id IS NULL
        """,
        owner.organization_id,
        owner.project_id,
        owner.id if isinstance(owner, SandboxRecord) else None,
        list(names),
    )
    return [SecretRecord(**row) for row in rows]


async def of_sandbox(
    connection: Connection, keyring: Keyring, sandbox: SandboxRecord, names: Collection[str]
) -> dict[str, GrantedSecret]:
    """If the narrowest of a name does not open, no wider one stands in."""
    opened = {}
    for stored in await narrowest(connection, sandbox, names):
        if (value := keyring.open(stored.key_id, stored.sealed, stored.context)) is None:
            logger.error("secret %s does not open with key %s", stored.id, stored.key_id)
        else:
            opened[stored.name] = GrantedSecret(
                str(stored.id),
                value,
                stored.rate_limit_per_minute,
                tuple(stored.hosts),
                tuple(stored.headers),
            )
    return opened


async def reseal(connection: Connection, keyring: Keyring) -> tuple[int, int]:
    """Puts every secret under the current key. Returns how many were, and how many did not open."""
    rows = await connection.fetch("SELECT * FROM secrets WHERE key_id <> $1 FOR UPDATE", keyring.current)
    changes = [
        (stored.id, keyring.current, keyring.seal(value, stored.context))
        for stored in (SecretRecord(**row) for row in rows)
        if (value := keyring.open(stored.key_id, stored.sealed, stored.context)) is not None
    ]
    await connection.executemany("UPDATE secrets SET key_id = $2, sealed = $3 WHERE id = $1", changes)
    return len(changes), len(rows) - len(changes)
