"""Queries that start and finish an operation, under a lease on its sandbox."""

from datetime import timedelta

from space.control.db import notify, sql
from space.control.db.database import Connection
from space.control.db.operations import OPERATION
from space.control.db.sandboxes import SANDBOX
from space.control.records.leases import OperationLease, Outcome, SandboxLocation
from space.control.records.operations import SNAPSHOTTING_KINDS, OperationCause, OperationRecord, ResultRecord
from space.model.deadlines import STORING_KINDS
from space.model.errors import SpaceError
from space.model.lifecycle import TRANSITIONS, OperationKind, OperationState, State

LEASE = timedelta(seconds=10)
REVIEW_AGAIN_AFTER = timedelta(minutes=1)
"""The delay until the next idle review, if one is cut short or the operation that it requested fails."""

# These leave the idle policy's clock running.
_NO_ACTIVITY = (OperationCause.IDLE, OperationCause.MEMORY_PRESSURE)

# A fork's children wait for their parent's snapshot.
_CAN_START = f"""NOT (operations.kind = '{OperationKind.CREATE}' AND EXISTS (
    SELECT FROM snapshots WHERE snapshots.id = operations.snapshot_id AND snapshots.state = 'creating'
))"""


async def find_next_operation(connection: Connection, sandbox_id: str) -> OperationRecord | None:
    """Returns the sandbox's oldest unfinished operation, if that can start."""
    query = f"""
        SELECT {OPERATION.columns} FROM (
            SELECT {OPERATION.columns} FROM operations WHERE sandbox_id = $sandbox_id AND completed_at IS NULL
            ORDER BY position LIMIT 1
        ) AS operations WHERE {_CAN_START}
    """
    return await OPERATION.fetch_optional(connection, query, sandbox_id=sandbox_id)


async def claim(connection: Connection, operation: OperationRecord) -> OperationLease | None:
    """Returns None if another reconciler has the lease, or has finished the operation. Needs a
    transaction.
    """
    query = """
        SELECT state, coalesce(lease_expires_at < now(), true) AS is_free FROM sandboxes
        WHERE id = $id FOR NO KEY UPDATE
    """
    row = await sql.fetch_row(connection, query, id=operation.sandbox_id)
    if not row or not row["is_free"]:
        return None
    query = f"""
        UPDATE operations SET state = 'running', started_at = coalesce(started_at, now()),
            from_state = coalesce(from_state, $state)
        WHERE id = $id AND completed_at IS NULL RETURNING {OPERATION.columns}
    """
    started = await OPERATION.fetch_optional(connection, query, id=operation.id, state=row["state"])
    if not started:
        return None
    assert started.from_state
    query = f"""
        UPDATE sandboxes
        SET generation = generation + 1, lease_expires_at = now() + $lease, updated_at = now(),
            state = coalesce($state, state)
        WHERE id = $id RETURNING {SANDBOX.columns}
    """
    state = TRANSITIONS[operation.kind].during.get(started.from_state)
    if operation.arguments.is_live_resize and state == State.RUNNING:
        state = State.RESTORING  # Calls wait for its new machine, and its usage is metered anew.
    sandbox = await SANDBOX.fetch_one(connection, query, id=operation.sandbox_id, lease=LEASE, state=state)
    location = SandboxLocation(sandbox.node, sandbox.pod)
    return OperationLease(started, sandbox, location, is_retry=operation.started_at is not None)


async def renew(connection: Connection, leases: list[OperationLease]) -> None:
    query = """
        UPDATE sandboxes SET lease_expires_at = now() + $lease WHERE id IN (
            SELECT id FROM sandboxes
            JOIN unnest($ids::text[], $generations::bigint[]) AS held (id, generation) USING (id, generation)
            WHERE lease_expires_at IS NOT NULL ORDER BY id FOR NO KEY UPDATE OF sandboxes
        )
    """
    ids, generations = [each.sandbox.id for each in leases], [each.sandbox.generation for each in leases]
    await sql.execute(connection, query, ids=ids, generations=generations, lease=LEASE)


