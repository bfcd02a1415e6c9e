"""Queries for the warm pools that an operator has set, besides those in the settings."""

from datetime import datetime
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.sql import RowMapper
from space.control.records.pools import CreateCounts, PoolRecord
from space.model import tenancy
from space.model.errors import FailedPrecondition
from space.model.ids import IdKind, uuid7
from space.settings import PoolSetting

_POOL = RowMapper(PoolRecord, "pools", organization="organizations.name")
_COUNTS = RowMapper(
    CreateCounts,
    "sandboxes",
    creates="count(*)",
    hits="count(*) FILTER (WHERE result #>> '{controller_response,start}' = 'pool')",
)


async def list_all(connection: Connection) -> list[PoolRecord]:
    query = f"""
        SELECT {_POOL.columns} FROM pools JOIN organizations ON organizations.id = organization_id
        ORDER BY pools.id
    """
    return await _POOL.fetch_all(connection, query)


async def lock_table(connection: Connection) -> None:
    """Keeps other writers out until the transaction ends."""
    await sql.execute(connection, "LOCK TABLE pools IN SHARE ROW EXCLUSIVE MODE")


async def insert(connection: Connection, organization_id: UUID, setting: PoolSetting) -> None:
    if await sql.fetch_int(connection, "SELECT count(*) FROM pools") >= tenancy.MAX_POOLS:
        raise FailedPrecondition(f"there may be {tenancy.MAX_POOLS} pools")
    query = "INSERT INTO pools VALUES ($id, $owner, $setting)"
    await sql.execute(connection, query, id=uuid7(), owner=organization_id, setting=setting.model_dump())


async def delete(connection: Connection, pool_ids: list[UUID]) -> None:
    await sql.execute(connection, "DELETE FROM pools WHERE id = ANY ($ids)", ids=pool_ids)


async def count_creates(connection: Connection, since: datetime) -> list[CreateCounts]:
    """Counts the users' successful creates that a pool could have served."""
    query = f"""
        SELECT {_COUNTS.columns} FROM operations JOIN sandboxes ON sandboxes.id = sandbox_id
        WHERE operations.id > $after AND kind = 'create_sandbox' AND operations.state = 'succeeded'
          AND operations.snapshot_id IS NULL AND mounts = '[]' AND host_mounts = '[]' AND helper_for IS NULL
        GROUP BY 1, 2, 3, 4, 5
    """
    return await _COUNTS.fetch_all(connection, query, after=IdKind.OPERATION.min_at(since))
