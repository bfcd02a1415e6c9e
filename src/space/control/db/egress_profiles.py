"""The named allow lists that an operator has stored, beside those of the settings."""

from collections.abc import Collection
from typing import Any

from space.control.db.database import Connection
from space.control.db.sandboxes import SandboxRecord
from space.model import tenancy
from space.model.egress.destinations import Destination
from space.model.errors import FailedPrecondition, NotFound
from space.model.lifecycle import WITHOUT_MACHINE


async def stored(connection: Connection, names: Collection[str] | None = None) -> dict[str, list[Any]]:
    query = (
        "SELECT name, allow FROM egress_profiles WHERE coalesce(name = ANY ($1), $1 IS NULL) ORDER BY name"
    )
    return {row[0]: row[1] for row in await connection.fetch(query, names)}


async def put(connection: Connection, name: str, allow: list[Destination]) -> None:
    query = "SELECT count(*) FROM egress_profiles WHERE name <> $1"
    if await connection.fetchval(query, name) >= tenancy.MAX_STORED_PROFILES:
        raise FailedPrecondition(f"there may be {tenancy.MAX_STORED_PROFILES} egress profiles")
    await connection.execute(
        "INSERT INTO egress_profiles VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET allow = $2",
        *(name, [entry.model_dump() for entry in allow]),
    )


async def delete(connection: Connection, name: str) -> None:
    if not await connection.fetchval("DELETE FROM egress_profiles WHERE name = $1 RETURNING true", name):
        raise NotFound(f"there is no egress profile {name}")


async def users(connection: Connection, name: str) -> list[SandboxRecord]:
    """Those that have a machine."""
    rows = await connection.fetch(
        """
        SELECT * FROM sandboxes
        WHERE (state <> ALL ($2) OR frozen_from IS NOT NULL) AND state <> 'deleting' AND network_policy @> $1
        """,
        *({"egress": {"profiles": [name]}}, WITHOUT_MACHINE),
    )
    return [SandboxRecord(**row) for row in rows]
