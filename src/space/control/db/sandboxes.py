"""Sandboxes as the database holds them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime, timedelta
from typing import Any
from uuid import UUID

from space.control.db.database import Connection, keyring_of
from space.control.db.encryption import ENV, Encrypted
from space.control.egress.keyring import Keyring
from space.control.tenancy.callers import Caller, in_reach
from space.model import lifecycle, limits
from space.model.deadlines import Deadline
from space.model.errors import NotFound
from space.model.idle import DEFAULT_IDLE_POLICY, IdlePolicy, Source
from space.model.ids import IdKind
from space.model.lifecycle import WITHOUT_MACHINE, OperationKind, State
from space.model.runtimes import Isolation, RuntimeInfo
from space.model.shape import Shape
from space.rpc.worker.messages import MachineSpec
from space.telemetry import tracing

Metadata = dict[str, str | int | bool]


HAS_METADATA = """NOT EXISTS (
    SELECT FROM unnest($1::text[], $2::text[]) AS wanted (key, value)
    WHERE metadata ->> wanted.key IS DISTINCT FROM wanted.value
)"""
"""A condition whose two parameters come from `columns_of`."""


@dataclass(frozen=True)
class Lineage:
    """What a sandbox passes on, through a snapshot, to those made from it."""

    template: str
    template_digest: str
    runtime: str
    isolation: str
    environment: str
    requested: dict[str, int]
    vcpu: int
    memory_mib: int
    disk_mib: int
    env: Encrypted = field(repr=False)
    """`add` encrypts one that is not yet."""
    mounts: list[dict[str, Any]]
    """It has a working copy of each of these volumes. Whether it is their writer, they say."""

    @property
    def spec(self) -> MachineSpec:
        return MachineSpec(
            self.template_digest,
            self.environment,
            Shape(
                self.vcpu, self.memory_mib, self.disk_mib, tuple(mount["size_mib"] for mount in self.mounts)
            ),
        )

    @property
    def offer(self) -> RuntimeInfo:
        return RuntimeInfo(self.runtime, Isolation(self.isolation), self.environment)


LINEAGE = ", ".join(column.name for column in fields(Lineage))
"""Its columns, which sandboxes and snapshots both have."""


@dataclass(frozen=True)
class NewSandboxRecord:
    owner: Caller
    lineage: Lineage
    name: str | None
    metadata: Metadata
    network_policy: dict[str, Any] | None
    idle_policy: IdlePolicy | None
    ends_at: datetime | None
    snapshot_id: str | None = None
    term: Deadline | None = None
    e2b: dict[str, Any] | None = None
    helper_for: str | None = None


@dataclass(frozen=True)
class SandboxRecord(Lineage):
    """One row. The states are those of `State`."""

    id: str
    organization_id: UUID
    project_id: UUID
    name: str | None
    metadata: Metadata
    network_policy: dict[str, Any] | None
    idle_policy: dict[str, Any] | None
    desired_state: str
    state: str
    failure: str | None
    snapshot_id: str | None
    generation: int
    lease_expires_at: datetime | None
    created_at: datetime
    updated_at: datetime
    accessed_at: datetime
    commanded_at: datetime
    review_at: datetime | None
    ends_at: datetime | None
    term: dict[str, Any] | None
    term_ends_at: datetime | None
    e2b: dict[str, Any] | None
    # With defaults, since `space down` reads the rows of a server that is still of the release before.
    node: str | None = None
    pod: str | None = None
    frozen_from: str | None = None
    was_lost: bool = False
    helper_for: str | None = None
    """The id of the build or the volume that Space made it for."""

    @property
    def owner(self) -> Caller:
        return Caller(self.organization_id, self.project_id)

    @property
    def its_term(self) -> Deadline | None:
        return Deadline.decode(self.term) if self.term else None

    @property
    def term_plan(self) -> tuple[datetime, OperationKind] | None:
        term = self.its_term
        return term.next(self.state, self.term_ends_at) if term and self.term_ends_at else None

    @property
    def idle(self) -> IdlePolicy:
        return IdlePolicy.decode(self.idle_policy)

    @property
    def active_at(self) -> dict[Source, datetime]:
        return {Source.ACCESS: self.accessed_at, Source.COMMAND: self.commanded_at}

    def variables(self, keyring: Keyring) -> dict[str, str]:
        return dict(ENV.decrypt(keyring, self.organization_id, self.env))

    def require(self, *states: State, why: str | None = None) -> None:
        state = State.DELETING if self.desired_state == State.DELETED and not self.failure else self.state
        if state not in states:
            message = ": ".join(filter(None, (f"the sandbox is {state}", why or self.failure)))
            raise lifecycle.refusal(message, "sandbox_not_running", state, self.id)


def as_text(metadata: Metadata) -> dict[str, str]:
    """As `HAS_METADATA` compares it."""
    return {
        key: str(value).lower() if isinstance(value, bool) else str(value) for key, value in metadata.items()
    }


def columns_of(pairs: Sequence[tuple[str, str]]) -> tuple[list[str], list[str]]:
    return [key for key, _ in pairs], [value for _, value in pairs]


async def add(
    connection: Connection, draft: NewSandboxRecord, lease: timedelta | None, node: str | None
) -> SandboxRecord:
    idle, lineage = draft.idle_policy or DEFAULT_IDLE_POLICY, draft.lineage
    if lineage.env and not isinstance(lineage.env, str):
        env = ENV.encrypt(keyring_of(connection), draft.owner.organization_id, lineage.env)
        lineage = replace(lineage, env=env)
    [row] = await connection.fetch(
        f"""
        INSERT INTO sandboxes (
            id, organization_id, project_id, name, metadata, network_policy, idle_policy, ends_at,
            desired_state, state, generation, lease_expires_at, review_at, {LINEAGE}, snapshot_id, term, e2b,
            node, helper_for
        ) VALUES (
            $1, $2, $3, $4, $5, $6, $7, $8, 'running', 'creating', 1, now() + $9, least($8, now() + $10),
            $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, $21, $22, $23, $24, $25, $26
        ) RETURNING *
        """,
        *(
            IdKind.SANDBOX.new(),
            draft.owner.organization_id,
            draft.owner.project_id,
            draft.name,
            draft.metadata,
        ),
        *(draft.network_policy, draft.idle_policy and idle.encode(), draft.ends_at, lease),
        idle.first and timedelta(seconds=idle.first.after_s),
        *(getattr(lineage, column.name) for column in fields(Lineage)),
        *(draft.snapshot_id, draft.term and draft.term.encode(), draft.e2b, node, draft.helper_for),
    )
    return SandboxRecord(**row)


async def get(
    connection: Connection, caller: Caller, sandbox_id: str, *, lock: bool = False
) -> SandboxRecord:
    """One that is out of the caller's reach looks the same as none."""
    query = f"SELECT * FROM sandboxes WHERE id = $1 AND {in_reach(2)} AND state <> 'deleted'"
    row = await connection.fetchrow(query + " FOR NO KEY UPDATE" * lock, sandbox_id, *caller.reach)
    if not row:
        raise NotFound(f"there is no sandbox {sandbox_id}")
    tracing.note(sandbox_id=sandbox_id)
    return SandboxRecord(**row)


