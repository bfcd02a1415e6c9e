"""Queries for volumes, and for the sandbox that writes to each."""

from datetime import datetime, timedelta

import asyncpg

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.filters import IN_SCOPE
from space.control.db.sandboxes import SANDBOX
from space.control.db.sql import RowMapper
from space.control.records.callers import Caller, PageRequest
from space.control.records.sandboxes import SandboxRecord
from space.control.records.volumes import VolumeRecord
from space.model import limits
from space.model.errors import Conflict, FailedPrecondition, NotFound
from space.model.text import printable
from space.rpc.worker.messages import SavedVolume, VolumeAttachment

_VOLUME = RowMapper(
    VolumeRecord,
    "volumes",
    project="(SELECT name FROM projects WHERE id = volumes.project_id)",
    writer_name="(SELECT name FROM sandboxes WHERE id = volumes.writer_id)",
)
_SELECT = f"SELECT {_VOLUME.columns} FROM volumes"


async def insert(
    connection: Connection, caller: Caller, volume_id: str, name: str, size_mib: int
) -> VolumeRecord:
    query = "SELECT count(name) FROM volumes WHERE organization_id = $owner"
    if await sql.fetch_int(connection, query, owner=caller.organization_id) >= limits.MAX_VOLUMES:
        raise FailedPrecondition(f"an organization may have {limits.MAX_VOLUMES} volumes")
    query = f"""
        INSERT INTO volumes (id, organization_id, project_id, name, size_mib)
        VALUES ($id, $caller.organization_id, $caller.project_id, $name, $size) RETURNING {_VOLUME.columns}
    """
    try:
        return await _VOLUME.fetch_one(
            connection, query, id=volume_id, caller=caller, name=name, size=size_mib
        )
    except asyncpg.UniqueViolationError:
        raise Conflict(f"there is already a volume named {name}", field="name") from None


async def get(connection: Connection, caller: Caller, id_or_name: str, *, lock: bool = False) -> VolumeRecord:
    """A name is looked up in the caller's own project."""
    query = f"""
        {_SELECT} WHERE {IN_SCOPE} AND name IS NOT NULL
          AND (id = lower($id_or_name) OR (name, project_id) = ($id_or_name, $caller.project_id))
        {"FOR NO KEY UPDATE" if lock else ""}
    """
    if not (volume := await _VOLUME.fetch_optional(connection, query, caller=caller, id_or_name=id_or_name)):
        raise NotFound(f"there is no volume {printable(id_or_name)}")
    return volume


async def find(connection: Connection, volume_id: str) -> VolumeRecord | None:
    """Looks in every organization, so the caller must check access."""
    query = f"{_SELECT} WHERE id = $id AND name IS NOT NULL"
    return await _VOLUME.fetch_optional(connection, query, id=volume_id)


async def get_owner(connection: Connection, volume_id: str) -> Caller:
    """Returns the caller that a request with the volume's own token acts for."""
    query = "SELECT organization_id, project_id FROM volumes WHERE id = $id"
    if not (row := await sql.fetch_row(connection, query, id=volume_id)):
        raise NotFound(f"there is no volume {volume_id}")
    return Caller(row["organization_id"], row["project_id"])


async def list_page(connection: Connection, caller: Caller, page: PageRequest) -> list[VolumeRecord]:
    query = f"""
        {_SELECT} WHERE {IN_SCOPE} AND name IS NOT NULL AND id < $page.before
        ORDER BY id DESC LIMIT $page.limit
    """
    return await _VOLUME.fetch_all(connection, query, caller=caller, page=page)


async def update_size(connection: Connection, volume_id: str, size_mib: int) -> None:
    query = "UPDATE volumes SET size_mib = $size WHERE id = $id"
    await sql.execute(connection, query, id=volume_id, size=size_mib)


async def delete(connection: Connection, volume_id: str) -> None:
    """Removes the volume's name. The garbage collector removes its data, and then its row."""
    await sql.execute(connection, "UPDATE volumes SET name = NULL WHERE id = $id", id=volume_id)


async def detach_writer(connection: Connection, volume: VolumeRecord) -> None:
    """The writer's further changes will never be saved. Needs a transaction."""
    # Locks the writer's row first, as a delete does. A delete in progress may be saving the volume.
    query = "SELECT desired_state = 'deleted' AND state <> 'failed' FROM sandboxes WHERE id = $id FOR SHARE"
    if await sql.fetch_bool(connection, query, id=volume.writer_id):
        raise Conflict(f"its writer {volume.writer_id} is being deleted, which releases it")
    query = "UPDATE volumes SET writer_id = NULL WHERE id = $id AND writer_id = $writer_id"
    await sql.execute(connection, query, id=volume.id, writer_id=volume.writer_id)


