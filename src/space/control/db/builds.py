"""Queries for template builds. A build's runner is the key of the advisory lock that its api holds."""

from dataclasses import asdict
from datetime import datetime, timedelta
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection, keyring_of
from space.control.db.sql import RowMapper
from space.control.records.builds import BuildRecord, BuildState, SavedDockerfile
from space.control.records.callers import PageRequest
from space.control.records.encryption import DOCKERFILE
from space.model import limits
from space.model.errors import Conflict, NotFound, OperationFailed, RateLimited, SpaceError
from space.model.template import names_image

_HEARTBEAT_TIMEOUT = timedelta(seconds=30)
"""An api that hangs, or whose host is cut off, keeps its lock. Its builds fail after this long."""
_STOPPED = OperationFailed("the server was stopped during the build; start it again")

_BUILD = RowMapper(BuildRecord, "builds")
_SELECT = f"SELECT {_BUILD.columns} FROM builds"


async def insert(
    connection: Connection,
    organization_id: UUID,
    build_id: str,
    template: str,
    is_stock: bool,
    runner: int | None = None,
) -> BuildRecord:
    """If the stock template is being built already, returns that build instead. Needs a transaction."""
    running = await lock_unfinished(connection, organization_id)
    is_import = names_image(template)
    same_kind = [build for build in running if (build.is_stock, build.is_import) == (is_stock, is_import)]
    if is_stock and (same := [build for build in same_kind if build.template == template]):
        return same[0]
    limit = limits.MAX_IMPORTS_UNDER_WAY if is_import else limits.MAX_BUILDS_UNDER_WAY
    if not is_stock and len(same_kind) >= limit:
        # Programs for E2B's API wait and try again if they find these words.
        raise RateLimited(
            f"the organization has reached the maximum number of concurrent "
            f"{'imports' if is_import else 'builds'}: {limit} are running or waiting"
        )
    # The time is read under the lock, so that no build is committed ahead of one that has its turn.
    query = f"""
        INSERT INTO builds (id, organization_id, template, is_stock, runner, state, created_at)
        VALUES ($id, $owner, $template, $is_stock, $runner, 'building', clock_timestamp())
        ON CONFLICT DO NOTHING RETURNING {_BUILD.columns}
    """
    build = await _BUILD.fetch_optional(
        connection,
        query,
        id=build_id,
        owner=organization_id,
        template=template,
        is_stock=is_stock,
        runner=runner,
    )
    if not build:
        raise Conflict("the build has been started already")
    return build


async def lock_unfinished(connection: Connection, organization_id: UUID) -> list[BuildRecord]:
    """Returns the unfinished builds, and keeps others from being inserted until the transaction ends."""
    query = "SELECT FROM organizations WHERE id = $id FOR NO KEY UPDATE"
    await sql.execute(connection, query, id=organization_id)
    return await list_unfinished(connection, organization_id)


async def list_unfinished(connection: Connection, organization_id: UUID) -> list[BuildRecord]:
    query = f"{_SELECT} WHERE organization_id = $owner AND completed_at IS NULL ORDER BY created_at, id"
    return await _BUILD.fetch_all(connection, query, owner=organization_id)


async def keep_alive(connection: Connection, build_ids: list[str]) -> None:
    """The heartbeat of builds that wait for their turn."""
    query = """
        UPDATE builds SET alive_at = now() WHERE id IN (
            SELECT id FROM builds WHERE id = ANY ($ids) AND alive_at < now() - interval '1.5 s'
            FOR NO KEY UPDATE SKIP LOCKED
        )
    """
    await sql.execute(connection, query, ids=build_ids)


async def get(connection: Connection, organization_id: UUID, build_id: str) -> BuildRecord:
    query = f"{_SELECT} WHERE id = $id AND organization_id = $owner"
    if not (build := await _BUILD.fetch_optional(connection, query, id=build_id, owner=organization_id)):
        raise NotFound(f"there is no build {build_id}")
    return build


async def save_dockerfile(connection: Connection, build: BuildRecord, dockerfile: SavedDockerfile) -> None:
    encrypted = DOCKERFILE.encrypt(keyring_of(connection), build.organization_id, asdict(dockerfile))
    query = "UPDATE builds SET dockerfile = $dockerfile WHERE id = $build.id"
    await sql.execute(connection, query, build=build, dockerfile=encrypted)


