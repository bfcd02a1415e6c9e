"""Template builds as the database holds them: their state, their logs and their cache."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any, TypeVar
from uuid import UUID

from space.control.db.database import Connection, keyring_of
from space.control.db.encryption import BUILD_LOG
from space.model import limits
from space.model.errors import Conflict, NotFound, OperationFailed, RateLimited, SpaceError
from space.model.template import names_image

T = TypeVar("T")

ALIVE_FOR = timedelta(seconds=30)
"""For an api that hangs, or whose host is cut off: it keeps its lock."""
CACHE_KEPT = timedelta(days=7)

_STOPPED = OperationFailed("the server was stopped during the build; start it again")


class BuildState(StrEnum):
    BUILDING = "building"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELED = "canceled"


@dataclass(frozen=True)
class BuildRecord:
    """One row."""

    id: str
    organization_id: UUID
    template: str
    is_stock: bool
    state: str
    digest: str | None
    error: dict[str, Any] | None
    created_at: datetime
    alive_at: datetime
    completed_at: datetime | None
    runner: int | None
    is_cleared: bool

    @property
    def is_import(self) -> bool:
        """Of an image, for its first use. `template` is then the image's full name."""
        return names_image(self.template)

    @property
    def failure(self) -> str | None:
        """For whoever waited for it. It names the template or the image."""
        if not self.error:
            return None
        why: str = self.error["message"]
        if self.is_import:
            return why if self.template in why else f"{self.template} could not be imported: {why}"
        return f"{self.template} could not be built: {why}"


@dataclass(frozen=True)
class CachedStep:
    snapshot_id: str | None = None
    digest: str | None = None


async def add(
    connection: Connection,
    organization_id: UUID,
    build_id: str,
    template: str,
    is_stock: bool,
    runner: int | None = None,
) -> BuildRecord:
    """For a stock template that is being built already, that build. Needs a transaction."""
    running = await lock_unfinished(connection, organization_id)
    is_import = names_image(template)
    alike = [build for build in running if (build.is_stock, build.is_import) == (is_stock, is_import)]
    if is_stock and (same := [build for build in alike if build.template == template]):
        return same[0]
    if is_import and len(alike) >= limits.MAX_IMPORTS_UNDER_WAY:
        raise RateLimited(f"the organization is already importing {limits.MAX_IMPORTS_UNDER_WAY} images")
    if not is_stock and not is_import and len(alike) >= limits.MAX_BUILDS_AT_ONCE:
        raise RateLimited(f"the organization already has {limits.MAX_BUILDS_AT_ONCE} builds under way")
    row = await connection.fetchrow(
        """
        INSERT INTO builds (id, organization_id, template, is_stock, runner, state)
        VALUES ($1, $2, $3, $4, $5, 'building') ON CONFLICT DO NOTHING RETURNING *
        """,
        *(build_id, organization_id, template, is_stock, runner),
    )
    if not row:
        raise Conflict("the build has been started already")
    return BuildRecord(**row)


async def lock_unfinished(connection: Connection, organization_id: UUID) -> list[BuildRecord]:
    """No other is added until the transaction ends."""
    await connection.execute("SELECT FROM organizations WHERE id = $1 FOR NO KEY UPDATE", organization_id)
    return await unfinished(connection, organization_id)


async def unfinished(connection: Connection, organization_id: UUID) -> list[BuildRecord]:
    query = "SELECT * FROM builds WHERE organization_id = $1 AND completed_at IS NULL"
    return [BuildRecord(**row) for row in await connection.fetch(query, organization_id)]


async def get(connection: Connection, organization_id: UUID, build_id: str) -> BuildRecord:
    query = "SELECT * FROM builds WHERE id = $1 AND organization_id = $2"
    if not (row := await connection.fetchrow(query, build_id, organization_id)):
        raise NotFound(f"there is no build {build_id}")
    return BuildRecord(**row)


async def newest(
    connection: Connection, organization_id: UUID, before: str | None, limit: int
) -> list[BuildRecord]:
    query = "SELECT * FROM builds WHERE organization_id = $1 AND id < $2 ORDER BY id DESC LIMIT $3"
    return [
        BuildRecord(**row) for row in await connection.fetch(query, organization_id, before or "~", limit)
    ]