async def find(connection: Connection, sandbox_id: str) -> SandboxRecord | None:
    """Of any organization, so the caller must check who is asking."""
    row = await connection.fetchrow(
        "SELECT * FROM sandboxes WHERE id = $1 AND state <> 'deleted'", sandbox_id
    )
    return SandboxRecord(**row) if row else None


async def wanted(
    connection: Connection,
    caller: Caller,
    *,
    beyond: str | None,
    limit: int,
    oldest_first: bool,
    states: Sequence[str],
    metadata: Sequence[tuple[str, str]],
    since: datetime | None,
    templates: list[str] | None,
) -> list[SandboxRecord]:
    """Users' own that are not being deleted. A template with no tag stands for any. CASE as in `newest`."""
    further, direction, start = (">", "ASC", "") if oldest_first else ("<", "DESC", "~")
    rows = await connection.fetch(
        f"""
        SELECT * FROM sandboxes
        WHERE organization_id = $3 AND state <> 'deleted' AND id {further} $4 AND CASE WHEN
          {HAS_METADATA} AND desired_state <> 'deleted' AND state = ANY ($5) AND helper_for IS NULL
          AND coalesce(created_at >= $6, true) AND coalesce(project_id = $9, true)
          AND ($7::text[] IS NULL OR $7 && ARRAY(
              SELECT unnest(ARRAY[named, split_part(named, ':', 1), named || ':latest'])
              FROM coalesce(e2b ->> 'snapshot', template) AS named
          ))
        THEN true END
        ORDER BY id {direction} LIMIT $8
        """,
        *(*columns_of(metadata), caller.organization_id, beyond or start, states),
        *(since, templates, limit, caller.only_project),
    )
    return [SandboxRecord(**row) for row in rows]


async def newest(
    connection: Connection,
    caller: Caller,
    *,
    before: str | None,
    limit: int,
    states: Sequence[str],
    name: str | None,
    metadata: Sequence[tuple[str, str]],
) -> list[SandboxRecord]:
    """CASE hides the filters from the planner, which would expect few to pass and so sort every row."""
    rows = await connection.fetch(
        f"""
        SELECT * FROM sandboxes
        WHERE organization_id = $3 AND state <> 'deleted' AND id < $4 AND CASE WHEN
          {HAS_METADATA} AND coalesce(project_id = $8, true)
          AND (cardinality($5::text[]) = 0 OR state = ANY ($5)) AND ($6::text IS NULL OR name = $6)
        THEN true END
        ORDER BY id DESC LIMIT $7
        """,
        *(*columns_of(metadata), caller.organization_id, before or "~", states, name, limit),
        caller.only_project,
    )
    return [SandboxRecord(**row) for row in rows]


