"""Volumes as the database holds them, and who writes to each."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

import asyncpg

from space.control.db import quotas
from space.control.db.database import Connection
from space.control.db.sandboxes import SandboxRecord
from space.control.tenancy.callers import Caller, in_reach
from space.model import limits
from space.model.errors import Conflict, FailedPrecondition, InvalidRequest, NotFound
from space.model.tenancy import Quota
from space.model.text import printable
from space.model.volumes import MountRequest
from space.rpc.worker.messages import SavedVolume, VolumeAttachment


@dataclass(frozen=True)
class VolumeRecord:
    """One row."""

    id: str
    organization_id: UUID
    project_id: UUID
    name: str
    size_mib: int
    writer_id: str | None
    stored_bytes: int | None
    saved_at: datetime | None
    failure: str | None
    checked_at: datetime
    mark: str
    last_save: int
    created_at: datetime


class Unsaved(FailedPrecondition):
    """A sandbox was not deleted, since that would have lost its changes to a volume."""


async def add(
    connection: Connection, caller: Caller, volume_id: str, name: str, size_mib: int
) -> VolumeRecord:
    query = "SELECT count(name) FROM volumes WHERE organization_id = $1"
    if await connection.fetchval(query, caller.organization_id) >= limits.MAX_VOLUMES:
        raise FailedPrecondition(f"an organization may have {limits.MAX_VOLUMES} volumes")
    try:
        [row] = await connection.fetch(
            """
            INSERT INTO volumes (id, organization_id, project_id, name, size_mib)
            VALUES ($1, $2, $3, $4, $5) RETURNING *
            """,
            *(volume_id, caller.organization_id, caller.project_id, name, size_mib),
        )
    except asyncpg.UniqueViolationError:
        raise Conflict(f"there is already a volume named {name}", field="name") from None
    await quotas.enforce(connection, caller.organization_id, Quota.STORAGE)
    return VolumeRecord(**row)


async def get(connection: Connection, caller: Caller, named: str, *, lock: bool = False) -> VolumeRecord:
    """By its id, or by its name in the caller's own project."""
    row = await connection.fetchrow(
        f"SELECT * FROM volumes WHERE {in_reach(3)} AND name IS NOT NULL"
        + " AND (id = lower($1) OR (name, project_id) = ($1, $2))"
        + " FOR NO KEY UPDATE" * lock,
        *(named, caller.project_id, *caller.reach),
    )
    if not row:
        raise NotFound(f"there is no volume {printable(named)}")
    return VolumeRecord(**row)


async def owner_of(connection: Connection, volume_id: str) -> Caller:
    """For whoever has shown the volume's own token."""
    row = await connection.fetchrow(
        "SELECT organization_id, project_id FROM volumes WHERE id = $1", volume_id
    )
    if not row:
        raise NotFound(f"there is no volume {volume_id}")
    return Caller(**row)


async def newest(
    connection: Connection, caller: Caller, before: str | None, limit: int
) -> list[VolumeRecord]:
    rows = await connection.fetch(
        f"""
        SELECT * FROM volumes WHERE {in_reach(1)} AND name IS NOT NULL AND id < $3
        ORDER BY id DESC LIMIT $4
        """,
        *(*caller.reach, before or "~", limit),
    )
    return [VolumeRecord(**row) for row in rows]


async def grow(connection: Connection, caller: Caller, named: str, size_mib: int) -> VolumeRecord:
    volume = await get(connection, caller, named, lock=True)
    if size_mib < volume.size_mib:
        raise InvalidRequest(f"a volume cannot shrink, and this has {volume.size_mib} MiB", field="size_mib")
    _require_free(volume)
    await connection.execute("UPDATE volumes SET size_mib = $2 WHERE id = $1", volume.id, size_mib)
    await quotas.enforce(connection, caller.organization_id, Quota.STORAGE)
    return await get(connection, caller, volume.id)


async def delete(connection: Connection, caller: Caller, named: str) -> None:
    _require_free(volume := await get(connection, caller, named, lock=True))
    await connection.execute("UPDATE volumes SET name = NULL WHERE id = $1", volume.id)


async def take_away(connection: Connection, caller: Caller, named: str) -> VolumeRecord:
    """From its writer, whose further changes will never be saved. Needs a transaction."""
    volume = await get(connection, caller, named)
    # The writer's row first, as a delete takes it. One that is under way may be saving the volume.
    query = "SELECT desired_state = 'deleted' AND state <> 'failed' FROM sandboxes WHERE id = $1 FOR SHARE"
    if await connection.fetchval(query, volume.writer_id):
        raise Conflict(f"its writer {volume.writer_id} is being deleted, which releases it")
    await connection.execute(
        "UPDATE volumes SET writer_id = NULL WHERE id = $1 AND writer_id = $2", volume.id, volume.writer_id
    )
    return await get(connection, caller, volume.id)