async def of_template(connection: Connection, organization_id: UUID, name: str) -> list[BuildRecord]:
    query = "SELECT * FROM builds WHERE organization_id = $1 AND split_part(template, ':', 1) = $2"
    return [BuildRecord(**row) for row in await connection.fetch(query, organization_id, name)]


async def finish(
    connection: Connection, build_id: str, state: BuildState, digest: str | None, error: SpaceError | None
) -> bool:
    """False if it had ended already."""
    return bool(
        await connection.fetchval(
            """
            UPDATE builds SET state = $2, digest = $3, error = $4, completed_at = now()
            WHERE id = $1 AND completed_at IS NULL RETURNING true
            """,
            *(build_id, state, digest, error and error.to_json()),
        )
    )


async def write_log(connection: Connection, build_id: str, sequence: int, text: str) -> bool:
    """Whether the build is still wanted. It also shows that its server lives."""
    owner = await _owner(connection, build_id) if text else None
    encrypted = BUILD_LOG.encrypt(keyring_of(connection), owner, [text]) if owner else None
    return bool(
        await connection.fetchval(
            """
            WITH logged AS (
                INSERT INTO build_logs (build_id, sequence, text, lines)
                SELECT $1, $2, $3, $4 WHERE $3::jsonb IS NOT NULL
                ON CONFLICT (build_id, sequence) DO UPDATE SET text = $3, lines = $4
            )
            UPDATE builds SET alive_at = now() WHERE id = $1 RETURNING completed_at IS NULL
            """,
            build_id,
            sequence,
            encrypted,
            text.count("\n"),
        )
    )


async def read_log(connection: Connection, build_id: str, after: int) -> list[tuple[int, str]]:
    query = "SELECT sequence, text FROM build_logs WHERE build_id = $1 AND sequence > $2 ORDER BY 1 LIMIT 100"
    rows = await connection.fetch(query, build_id, after)
    return await _decrypted(connection, build_id, [(row["sequence"], row["text"]) for row in rows])


async def read_lines(
    connection: Connection, build_id: str, skip: int, limit: int
) -> list[tuple[datetime, str]]:
    rows = await connection.fetch(
        """
        SELECT created_at, text, through - lines AS before FROM (
            SELECT *, sum(lines) OVER (ORDER BY sequence) AS through FROM build_logs WHERE build_id = $1
        ) AS counted WHERE through > $2 AND through - lines < $2 + $3 ORDER BY sequence
        """,
        *(build_id, skip, limit),
    )
    entries = await _decrypted(connection, build_id, [(row["created_at"], row["text"]) for row in rows])
    lines = [(at, line) for at, text in entries for line in text.split("\n")[:-1]]
    return lines[skip - rows[0]["before"] :][:limit] if rows else []


async def _decrypted(
    connection: Connection, build_id: str, entries: list[tuple[T, object]]
) -> list[tuple[T, str]]:
    """Each text is stored as a list of one, which tells plaintext from the string that is its encryption."""
    if not entries or not (owner := await _owner(connection, build_id)):
        return []
    keyring = keyring_of(connection)
    return [(label, BUILD_LOG.decrypt(keyring, owner, stored)[0]) for label, stored in entries]


async def _owner(connection: Connection, build_id: str) -> UUID | None:
    owner: UUID | None = await connection.fetchval(
        "SELECT organization_id FROM builds WHERE id = $1", build_id
    )
    return owner


async def hold_runner_lock(connection: Connection, runner: int) -> None:
    """Until the connection ends. Shared, so that an earlier connection that lingers is not in the way."""
    await connection.execute("SELECT pg_advisory_lock_shared($1)", runner)


async def without_runner(connection: Connection, own_runner: int) -> list[tuple[str, datetime]]:
    """The id and `alive_at` of each unfinished build whose api does not hold its lock."""
    rows = await connection.fetch(
        """
        WITH others AS MATERIALIZED (SELECT * FROM builds WHERE completed_at IS NULL AND runner <> $1)
        SELECT id, alive_at FROM others WHERE pg_try_advisory_xact_lock(runner)
        """,
        own_runner,
    )
    return [(row["id"], row["alive_at"]) for row in rows]