async def with_metadata(
    connection: Connection, caller: Caller, metadata: Sequence[tuple[str, str]]
) -> list[str]:
    """The oldest that one batch can hold, of those that are not being deleted."""
    rows = await connection.fetch(
        f"""
        SELECT id FROM sandboxes WHERE {in_reach(3)} AND state <> 'deleted' AND {HAS_METADATA}
          AND (desired_state <> 'deleted' OR state = 'failed')
        ORDER BY id LIMIT $5
        """,
        *(*columns_of(metadata), *caller.reach, limits.MAX_BATCH),
    )
    return [row[0] for row in rows]


async def helpers_for(connection: Connection, build_id: str) -> list[str]:
    """Those that are not being deleted."""
    rows = await connection.fetch(
        "SELECT id FROM sandboxes WHERE helper_for = $1 AND (desired_state <> 'deleted' OR state = 'failed')",
        build_id,
    )
    return [row[0] for row in rows]


async def lock_all(connection: Connection, sandbox_ids: list[str]) -> list[SandboxRecord]:
    """In one order for everyone, so that two callers cannot deadlock."""
    query = "SELECT * FROM sandboxes WHERE id = ANY ($1) AND state <> 'deleted' ORDER BY id FOR NO KEY UPDATE"
    return [SandboxRecord(**row) for row in await connection.fetch(query, sandbox_ids)]


async def set_template(connection: Connection, sandbox_id: str, digest: str, disk_mib: int) -> SandboxRecord:
    query = "UPDATE sandboxes SET template_digest = $2, disk_mib = $3 WHERE id = $1 RETURNING *"
    [row] = await connection.fetch(query, sandbox_id, digest, disk_mib)
    return SandboxRecord(**row)


async def set_idle_policy(
    connection: Connection, sandbox_id: str, policy: IdlePolicy | None
) -> SandboxRecord:
    """It counts from now."""
    [row] = await connection.fetch(
        """
        UPDATE sandboxes SET idle_policy = $2, accessed_at = now(), commanded_at = now(), review_at = now()
        WHERE id = $1 RETURNING *
        """,
        *(sandbox_id, policy and policy.encode()),
    )
    return SandboxRecord(**row)


async def set_term(connection: Connection, sandbox_id: str, term: Deadline, left_s: float | None) -> None:
    await connection.execute(
        """
        UPDATE sandboxes
        SET term = $2, term_ends_at = coalesce(now() + $3, term_ends_at), review_at = now() WHERE id = $1
        """,
        *(sandbox_id, term.encode(), None if left_s is None else timedelta(seconds=left_s)),
    )


async def set_e2b(connection: Connection, sandbox_id: str, changes: dict[str, Any]) -> None:
    query = "UPDATE sandboxes SET e2b = coalesce(e2b, '{}') || $2 WHERE id = $1"
    await connection.execute(query, sandbox_id, changes)


async def next_review(connection: Connection) -> timedelta | None:
    """From now."""
    query = "SELECT min(review_at) - now() FROM sandboxes WHERE state <> 'deleted'"
    left: timedelta | None = await connection.fetchval(query)
    return left


async def take_due(connection: Connection, again_after: timedelta) -> list[SandboxRecord]:
    rows = await connection.fetch(
        """
        UPDATE sandboxes SET review_at = least(now() + $1, CASE WHEN ends_at > now() THEN ends_at END)
        WHERE id IN (
            SELECT id FROM sandboxes
            WHERE review_at < now() AND state <> 'deleted' AND desired_state <> 'deleted'
            LIMIT 200 FOR NO KEY UPDATE SKIP LOCKED
        ) RETURNING *
        """,
        again_after,
    )
    return [SandboxRecord(**row) for row in rows]


async def review_at(connection: Connection, sandbox_id: str, moment: datetime | None) -> None:
    await connection.execute("UPDATE sandboxes SET review_at = $2 WHERE id = $1", sandbox_id, moment)


async def live(connection: Connection) -> list[SandboxRecord]:
    query = "SELECT * FROM sandboxes WHERE state <> ALL ($1) AND state <> 'deleting'"
    return [SandboxRecord(**row) for row in await connection.fetch(query, WITHOUT_MACHINE)]


async def using_secret(connection: Connection, organization_id: UUID, name: str) -> list[SandboxRecord]:
    rows = await connection.fetch(
        """
        SELECT * FROM sandboxes
        WHERE organization_id = $1 AND (state <> ALL ($3) OR frozen_from IS NOT NULL) AND state <> 'deleting'
          AND network_policy @> $2
        """,
        organization_id,
        {"network_credential_rules": [{"credential_header_bindings": [{"credential_reference_id": name}]}]},
        WITHOUT_MACHINE,
    )
    return [SandboxRecord(**row) for row in rows]


async def policy_of(connection: Connection, caller: Caller, sandbox_id: str) -> dict[str, Any] | None:
    """Even if it has been deleted, as long as its row is kept."""
    query = f"SELECT network_policy FROM sandboxes WHERE id = $1 AND {in_reach(2)}"
    if not (row := await connection.fetchrow(query, sandbox_id, *caller.reach)):
        raise NotFound(f"there is no sandbox {sandbox_id}")
    return dict(row[0]) if row[0] else None
