"""Queries for the named allow lists that an operator has stored, besides those in the settings."""

from collections.abc import Collection
from typing import Any

from space.control.db import sql
from space.control.db.database import Connection
from space.model import tenancy
from space.model.egress.destinations import Destination
from space.model.errors import FailedPrecondition, NotFound


async def get_allow_lists(
    connection: Connection, names: Collection[str] | None = None
) -> dict[str, list[Any]]:
    """Returns the stored JSON of the named profiles, or by default of all."""
    query = """
        SELECT name, allow FROM egress_profiles WHERE coalesce(name = ANY ($names), $names IS NULL)
        ORDER BY name
    """
    return {row[0]: row[1] for row in await sql.fetch_rows(connection, query, names=names)}


async def lock_and_find(connection: Connection, name: str) -> list[Destination] | None:
    """Other changes to profiles wait until the transaction ends. A row's lock could not hold a free name."""
    await sql.execute(connection, "LOCK TABLE egress_profiles IN SHARE ROW EXCLUSIVE MODE")
    stored = (await get_allow_lists(connection, [name])).get(name)
    return None if stored is None else list(map(Destination.model_validate, stored))


async def upsert(connection: Connection, name: str, allow: list[Destination]) -> None:
    query = "SELECT count(*) FROM egress_profiles WHERE name <> $name"
    if await sql.fetch_int(connection, query, name=name) >= tenancy.MAX_STORED_PROFILES:
        raise FailedPrecondition(f"there may be {tenancy.MAX_STORED_PROFILES} egress profiles")
    query = (
        "INSERT INTO egress_profiles VALUES ($name, $allow) ON CONFLICT (name) DO UPDATE SET allow = $allow"
    )
    await sql.execute(connection, query, name=name, allow=[entry.model_dump() for entry in allow])


async def delete(connection: Connection, name: str) -> None:
    query = "DELETE FROM egress_profiles WHERE name = $name RETURNING true"
    if not await sql.fetch_bool(connection, query, name=name):
        raise NotFound(f"there is no egress profile {name}")