async def fail_abandoned(connection: Connection, build_ids: list[str]) -> None:
    """These, and any that has long shown no sign of life."""
    await connection.execute(
        """
        UPDATE builds SET state = 'failed', error = $1, completed_at = now()
        WHERE completed_at IS NULL AND (id = ANY ($2) OR alive_at < now() - $3::interval)
        """,
        *(_STOPPED.to_json(), build_ids, ALIVE_FOR),
    )


async def fail_all(connection: Connection) -> list[str]:
    """As the whole installation stops. Returns their ids."""
    build_ids = [row[0] for row in await connection.fetch("SELECT id FROM builds WHERE completed_at IS NULL")]
    await fail_abandoned(connection, build_ids)
    return build_ids


async def of_runner(connection: Connection, runner: int) -> list[str]:
    query = "SELECT id FROM builds WHERE completed_at IS NULL AND runner = $1"
    return [row[0] for row in await connection.fetch(query, runner)]


async def uncleared(connection: Connection) -> list[BuildRecord]:
    query = "SELECT * FROM builds WHERE NOT is_cleared AND completed_at IS NOT NULL"
    return [BuildRecord(**row) for row in await connection.fetch(query)]


async def mark_cleared(connection: Connection, build_id: str) -> None:
    await connection.execute("UPDATE builds SET is_cleared = true WHERE id = $1", build_id)


async def release_waiting(connection: Connection, build_id: str) -> list[str]:
    """Ends the leases of the sandboxes that wait for a failed build, since their api may have gone with it.

    None has a machine, and a holder that still lives is overtaken by the next generation.
    """
    rows = await connection.fetch(
        """
        UPDATE sandboxes SET lease_expires_at = NULL WHERE id IN (
            SELECT id FROM sandboxes WHERE state = 'creating' AND id IN (
                SELECT sandbox_id FROM operations WHERE completed_at IS NULL AND arguments ->> 'build_id' = $1
            ) ORDER BY id FOR NO KEY UPDATE
        ) RETURNING id
        """,
        build_id,
    )
    return [row[0] for row in rows]


async def recall(connection: Connection, organization_id: UUID, key: str) -> CachedStep | None:
    row = await connection.fetchrow(
        """
        WITH found AS (
            UPDATE build_cache SET used_at = now()
            WHERE (organization_id, key) = ($1, $2)
              AND NOT EXISTS (SELECT FROM snapshots WHERE id = snapshot_id AND name IS NULL)
            RETURNING snapshot_id, digest
        ), used AS (
            UPDATE templates SET used_at = now() WHERE digest IN (SELECT digest FROM found)
        )
        SELECT * FROM found
        """,
        *(organization_id, key),
    )
    return CachedStep(**row) if row else None


async def remember(connection: Connection, organization_id: UUID, key: str, result: CachedStep) -> None:
    await connection.execute(
        """
        WITH replaced AS (
            UPDATE snapshots SET name = NULL
            WHERE id IN (SELECT snapshot_id FROM build_cache WHERE (organization_id, key) = ($1, $2))
        )
        INSERT INTO build_cache (organization_id, key, snapshot_id, digest)
        VALUES ($1, $2, $3, $4) ON CONFLICT (organization_id, key)
        DO UPDATE SET snapshot_id = $3, digest = $4, used_at = now()
        """,
        *(organization_id, key, result.snapshot_id, result.digest),
    )


async def drop_cache(connection: Connection, organization_id: UUID | None) -> None:
    """All of one organization's; or with None, whatever has long been unused."""
    await connection.execute(
        """
        WITH dropped AS (
            DELETE FROM build_cache WHERE coalesce(organization_id = $1, used_at < now() - $2::interval)
            RETURNING snapshot_id
        )
        UPDATE snapshots SET name = NULL WHERE id IN (SELECT snapshot_id FROM dropped)
        """,
        *(organization_id, CACHE_KEPT),
    )
