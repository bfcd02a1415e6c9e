"""Sandboxes as the database holds them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from uuid import UUID

from space.control.database import Connection
from space.model.errors import Conflict, NotFound
from space.model.lifecycle import State
from space.model.shape import Shape
from space.rpc.messages import MachineSpec

Metadata = dict[str, str | int | bool]


@dataclass(frozen=True)
class Sandbox:
    """One row. The states are those of `State`."""

    id: str
    organization_id: UUID
    project_id: UUID
    name: str | None
    template: str
    template_digest: str
    runtime: str
    isolation: str
    environment: str
    requested: dict[str, int]
    vcpu: int
    memory_mib: int
    disk_mib: int
    env: dict[str, str] = field(repr=False)
    metadata: Metadata
    idle_timeout_s: int | None
    network_policy: dict[str, Any] | None
    desired_state: str
    state: str
    failure: str | None
    generation: int
    lease_expires_at: datetime | None
    created_at: datetime
    updated_at: datetime

    @property
    def spec(self) -> MachineSpec:
        return MachineSpec(
            self.template_digest, self.environment, Shape(self.vcpu, self.memory_mib, self.disk_mib)
        )

    def require(self, *states: State) -> None:
        state = State.DELETING if self.desired_state == State.DELETED and not self.failure else self.state
        if state not in states:
            why = f": {self.failure}" if self.failure else ""
            raise Conflict(f"the sandbox is {state}{why}", reason="sandbox_not_running", state=str(state))


async def get(
    connection: Connection, organization_id: UUID, sandbox_id: str, *, lock: bool = False
) -> Sandbox:
    """Another organization's sandbox looks the same as none."""
    query = "SELECT * FROM sandboxes WHERE id = $1 AND organization_id = $2 AND state <> 'deleted'"
    row = await connection.fetchrow(query + " FOR NO KEY UPDATE" * lock, sandbox_id, organization_id)
    if not row:
        raise NotFound(f"there is no sandbox {sandbox_id}")
    return Sandbox(**row)


async def newest(
    connection: Connection,
    organization_id: UUID,
    *,
    before: str | None,
    limit: int,
    states: Sequence[str],
    name: str | None,
    metadata: Sequence[tuple[str, str]],
) -> list[Sandbox]:
    rows = await connection.fetch(
        """
        SELECT * FROM sandboxes
        WHERE organization_id = $1 AND state <> 'deleted' AND id < $2
          AND (cardinality($3::text[]) = 0 OR state = ANY ($3))
          AND ($7::text IS NULL OR name = $7)
          AND NOT EXISTS (
              SELECT FROM unnest($4::text[], $5::text[]) AS wanted (key, value)
              WHERE metadata ->> wanted.key IS DISTINCT FROM wanted.value
          )
        ORDER BY id DESC LIMIT $6
        """,
        *(
            organization_id,
            before or "~",
            states,
            [key for key, _ in metadata],
            [value for _, value in metadata],
            limit,
            name,
        ),
    )
    return [Sandbox(**row) for row in rows]


async def running(connection: Connection) -> dict[str, int]:
    """Their generations, by id."""
    return {
        row[0]: row[1]
        for row in await connection.fetch("SELECT id, generation FROM sandboxes WHERE state = 'running'")
    }


async def live(connection: Connection) -> list[Sandbox]:
    return [
        Sandbox(**row)
        for row in await connection.fetch("SELECT * FROM sandboxes WHERE state IN ('creating', 'running')")
    ]


async def using_secret(connection: Connection, organization_id: UUID, name: str) -> list[Sandbox]:
    rows = await connection.fetch(
        """
        SELECT * FROM sandboxes
        WHERE organization_id = $1 AND state IN ('creating', 'running') AND network_policy @> $2
        """,
        organization_id,
        {"network_credential_rules": [{"credential_header_bindings": [{"credential_reference_id": name}]}]},
    )
    return [Sandbox(**row) for row in rows]


async def policy_of(connection: Connection, organization_id: UUID, sandbox_id: str) -> dict[str, Any] | None:
    """Even if it has been deleted, as long as its row is kept."""
    query = "SELECT network_policy FROM sandboxes WHERE id = $1 AND organization_id = $2"
    if not (row := await connection.fetchrow(query, sandbox_id, organization_id)):
        raise NotFound(f"there is no sandbox {sandbox_id}")
    return dict(row[0]) if row[0] else None


async def ended(connection: Connection, sandbox_ids: list[str]) -> list[str]:
    rows = await connection.fetch(
        """
        SELECT listed FROM unnest($1::text[]) AS listed LEFT JOIN sandboxes ON id = listed
        WHERE id IS NULL OR state IN ('failed', 'deleted')
        """,
        sandbox_ids,
    )
    return [row[0] for row in rows]


async def unwanted(connection: Connection, sandbox_ids: list[str]) -> list[str]:
    """Those that are unknown, or whose deletion is over."""
    rows = await connection.fetch(
        """
        SELECT listed FROM unnest($1::text[]) AS listed LEFT JOIN sandboxes ON id = listed
        WHERE id IS NULL OR state = 'deleted'
        """,
        sandbox_ids,
    )
    return [row[0] for row in rows]


async def mark_failed(connection: Connection, sandbox_id: str, generation: int, why: str) -> None:
    """Unless an operation has taken it over since `generation` was read."""
    await connection.execute(
        """
        UPDATE sandboxes SET state = 'failed', failure = $3, updated_at = now()
        WHERE id = $1 AND generation = $2 AND state = 'running'
        """,
        *(sandbox_id, generation, why),
    )
