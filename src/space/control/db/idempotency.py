"""Idempotency keys: a repeated request gets what the first one made."""

from dataclasses import dataclass
from uuid import UUID

from space.control.db.database import Connection, keyring_of
from space.control.egress.keyring import Keyring
from space.model.errors import IdempotencyConflict


@dataclass(frozen=True)
class IdempotencyKey:
    organization_id: UUID
    project_id: UUID
    route: str
    text: str
    request_digest: str


async def earlier(connection: Connection, key: IdempotencyKey | None, resource_id: str) -> str | None:
    """The id that this key already stands for; if None, it now stands for `resource_id`.

    Call it first in the transaction that makes the resource: a twin request then waits for the outcome,
    and a refusal frees the key.
    """
    if not key:
        return None
    scope = (key.project_id, key.route, key.text)
    signatures = _signatures(keyring_of(connection), key.organization_id, key.request_digest)
    taken = await connection.fetchval(
        """
        INSERT INTO idempotency_keys AS old
            (project_id, route, key, request_digest, resource_id, organization_id, expires_at)
        VALUES ($1, $2, $3, $4, $5, $6, now() + interval '24 hours')
        ON CONFLICT (project_id, route, key) DO UPDATE
        SET request_digest = excluded.request_digest, resource_id = excluded.resource_id,
            expires_at = excluded.expires_at
        WHERE old.expires_at < now()
        RETURNING true
        """,
        *(*scope, signatures[0], resource_id, key.organization_id),
    )
    if taken:
        return None
    # The statement above has locked the row, so it is still there.
    [(request_digest, first_id)] = await connection.fetch(
        """
        SELECT request_digest, resource_id FROM idempotency_keys
        WHERE (project_id, route, key) = ($1, $2, $3)
        """,
        *scope,
    )
    if request_digest not in (*signatures, key.request_digest):
        raise IdempotencyConflict("this Idempotency-Key was already used for a different request")
    return str(first_id)


async def sign_plain_digests(connection: Connection) -> None:
    """Those that an earlier release stored."""
    keyring = keyring_of(connection)
    rows = await connection.fetch(
        """
        SELECT project_id, route, key, request_digest, organization_id FROM idempotency_keys
        WHERE starts_with(request_digest, 'sha256:')
        """
    )
    await connection.executemany(
        """
        UPDATE idempotency_keys SET request_digest = $5
        WHERE (project_id, route, key, request_digest) = ($1, $2, $3, $4)
        """,
        [(*key, digest, _signatures(keyring, owner, digest)[0]) for *key, digest, owner in rows],
    )


def _signatures(keyring: Keyring, organization_id: UUID, request_digest: str) -> list[str]:
    """A plain digest would let whoever reads the database test guesses at a request's variables."""
    return keyring.derive("requests", organization_id).signatures(request_digest)


async def settle(connection: Connection, resource_id: str, outcome: str) -> None:
    """For work that makes no resource: for a minute, the key stands for how it went."""
    await connection.execute(
        """
        UPDATE idempotency_keys SET resource_id = $2, expires_at = now() + interval '60 s'
        WHERE resource_id = $1
        """,
        *(resource_id, outcome),
    )


async def forget(connection: Connection, resource_id: str) -> None:
    await connection.execute("DELETE FROM idempotency_keys WHERE resource_id = $1", resource_id)
