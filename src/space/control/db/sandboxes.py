"""Queries for sandboxes."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from datetime import datetime, timedelta
from uuid import UUID

from space.control.db import sql
from space.control.db.database import Connection
from space.control.db.filters import HAS_METADATA, IN_SCOPE, metadata_filter
from space.control.db.sql import RowMapper
from space.control.records.callers import Caller, PageRequest
from space.control.records.e2b import E2bEgress, E2bPause
from space.control.records.sandboxes import (
    Metadata,
    SandboxConfig,
    SandboxFilter,
    SandboxRecord,
    StoredPolicy,
)
from space.model import limits
from space.model.deadlines import Deadline
from space.model.errors import NotFound
from space.model.idle import ActivitySource, IdlePolicy
from space.model.lifecycle import WITHOUT_MACHINE, OperationKind, State
from space.model.shape import ResourceRequest
from space.telemetry import tracing

_RENAMED = {
    "lifetime_ends_at": "sandboxes.ends_at",
    "deadline": "sandboxes.term",
    "deadline_at": "sandboxes.term_ends_at",
}
SANDBOX = RowMapper(SandboxRecord, "sandboxes", **_RENAMED)
# `space down` runs before an upgrade's migrations, so it reads a column that the last release lacks by way
# of JSON, which gives NULL.
_BEFORE_UPGRADE = RowMapper(
    SandboxRecord,
    "sandboxes",
    **_RENAMED,
    helper_for="to_jsonb(sandboxes) ->> 'helper_for'",
    memory_pressure="to_jsonb(sandboxes) ->> 'memory_pressure'",
    was_stopped_on_request="false",
    host_mounts="coalesce(to_jsonb(sandboxes) -> 'host_mounts', '[]')",
)

CONFIG_COLUMNS = ", ".join(column.name for column in fields(SandboxConfig))
"""The columns that sandboxes and snapshots both have."""
IS_LIVE = "(state <> ALL ($without_machine) OR frozen_from IS NOT NULL) AND state <> 'deleting'"
"""The sandbox has a machine, even a frozen one, and is not being deleted."""

_SELECT = f"SELECT {SANDBOX.columns} FROM sandboxes"
_APPARENT_STATE = """CASE
    WHEN memory_pressure <> 'slowed' AND state IN ('suspending', 'suspended') THEN 'running' ELSE state END"""
_IS_NOT_BEING_DELETED = "(desired_state <> 'deleted' OR state = 'failed')"


async def get(
    connection: Connection, caller: Caller, sandbox_id: str, *, lock: bool = False
) -> SandboxRecord:
    """A sandbox that the caller has no access to gives the same error as one that does not exist."""
    query = f"""
        {_SELECT} WHERE id = $id AND {IN_SCOPE} AND state <> 'deleted' {"FOR NO KEY UPDATE" if lock else ""}
    """
    if not (sandbox := await SANDBOX.fetch_optional(connection, query, id=sandbox_id, caller=caller)):
        raise NotFound(f"there is no sandbox {sandbox_id}")
    tracing.add_ids(sandbox_id=sandbox_id)
    return sandbox


async def find(connection: Connection, sandbox_id: str) -> SandboxRecord | None:
    """Looks in every organization, so the caller must check access."""
    query = f"{_SELECT} WHERE id = $id AND state <> 'deleted'"
    return await SANDBOX.fetch_optional(connection, query, id=sandbox_id)


async def get_policy(connection: Connection, caller: Caller, sandbox_id: str) -> StoredPolicy | None:
    """Also finds a deleted sandbox, for as long as its row is kept."""
    query = f"SELECT network_policy FROM sandboxes WHERE id = $id AND {IN_SCOPE}"
    if not (row := await sql.fetch_row(connection, query, id=sandbox_id, caller=caller)):
        raise NotFound(f"there is no sandbox {sandbox_id}")
    return StoredPolicy(row[0]) if row[0] else None


async def find_policy(connection: Connection, sandbox_id: str) -> StoredPolicy | None:
    query = "SELECT network_policy FROM sandboxes WHERE id = $id"
    stored = await sql.fetch_value(connection, query, id=sandbox_id)
    return StoredPolicy(stored) if stored else None


async def next_grant_revision(connection: Connection) -> int:
    """Returns a number that orders the policies which are sent to gateways."""
    return await sql.fetch_int(connection, "SELECT nextval('grant_revisions')")


async def list_page(
    connection: Connection, caller: Caller, page: PageRequest, wanted: SandboxFilter
) -> list[SandboxRecord]:
    """Returns sandboxes newest first."""
    # CASE hides the filters from the planner, which would expect few rows to pass and so sort them all.
    query = f"""
        {_SELECT} WHERE organization_id = $caller.organization_id AND state <> 'deleted' AND id < $page.before
        AND CASE WHEN
          {HAS_METADATA} AND coalesce(project_id = $caller.only_project, true)
          AND (cardinality($wanted.states::text[]) = 0 OR state = ANY ($wanted.states))
          AND ($wanted.name::text IS NULL OR name = $wanted.name)
        THEN true END
        ORDER BY id DESC LIMIT $page.limit
    """
    return await SANDBOX.fetch_all(
        connection, query, caller=caller, page=page, wanted=wanted, **metadata_filter(wanted.metadata)
    )


async def list_page_for_e2b(
    connection: Connection, caller: Caller, page: PageRequest, wanted: SandboxFilter
) -> list[SandboxRecord]:
    """Leaves out helpers, and sandboxes that are being deleted."""
    # CASE is for the planner, as in `list_page`.
    query = f"""
        {_SELECT} WHERE organization_id = $caller.organization_id AND state <> 'deleted'
        AND {"id > $page.after" if wanted.is_oldest_first else "id < $page.before"} AND CASE WHEN
          {HAS_METADATA} AND desired_state <> 'deleted' AND {_APPARENT_STATE} = ANY ($wanted.states)
          AND helper_for IS NULL AND coalesce(created_at >= $wanted.since, true)
          AND coalesce(project_id = $caller.only_project, true)
          AND ($wanted.templates::text[] IS NULL OR $wanted.templates && ARRAY(
              SELECT unnest(ARRAY[named, split_part(named, ':', 1), named || ':latest'])
              FROM coalesce(e2b ->> 'snapshot', template) AS named
          ))
        THEN true END
        ORDER BY id {"ASC" if wanted.is_oldest_first else "DESC"} LIMIT $page.limit
    """
    return await SANDBOX.fetch_all(
        connection, query, caller=caller, page=page, wanted=wanted, **metadata_filter(wanted.metadata)
    )


async def list_ids_by_metadata(
    connection: Connection, caller: Caller, metadata: Sequence[tuple[str, str]]
) -> list[str]:
    """Returns the oldest matches that are not being deleted, up to the size of a batch."""
    query = f"""
        SELECT id FROM sandboxes
        WHERE {IN_SCOPE} AND state <> 'deleted' AND {HAS_METADATA} AND {_IS_NOT_BEING_DELETED}
        ORDER BY id LIMIT $limit
    """
    return await sql.fetch_column(
        connection, query, limit=limits.MAX_BATCH, caller=caller, **metadata_filter(metadata)
    )


async def list_helper_ids(connection: Connection, build_id: str) -> list[str]:
    query = f"SELECT id FROM sandboxes WHERE helper_for = $build_id AND {_IS_NOT_BEING_DELETED}"
    return await sql.fetch_column(connection, query, build_id=build_id)


async def list_using_secret(connection: Connection, organization_id: UUID, name: str) -> list[SandboxRecord]:
    """Returns the live sandboxes whose policy names the secret."""
    query = f"""
        {_SELECT} WHERE organization_id = $owner AND {IS_LIVE}
        AND (network_policy @> $header OR network_policy @> $parameter)
    """
    header, parameter = (
        {"network_credential_rules": [{bindings: [{"credential_reference_id": name}]}]}
        for bindings in ("credential_header_bindings", "credential_query_bindings")
    )
    return await SANDBOX.fetch_all(
        connection,
        query,
        owner=organization_id,
        header=header,
        parameter=parameter,
        without_machine=WITHOUT_MACHINE,
    )


async def list_using_profile(connection: Connection, name: str) -> list[SandboxRecord]:
    """Returns the live sandboxes whose policy names the egress profile."""
    query = f"{_SELECT} WHERE {IS_LIVE} AND network_policy @> $part"
    part = {"egress": {"profiles": [name]}}
    return await SANDBOX.fetch_all(connection, query, part=part, without_machine=WITHOUT_MACHINE)


async def filter_evacuable(connection: Connection, sandbox_ids: list[str]) -> list[str]:
    """Returns those that have a machine and no pending operation, and whose suspend has not just failed."""
    query = """
        SELECT id FROM sandboxes WHERE id = ANY ($ids) AND state IN ('running', 'paused') AND NOT EXISTS (
            SELECT FROM operations WHERE sandbox_id = sandboxes.id AND (completed_at IS NULL OR (
                kind = $suspend AND state = 'failed' AND completed_at > now() - interval '15 s'
            ))
        )
    """
    return await sql.fetch_column(connection, query, ids=sandbox_ids, suspend=OperationKind.SUSPEND)


async def count_by_state(connection: Connection) -> dict[State, int]:
    query = "SELECT state, count(*) FROM sandboxes WHERE state <> 'deleted' GROUP BY 1"
    return {State(row[0]): row[1] for row in await sql.fetch_rows(connection, query)}


async def lock_all(connection: Connection, sandbox_ids: list[str]) -> list[SandboxRecord]:
    """Locks in the order of the ids, so that two callers cannot deadlock."""
    query = f"{_SELECT} WHERE id = ANY ($ids) AND state <> 'deleted' ORDER BY id FOR NO KEY UPDATE"
    return await SANDBOX.fetch_all(connection, query, ids=sandbox_ids)


async def lock_for_shutdown(connection: Connection) -> list[SandboxRecord]:
    """Locks every sandbox that has a machine. It also works on the schema of the last release."""
    query = f"""
        SELECT {_BEFORE_UPGRADE.columns} FROM sandboxes WHERE state <> ALL ($states) AND state <> 'deleting'
        ORDER BY id FOR NO KEY UPDATE
    """
    return await _BEFORE_UPGRADE.fetch_all(connection, query, states=WITHOUT_MACHINE)


async def update_desired_state(connection: Connection, sandbox_id: str, state: State) -> None:
    query = "UPDATE sandboxes SET desired_state = $state WHERE id = $id"
    await sql.execute(connection, query, id=sandbox_id, state=state)


async def update_template(
    connection: Connection, sandbox_id: str, digest: str, disk_mib: int
) -> SandboxRecord:
    query = f"""
        UPDATE sandboxes SET template_digest = $digest, disk_mib = $disk_mib WHERE id = $id
        RETURNING {SANDBOX.columns}
    """
    return await SANDBOX.fetch_one(connection, query, id=sandbox_id, digest=digest, disk_mib=disk_mib)


async def update_requested(connection: Connection, sandbox_id: str, sizes: ResourceRequest) -> None:
    query = "UPDATE sandboxes SET requested = requested || $sizes WHERE id = $id"
    await sql.execute(connection, query, id=sandbox_id, sizes=sizes.encode())


async def update_metadata_and_policy(
    connection: Connection, sandbox_id: str, metadata: Metadata | None, policy: StoredPolicy | None
) -> None:
    """A metadata of None is left as it is. A policy of None means no network."""
    query = """
        UPDATE sandboxes SET metadata = coalesce($metadata, metadata), network_policy = $policy WHERE id = $id
    """
    await sql.execute(connection, query, id=sandbox_id, metadata=metadata, policy=policy)


async def update_idle_policy(
    connection: Connection, sandbox_id: str, policy: IdlePolicy | None
) -> SandboxRecord:
    """Also restarts the idle clock."""
    query = f"""
        UPDATE sandboxes SET idle_policy = $policy, accessed_at = now(), commanded_at = now(),
        review_at = now()
        WHERE id = $id RETURNING {SANDBOX.columns}
    """
    return await SANDBOX.fetch_one(connection, query, id=sandbox_id, policy=policy)


async def update_deadline(
    connection: Connection, sandbox_id: str, deadline: Deadline, left_s: float | None
) -> None:
    """The deadline is `left_s` from now. With None, it stays when it was."""
    query = """
        UPDATE sandboxes
        SET term = $deadline, term_ends_at = coalesce(now() + $left, term_ends_at), review_at = now()
        WHERE id = $id
    """
    left = None if left_s is None else timedelta(seconds=left_s)
    await sql.execute(connection, query, id=sandbox_id, deadline=deadline, left=left)


async def update_e2b(connection: Connection, sandbox_id: str, change: E2bEgress | E2bPause) -> None:
    """Replaces one part of the sandbox's E2B settings."""
    stored = change if isinstance(change, E2bEgress) else {"version": 1, "paused": change}
    query = "UPDATE sandboxes SET e2b = coalesce(e2b, '{}') || $change WHERE id = $id"
    await sql.execute(connection, query, id=sandbox_id, change=stored)


