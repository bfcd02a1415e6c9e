"""Queries for idempotency keys: a repeated request gets what the first one created."""

from datetime import timedelta
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection, keyring_of
from space.control.db.filters import COMMIT_ASYNCHRONOUSLY
from space.control.keyring import Keyring
from space.control.records.callers import IdempotencyKey
from space.model.errors import IdempotencyConflict

INSERT_UNUSED = """
    INSERT INTO idempotency_keys
        (project_id, route, key, request_digest, resource_id, organization_id, expires_at)
    SELECT $key.project_id, $key.route, $key.text, $signature, $id, $key.organization_id,
        now() + $key_lifetime
    WHERE (SELECT $key.text::text) IS NOT NULL ON CONFLICT DO NOTHING RETURNING true
"""
"""Claims a key that has no row. Only `claim` can tell what an existing row means."""
LIFETIME = timedelta(hours=24)
_OUTCOME_LIFETIME = timedelta(seconds=60)


async def claim(connection: Connection, key: IdempotencyKey | None, resource_id: str) -> str | None:
    """Returns the id that the key already stands for. If there is none, it now stands for `resource_id`.

    Call it first in the transaction that creates the resource: a concurrent duplicate then waits for the
    outcome, and a rollback frees the key.
    """
    if not key:
        return None
    signatures = _signatures(keyring_of(connection), key.organization_id, key.request_digest)
    query = """
        INSERT INTO idempotency_keys AS old
            (project_id, route, key, request_digest, resource_id, organization_id, expires_at)
        VALUES ($key.project_id, $key.route, $key.text, $digest, $id, $key.organization_id,
            now() + $lifetime)
        ON CONFLICT (project_id, route, key) DO UPDATE
        SET request_digest = excluded.request_digest, resource_id = excluded.resource_id,
            expires_at = excluded.expires_at
        WHERE old.expires_at < now()
        RETURNING true
    """
    if await sql.fetch_bool(
        connection, query, key=key, digest=signatures[0], id=resource_id, lifetime=LIFETIME
    ):
        return None
    # The statement above has locked the row, so it is still there.
    query = """
        SELECT request_digest, resource_id FROM idempotency_keys
        WHERE (project_id, route, key) = ($key.project_id, $key.route, $key.text)
    """
    [row] = await sql.fetch_rows(connection, query, key=key)
    if row["request_digest"] not in (*signatures, key.request_digest):
        raise IdempotencyConflict("this Idempotency-Key was already used for a different request")
    return str(row["resource_id"])


async def sign_plain_digests(connection: Connection) -> None:
    """Replaces the plain digests that an earlier release stored with signatures."""
    keyring = keyring_of(connection)
    query = """
        SELECT project_id, route, key, request_digest, organization_id FROM idempotency_keys
        WHERE starts_with(request_digest, 'sha256:')
    """
    changes = [
        dict(row) | {"signature": _signatures(keyring, row["organization_id"], row["request_digest"])[0]}
        for row in await sql.fetch_rows(connection, query)
    ]
    query = """
        UPDATE idempotency_keys SET request_digest = $signature
        WHERE (project_id, route, key, request_digest) = ($project_id, $route, $key, $request_digest)
    """
    await sql.execute_many(connection, query, changes)


def sign(keyring: Keyring, key: IdempotencyKey) -> str:
    return _signatures(keyring, key.organization_id, key.request_digest)[0]


async def claim_unused(connection: Connection, key: IdempotencyKey, attempt: str, *, is_lazy: bool) -> bool:
    """For a request that creates no resource, makes a new key stand for this attempt for a minute."""
    query = f"{INSERT_UNUSED}, {COMMIT_ASYNCHRONOUSLY}" if is_lazy else INSERT_UNUSED
    return await sql.fetch_bool(
        connection,
        query,
        key=key,
        signature=sign(keyring_of(connection), key),
        id=attempt,
        key_lifetime=_OUTCOME_LIFETIME,
    )


async def update_outcome(connection: Connection, resource_id: str, outcome: str) -> None:
    """For a request that creates no resource, makes the key stand for its outcome for a minute."""
    query = """
        UPDATE idempotency_keys SET resource_id = $outcome, expires_at = now() + $lifetime
        WHERE resource_id = $id
    """
    await sql.execute(connection, query, id=resource_id, outcome=outcome, lifetime=_OUTCOME_LIFETIME)


async def update_outcome_lazily(connection: Connection, attempt: str, outcome: str) -> None:
    """The same with an asynchronous commit. If that is lost, a repeat is refused as unfinished."""
    query = f"""
        UPDATE idempotency_keys SET resource_id = $outcome, expires_at = now() + $lifetime
        WHERE resource_id = $id RETURNING {COMMIT_ASYNCHRONOUSLY}
    """
    await sql.execute(connection, query, id=attempt, outcome=outcome, lifetime=_OUTCOME_LIFETIME)


async def delete(connection: Connection, resource_id: str) -> None:
    await sql.execute(connection, "DELETE FROM idempotency_keys WHERE resource_id = $id", id=resource_id)


def _signatures(keyring: Keyring, organization_id: UUID, request_digest: str) -> list[str]:
    """A plain digest would let whoever reads the database test guesses at a request's variables."""
    return keyring.derive("requests", organization_id).signatures(request_digest)