async def reserve(
    connection: Connection, caller: Caller, asked: Sequence[MountRequest]
) -> list[dict[str, Any]]:
    """A new sandbox's `mounts`. The volumes stay locked for `claim`, in the same transaction."""
    try:
        ids = [(await get(connection, caller, mount.volume)).id for mount in asked]
        # In one order for everyone, so that two creates cannot deadlock.
        found = {each: await get(connection, caller, each, lock=True) for each in sorted(ids)}
    except NotFound as error:
        raise InvalidRequest(error.message, field="volume_mounts") from None
    if len(found) < len(ids):
        raise InvalidRequest("volume_mounts: a volume is mounted twice", field="volume_mounts")
    mounts = []
    for mount, volume in zip(asked, (found[each] for each in ids), strict=True):
        if not mount.is_read_only:
            _require_free(volume)
        known = {"volume_id": volume.id, "name": volume.name, "size_mib": volume.size_mib}
        mounts.append(known | {"path": mount.path, "is_read_only": mount.is_read_only})
    return mounts


async def claim(connection: Connection, sandbox: SandboxRecord) -> None:
    written = [mount["volume_id"] for mount in sandbox.mounts if not mount["is_read_only"]]
    query = "UPDATE volumes SET writer_id = $1, checked_at = now(), mark = '' WHERE id = ANY ($2)"
    await connection.execute(query, sandbox.id, written)


async def mounts_of(
    connection: Connection,
    sandbox: SandboxRecord,
    *,
    only_written: bool = False,
    copied_at: datetime | None = None,
) -> list[VolumeAttachment]:
    """`copied_at` is the time of the snapshot that a crash has taken its working copies back to."""
    rows = await connection.fetch(
        "SELECT * FROM volumes WHERE id = ANY ($1) AND name IS NOT NULL",
        [mount["volume_id"] for mount in sandbox.mounts],
    )
    saved = {row["id"]: row["saved_at"] for row in rows if row["saved_at"]}
    last_saves = {row["id"]: row["last_save"] for row in rows}
    marks = {row["id"]: row["mark"] for row in rows if row["writer_id"] == sandbox.id}
    outdated = {each for each, at in saved.items() if each in marks and copied_at and at > copied_at}
    return [
        VolumeAttachment(
            index,
            volume_id,
            mount["name"],
            mount["path"],
            mount["is_read_only"],
            is_saved=volume_id in saved,
            mark=marks.get(volume_id, ""),
            is_outdated=volume_id in outdated,
            last_save=last_saves.get(volume_id, 0),
        )
        for index, mount in enumerate(sandbox.mounts)
        if (volume_id := mount["volume_id"]) in marks or not only_written
    ]


async def take_due_writers(connection: Connection, interval: timedelta) -> list[SandboxRecord]:
    """Those at rest whose volumes nobody has looked at for that long."""
    rows = await connection.fetch(
        """
        WITH due AS (
            UPDATE volumes SET checked_at = now() WHERE id IN (
                SELECT volumes.id FROM volumes JOIN sandboxes ON sandboxes.id = writer_id
                WHERE checked_at <= now() - $1::interval AND lease_expires_at IS NULL AND NOT was_lost
                  AND state IN ('running', 'paused', 'suspended', 'stopped', 'failed')
                FOR NO KEY UPDATE OF volumes SKIP LOCKED
            ) RETURNING writer_id
        )
        SELECT * FROM sandboxes WHERE id IN (SELECT writer_id FROM due)
        """,
        interval,
    )
    return [SandboxRecord(**row) for row in rows]


async def note_backup(
    connection: Connection,
    sandbox_id: str,
    volume_id: str,
    outcome: SavedVolume,
    began_at: datetime,
    rest: timedelta,
) -> bool:
    """Whether the volume still exists."""
    await connection.execute(
        """
        UPDATE volumes
        SET stored_bytes = coalesce($3, stored_bytes), failure = $4, mark = $5,
            last_save = coalesce($8, last_save),
            saved_at = CASE WHEN $3 IS NULL THEN saved_at ELSE $6 END, checked_at = now() + $7
        WHERE id = $1 AND writer_id = $2
        """,
        volume_id,
        sandbox_id,
        outcome.stored_bytes,
        outcome.failure and f"the latest changes of {sandbox_id} are not saved yet: {outcome.failure}",
        outcome.mark,
        began_at,
        rest,
        outcome.number,
    )
    return bool(await connection.fetchval("SELECT true FROM volumes WHERE id = $1", volume_id))


async def release(connection: Connection, sandbox_id: str, volume_id: str, outcome: SavedVolume) -> None:
    await connection.execute(
        """
        UPDATE volumes
        SET writer_id = NULL, stored_bytes = coalesce($3, stored_bytes), failure = $4,
            saved_at = CASE WHEN $3 IS NULL THEN saved_at ELSE now() END, last_save = coalesce($5, last_save)
        WHERE id = $1 AND writer_id = $2
        """,
        *(volume_id, sandbox_id, outcome.stored_bytes),
        outcome.failure and f"the changes of {sandbox_id} were not saved: {outcome.failure}",
        outcome.number,
    )


async def deleted(connection: Connection) -> list[str]:
    return [row[0] for row in await connection.fetch("SELECT id FROM volumes WHERE name IS NULL LIMIT 1000")]


async def forget(connection: Connection, volume_id: str) -> None:
    await connection.execute("DELETE FROM volumes WHERE id = $1", volume_id)


def _require_free(volume: VolumeRecord) -> None:
    if volume.writer_id:
        raise Conflict(
            f"{volume.writer_id} writes to volume {volume.name}; deleting that sandbox saves and releases it",
            reason="volume_in_use",
            sandbox_id=volume.writer_id,
        )