async def update_activity(
    connection: Connection, activity: Mapping[str, Mapping[ActivitySource, datetime]]
) -> list[str]:
    """Moves the sandboxes' times of last activity on. Skips the rows that are locked, and returns
    their ids.
    """
    return await sql.fetch_column(
        connection,
        """
        WITH free AS (
            SELECT id FROM sandboxes WHERE id = ANY ($ids) FOR NO KEY UPDATE SKIP LOCKED
        ), written AS (
            UPDATE sandboxes
            SET accessed_at = greatest(accessed_at, accessed),
            commanded_at = greatest(commanded_at, commanded)
            FROM unnest($ids::text[], $accessed::timestamptz[], $commanded::timestamptz[])
                AS given (id, accessed, commanded)
            WHERE sandboxes.id = given.id AND given.id IN (SELECT id FROM free)
        )
        SELECT id FROM sandboxes WHERE id = ANY ($ids) AND id NOT IN (SELECT id FROM free)
        """,
        ids=list(activity),
        accessed=[times[ActivitySource.ACCESS] for times in activity.values()],
        commanded=[times[ActivitySource.COMMAND] for times in activity.values()],
    )


async def time_until_next_review(connection: Connection) -> timedelta | None:
    query = "SELECT min(review_at) - now() FROM sandboxes WHERE state <> 'deleted'"
    left: timedelta | None = await sql.fetch_value(connection, query)
    return left


async def claim_due_reviews(connection: Connection, retry_after: timedelta) -> list[SandboxRecord]:
    query = f"""
        UPDATE sandboxes SET review_at = least(now() + $delay, CASE WHEN ends_at > now() THEN ends_at END)
        WHERE id IN (
            SELECT id FROM sandboxes
            WHERE review_at < now() AND state <> 'deleted' AND desired_state <> 'deleted'
            LIMIT 200 FOR NO KEY UPDATE SKIP LOCKED
        ) RETURNING {SANDBOX.columns}
    """
    return await SANDBOX.fetch_all(connection, query, delay=retry_after)


async def update_review_time(connection: Connection, sandbox_id: str, at: datetime | None) -> None:
    await sql.execute(connection, "UPDATE sandboxes SET review_at = $at WHERE id = $id", id=sandbox_id, at=at)