async def get_dockerfile(connection: Connection, build: BuildRecord) -> SavedDockerfile:
    query = "SELECT dockerfile FROM builds WHERE id = $build.id"
    if not (stored := await sql.fetch_value(connection, query, build=build)):
        raise NotFound(f"{build.id} has no saved Dockerfile")
    return SavedDockerfile(**DOCKERFILE.decrypt(keyring_of(connection), build.organization_id, stored))


async def list_page(connection: Connection, organization_id: UUID, page: PageRequest) -> list[BuildRecord]:
    query = f"""
        {_SELECT} WHERE organization_id = $owner AND id < $page.before ORDER BY id DESC LIMIT $page.limit
    """
    return await _BUILD.fetch_all(connection, query, owner=organization_id, page=page)


async def list_for_template(connection: Connection, organization_id: UUID, name: str) -> list[BuildRecord]:
    query = f"{_SELECT} WHERE organization_id = $owner AND split_part(template, ':', 1) = $name"
    return await _BUILD.fetch_all(connection, query, owner=organization_id, name=name)


async def finish(
    connection: Connection, build_id: str, state: BuildState, digest: str | None, error: SpaceError | None
) -> bool:
    """Returns False if the build had ended already."""
    query = """
        UPDATE builds SET state = $state, digest = $digest, error = $error, completed_at = now()
        WHERE id = $id AND completed_at IS NULL RETURNING true
    """
    return await sql.fetch_bool(
        connection, query, id=build_id, state=state, digest=digest, error=error and error.to_json()
    )


async def lock_runner(connection: Connection, runner: int) -> None:
    """Holds the lock until the connection ends. It is shared, so a lingering connection does not block it."""
    await sql.execute(connection, "SELECT pg_advisory_lock_shared($runner)", runner=runner)


async def list_orphaned(connection: Connection, own_runner: int) -> list[tuple[str, datetime]]:
    """Returns the id and last heartbeat of each unfinished build whose api does not hold its lock."""
    query = """
        WITH others AS MATERIALIZED (
            SELECT id, alive_at, runner FROM builds WHERE completed_at IS NULL AND runner <> $runner
        )
        SELECT id, alive_at FROM others WHERE pg_try_advisory_xact_lock(runner)
    """
    return [(row[0], row[1]) for row in await sql.fetch_rows(connection, query, runner=own_runner)]


async def fail_abandoned(connection: Connection, build_ids: list[str]) -> None:
    """Fails these builds, and any whose heartbeat has timed out."""
    query = """
        UPDATE builds SET state = 'failed', error = $error, completed_at = now()
        WHERE completed_at IS NULL AND (id = ANY ($ids) OR alive_at < now() - $timeout::interval)
    """
    await sql.execute(connection, query, error=_STOPPED.to_json(), ids=build_ids, timeout=_HEARTBEAT_TIMEOUT)


async def fail_all(connection: Connection) -> list[str]:
    """Fails every unfinished build when the installation stops, and returns their ids."""
    build_ids = await sql.fetch_column(connection, "SELECT id FROM builds WHERE completed_at IS NULL")
    await fail_abandoned(connection, build_ids)
    return build_ids


async def list_ids_for_runner(connection: Connection, runner: int) -> list[str]:
    query = "SELECT id FROM builds WHERE completed_at IS NULL AND runner = $runner"
    return await sql.fetch_column(connection, query, runner=runner)


async def list_needing_cleanup(connection: Connection) -> list[BuildRecord]:
    return await _BUILD.fetch_all(connection, f"{_SELECT} WHERE NOT is_cleared AND completed_at IS NOT NULL")


async def mark_cleaned_up(connection: Connection, build_id: str) -> None:
    await sql.execute(connection, "UPDATE builds SET is_cleared = true WHERE id = $id", id=build_id)


async def release_waiting_sandboxes(connection: Connection, build_id: str) -> list[str]:
    """Ends the leases of the sandboxes that wait for a failed build, since their api may have gone with it.

    None of them has a machine, and a lease holder that still lives is fenced by the next generation.
    """
    query = """
        UPDATE sandboxes SET lease_expires_at = NULL WHERE id IN (
            SELECT id FROM sandboxes WHERE state = 'creating' AND id IN (
                SELECT sandbox_id FROM operations
                WHERE completed_at IS NULL AND arguments ->> 'build_id' = $build_id
            ) ORDER BY id FOR NO KEY UPDATE
        ) RETURNING id
    """
    return await sql.fetch_column(connection, query, build_id=build_id)