async def set_writer(connection: Connection, sandbox: SandboxRecord) -> None:
    query = "UPDATE volumes SET writer_id = $writer_id, checked_at = now(), mark = '' WHERE id = ANY ($ids)"
    ids = [mount.volume_id for mount in sandbox.writable_mounts]
    await sql.execute(connection, query, writer_id=sandbox.id, ids=ids)


async def list_attachments(
    connection: Connection,
    sandbox: SandboxRecord,
    *,
    only_written: bool = False,
    copied_at: datetime | None = None,
) -> list[VolumeAttachment]:
    """`copied_at` is the time of the snapshot that a crash has taken the sandbox's working copies back to."""
    query = f"{_SELECT} WHERE id = ANY ($ids) AND name IS NOT NULL"
    found = await _VOLUME.fetch_all(connection, query, ids=[mount.volume_id for mount in sandbox.mounts])
    saved_at = {volume.id: volume.saved_at for volume in found if volume.saved_at}
    last_saves = {volume.id: volume.last_save for volume in found}
    marks = {volume.id: volume.mark for volume in found if volume.writer_id == sandbox.id}
    outdated = {each for each, at in saved_at.items() if each in marks and copied_at and at > copied_at}
    return [
        VolumeAttachment(
            index,
            mount.volume_id,
            mount.name,
            mount.path,
            mount.is_read_only,
            is_saved=mount.volume_id in saved_at,
            mark=marks.get(mount.volume_id, ""),
            is_outdated=mount.volume_id in outdated,
            last_save=last_saves.get(mount.volume_id, 0),
        )
        for index, mount in enumerate(sandbox.mounts)
        if mount.volume_id in marks or not only_written
    ]


async def claim_due_writers(connection: Connection, interval: timedelta) -> list[SandboxRecord]:
    """Returns the writers with no operation in progress whose volumes have not been checked for that long."""
    query = f"""
        WITH due AS (
            UPDATE volumes SET checked_at = now() WHERE id IN (
                SELECT volumes.id FROM volumes JOIN sandboxes ON sandboxes.id = writer_id
                WHERE checked_at <= now() - $interval::interval AND lease_expires_at IS NULL AND NOT was_lost
                  AND state IN ('running', 'paused', 'suspended', 'stopped', 'failed')
                FOR NO KEY UPDATE OF volumes SKIP LOCKED
            ) RETURNING writer_id
        )
        SELECT {SANDBOX.columns} FROM sandboxes WHERE id IN (SELECT writer_id FROM due)
    """
    return await SANDBOX.fetch_all(connection, query, interval=interval)


async def update_after_backup(
    connection: Connection,
    sandbox_id: str,
    volume_id: str,
    outcome: SavedVolume,
    began_at: datetime,
    extra_delay: timedelta,
) -> bool:
    """Returns whether the volume still exists."""
    failure = outcome.failure and f"the latest changes of {sandbox_id} are not saved yet: {outcome.failure}"
    await sql.execute(
        connection,
        """
        UPDATE volumes
        SET stored_bytes = coalesce($outcome.stored_bytes, stored_bytes), failure = $failure,
            mark = $outcome.mark, last_save = coalesce($outcome.number, last_save),
            checked_at = now() + $delay,
            saved_at = CASE WHEN $outcome.stored_bytes::bigint IS NULL THEN saved_at ELSE $began_at END
        WHERE id = $id AND writer_id = $writer_id
        """,
        id=volume_id,
        writer_id=sandbox_id,
        outcome=outcome,
        failure=failure,
        began_at=began_at,
        delay=extra_delay,
    )
    return await sql.fetch_bool(connection, "SELECT true FROM volumes WHERE id = $id", id=volume_id)


async def release_writer(
    connection: Connection, sandbox_id: str, volume_id: str, outcome: SavedVolume
) -> None:
    """Records the writer's last save, and frees the volume for another."""
    failure = outcome.failure and f"the changes of {sandbox_id} were not saved: {outcome.failure}"
    query = """
        UPDATE volumes
        SET stored_bytes = coalesce($outcome.stored_bytes, stored_bytes), failure = $failure,
            saved_at = CASE WHEN $outcome.stored_bytes IS NULL THEN saved_at ELSE now() END,
            last_save = coalesce($outcome.number, last_save), writer_id = NULL
        WHERE id = $id AND writer_id = $writer_id
    """
    await sql.execute(connection, query, id=volume_id, writer_id=sandbox_id, outcome=outcome, failure=failure)


async def list_deleted_ids(connection: Connection) -> list[str]:
    return await sql.fetch_column(connection, "SELECT id FROM volumes WHERE name IS NULL LIMIT 1000")


async def purge(connection: Connection, volume_id: str) -> None:
    """Removes the row of a volume whose data is gone."""
    await sql.execute(connection, "DELETE FROM volumes WHERE id = $id", id=volume_id)