_FINISH = f"""
    WITH sandbox AS (
        UPDATE sandboxes
        SET state = $state, lease_expires_at = NULL, updated_at = now(),
            failure = CASE WHEN $has_new_state THEN $failure ELSE failure END,
            was_lost = was_lost AND NOT $has_new_state OR $is_unplaced,
            was_stopped_on_request = CASE WHEN $has_new_state THEN $is_stop ELSE was_stopped_on_request END,
            memory_pressure = CASE WHEN $stays_suspended_for_memory THEN memory_pressure END,
            frozen_from = CASE WHEN NOT $has_new_state AND node IS NOT NULL THEN frozen_from END,
            env = CASE $state WHEN 'deleted' THEN '{{}}' ELSE env END,
            snapshot_id = CASE WHEN $state <> 'deleted' THEN coalesce($outcome.snapshot_id, snapshot_id) END,
            runtime = coalesce($outcome.runtime_info.runtime, runtime),
            isolation = coalesce($outcome.runtime_info.isolation, isolation),
            environment = coalesce($outcome.runtime_info.environment, environment),
            vcpu = coalesce($outcome.shape.vcpu, vcpu),
            memory_mib = coalesce($outcome.shape.memory_mib, memory_mib),
            accessed_at = CASE WHEN $is_activity THEN now() ELSE accessed_at END,
            commanded_at = CASE WHEN $is_activity THEN now() ELSE commanded_at END,
            review_at = least(review_at, now() + $review_within, now() + $deadline_in),
            term_ends_at = coalesce(now() + $deadline_in, term_ends_at), term = term || $deadline_changes
        WHERE id = $lease.sandbox.id AND generation = $lease.sandbox.generation RETURNING id, state
    ), deleted AS (
        -- Tests the row, since a test of the parameter would make PostgreSQL plan all of this each time.
        SELECT id FROM sandbox WHERE state = 'deleted'
    ), deleted_sessions AS (
        DELETE FROM sessions WHERE sandbox_id = (SELECT id FROM deleted)
    ), deleted_history AS (
        DELETE FROM saved_commands WHERE sandbox_id = (SELECT id FROM deleted)
    ), deleted_secrets AS (
        DELETE FROM secrets WHERE sandbox_id = (SELECT id FROM deleted)
    ), released_volumes AS (
        UPDATE volumes SET writer_id = NULL WHERE writer_id = (SELECT id FROM deleted)
    ), abandoned_snapshot AS (
        UPDATE snapshots SET state = 'deleted'
        WHERE id = (SELECT $new_snapshot_id::text) AND state = 'creating' AND EXISTS (SELECT FROM sandbox)
    ), finished AS (
        UPDATE operations SET state = $operation_state, result = $result, error = $error, completed_at = now()
        WHERE id = $lease.operation.id AND EXISTS (SELECT FROM sandbox) RETURNING {OPERATION.columns}
    )
    SELECT {OPERATION.columns}
    FROM finished AS operations, pg_notify('{notify.OPERATION_ENDED}', id || ' ' || sandbox_id)
"""


async def finish(
    connection: Connection,
    lease: OperationLease,
    state: State | None,
    outcome: Outcome,
    error: SpaceError | None,
) -> OperationRecord | None:
    """Ends the operation and the lease in one statement. Returns None if the lease has been taken over.

    With no `state`, the sandbox returns to the one that it had before the operation.
    """
    is_stop = lease.kind is OperationKind.STOP
    if is_stop and lease.from_state == State.STOPPED:
        state = None  # If a crash stopped it, its disk is still on its node.
    final_state, failure = state or lease.from_state, error.message if error else None
    # The sandbox left a lost node, and found no other.
    if is_unplaced := final_state in (State.RUNNING, State.PAUSED) and not lease.location.node:
        final_state, failure = State.STOPPED, "its node was lost, and its memory is gone"
    deadline_in, deadline_changes = _next_deadline(lease, state, error)
    return await OPERATION.fetch_optional(
        connection,
        _FINISH,
        lease=lease,
        outcome=outcome,
        state=final_state,
        has_new_state=state is not None or is_unplaced,
        is_unplaced=is_unplaced,
        is_stop=is_stop and not error,
        failure=failure,
        is_activity=not error and state is not None and lease.cause not in _NO_ACTIVITY,
        stays_suspended_for_memory=final_state == State.SUSPENDED
        and not _takes_over_suspension(lease, error),
        review_within=_review_within(lease, error),
        deadline_in=deadline_in,
        deadline_changes=deadline_changes,
        new_snapshot_id=lease.operation.snapshot_id if lease.kind in SNAPSHOTTING_KINDS else None,
        operation_state=OperationState.FAILED if error else OperationState.SUCCEEDED,
        result=None if error else ResultRecord(final_state, outcome.details),
        error=error.to_json() if error else None,
    )


def _takes_over_suspension(lease: OperationLease, error: SpaceError | None) -> bool:
    """Whether the sandbox is now suspended for another reason than a shortage of memory."""
    is_other_suspend = (
        lease.kind == OperationKind.SUSPEND and lease.cause is not OperationCause.MEMORY_PRESSURE
    )
    return is_other_suspend and not error


def _next_deadline(
    lease: OperationLease, state: State | None, error: SpaceError | None
) -> tuple[timedelta | None, dict[str, bool]]:
    """Returns the time until the deadline, if that changes, and the stored fields that change."""
    deadline = lease.sandbox.deadline
    if not deadline or (error and state != State.FAILED):
        return None, {}
    from_state, is_storing = lease.from_state, lease.kind in STORING_KINDS
    if lease.sandbox.memory_pressure and from_state in (State.RUNNING, State.SUSPENDED):
        if lease.cause is OperationCause.MEMORY_PRESSURE:
            return None, {}
        from_state = State.RUNNING
    changes = {"runs_on": deadline.runs_on_after(from_state, lease.cause)} if is_storing else {}
    return deadline.remaining_after(lease.kind, from_state, lease.cause), changes


def _review_within(lease: OperationLease, error: SpaceError | None) -> timedelta | None:
    """What is due depends on the state, so a review during the operation may have looked too far ahead."""
    if lease.kind == OperationKind.CREATE:
        first = lease.sandbox.effective_idle_policy.first
        return timedelta(seconds=first.after_s) if first else None
    return REVIEW_AGAIN_AFTER if error else timedelta()


async def list_unclaimed(connection: Connection) -> list[str]:
    """Returns the ids of the sandboxes that have an operation to run, and no lease."""
    query = f"""
        SELECT sandbox_id FROM operations JOIN sandboxes ON sandboxes.id = sandbox_id
        WHERE completed_at IS NULL AND coalesce(lease_expires_at < now(), true) AND {_CAN_START}
        GROUP BY sandbox_id ORDER BY min(position) LIMIT 5000
    """
    return await sql.fetch_column(connection, query)
