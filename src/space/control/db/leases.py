"""Taking an operation up and finishing it, under a lease on its sandbox."""

from dataclasses import dataclass, field
from datetime import timedelta

from space.control.db.database import Connection
from space.control.db.operations import SAVES, OperationRecord
from space.control.db.sandboxes import SandboxRecord
from space.model.errors import SpaceError
from space.model.lifecycle import TRANSITIONS, OperationKind, OperationState, State
from space.model.object_keys import ObjectKeys
from space.model.runtimes import RuntimeInfo
from space.rpc.worker.messages import FencingToken

ENDED_CHANNEL = "operation_ended"
WANTED_CHANNEL = "operation_wanted"
LEASE = timedelta(seconds=10)
REVIEW_AGAIN_AFTER = timedelta(minutes=1)
"""If an idle review is cut short, or the action that it took fails."""

# A fork's children wait for their parent to be saved.
_CAN_BEGIN = f"""NOT (operations.kind = '{OperationKind.CREATE}' AND EXISTS (
    SELECT FROM snapshots WHERE snapshots.id = operations.snapshot_id AND snapshots.state = 'creating'
))"""


@dataclass
class SandboxLocation:
    """Where a sandbox is. An operation changes it as it goes, and its next attempt goes on from there."""

    node: str | None
    pod: str | None


@dataclass(frozen=True)
class OperationLease:
    """The right to carry out an operation, for as long as the sandbox stays at this generation."""

    operation: OperationRecord
    sandbox: SandboxRecord
    place: SandboxLocation
    is_retry: bool = False
    """Whether some of it may have been done already."""
    keys: ObjectKeys | None = None

    @property
    def kind(self) -> OperationKind:
        return OperationKind(self.operation.kind)

    @property
    def from_state(self) -> State:
        return State(self.operation.from_state or self.sandbox.state)

    @property
    def turn(self) -> FencingToken:
        return FencingToken(self.sandbox.id, self.sandbox.generation, self.operation.id, keys=self.keys)


@dataclass(frozen=True)
class Outcome:
    """What an operation that succeeds reports, and changes besides the state."""

    response: dict[str, str] = field(default_factory=dict)
    snapshot_id: str | None = None
    offer: RuntimeInfo | None = None


async def next_of(connection: Connection, sandbox_id: str) -> OperationRecord | None:
    row = await connection.fetchrow(
        f"""
        SELECT * FROM (
            SELECT * FROM operations WHERE sandbox_id = $1 AND completed_at IS NULL ORDER BY position LIMIT 1
        ) AS operations WHERE {_CAN_BEGIN}
        """,
        sandbox_id,
    )
    return OperationRecord(**row) if row else None


async def claim(connection: Connection, operation: OperationRecord) -> OperationLease | None:
    """None if another controller holds the sandbox, or has finished the operation. Needs a transaction."""
    found = await connection.fetchrow(
        """
        SELECT state, coalesce(lease_expires_at < now(), true) AS is_free FROM sandboxes
        WHERE id = $1 FOR NO KEY UPDATE
        """,
        operation.sandbox_id,
    )
    if not found or not found["is_free"]:
        return None
    started = await connection.fetchrow(
        """
        UPDATE operations
        SET state = 'running', started_at = coalesce(started_at, now()), from_state = coalesce(from_state, $2)
        WHERE id = $1 AND completed_at IS NULL RETURNING *
        """,
        *(operation.id, found["state"]),
    )
    if not started:
        return None
    [sandbox] = await connection.fetch(
        """
        UPDATE sandboxes
        SET generation = generation + 1, lease_expires_at = now() + $2, updated_at = now(),
            state = coalesce($3, state)
        WHERE id = $1 RETURNING *
        """,
        *(
            operation.sandbox_id,
            LEASE,
            TRANSITIONS[OperationKind(operation.kind)].during.get(started["from_state"]),
        ),
    )
    place = SandboxLocation(sandbox["node"], sandbox["pod"])
    return OperationLease(
        OperationRecord(**started), SandboxRecord(**sandbox), place, is_retry=operation.started_at is not None
    )


async def renew(connection: Connection, claims: list[OperationLease]) -> list[str]:
    """Returns those of the sandboxes that are to be deleted."""
    rows = await connection.fetch(
        """
        UPDATE sandboxes SET lease_expires_at = now() + $3 WHERE id IN (
            SELECT id FROM sandboxes
            JOIN unnest($1::text[], $2::bigint[]) AS held (id, generation) USING (id, generation)
            WHERE lease_expires_at IS NOT NULL ORDER BY id FOR NO KEY UPDATE OF sandboxes
        ) RETURNING id, desired_state
        """,
        *([held.sandbox.id for held in claims], [held.sandbox.generation for held in claims], LEASE),
    )
    return [row["id"] for row in rows if row["desired_state"] == State.DELETED]


async def finish(
    connection: Connection,
    held: OperationLease,
    state: State | None,
    outcome: Outcome,
    error: SpaceError | None,
) -> OperationRecord | None:
    """One statement, so one commit. With no state, it is as before. None if the claim has been overtaken."""
    offer, final, failure = outcome.offer, state or held.from_state, error.message if error else None
    # It left a lost node, and found no other.
    if is_homeless := final in (State.RUNNING, State.PAUSED) and not held.place.node:
        final, failure = State.STOPPED, "its node was lost, and its memory is gone"
    # Only the idle policy's own actions leave its clock running.
    is_activity = not error and state is not None and held.operation.arguments.get("cause") != "idle"
    row = await connection.fetchrow(
        f"""
        WITH sandbox AS (
            UPDATE sandboxes
            SET state = $3, lease_expires_at = NULL, updated_at = now(),
                failure = CASE WHEN $9 THEN $4 ELSE failure END, was_lost = was_lost AND NOT $9 OR $19,
                frozen_from = CASE WHEN NOT $9 AND node IS NOT NULL THEN frozen_from END,
                env = CASE $3 WHEN 'deleted' THEN '{{}}' ELSE env END,
                snapshot_id = CASE WHEN $3 <> 'deleted' THEN coalesce($10, snapshot_id) END,
                runtime = coalesce($11, runtime), isolation = coalesce($12, isolation),
                environment = coalesce($13, environment),
                accessed_at = CASE WHEN $14 THEN now() ELSE accessed_at END,
                commanded_at = CASE WHEN $14 THEN now() ELSE commanded_at END,
                review_at = least(review_at, now() + $15, now() + $17),
                term_ends_at = coalesce(now() + $17, term_ends_at), term = term || $18
            WHERE id = $1 AND generation = $2 RETURNING id, state
        ), gone AS (
            -- By the row: a test of $3 would have PostgreSQL plan all of this anew each time.
            SELECT id FROM sandbox WHERE state = 'deleted'
        ), ended_sessions AS (
            DELETE FROM sessions WHERE sandbox_id = (SELECT id FROM gone)
        ), ended_secrets AS (
            DELETE FROM secrets WHERE sandbox_id = (SELECT id FROM gone)
        ), released AS (
            UPDATE volumes SET writer_id = NULL WHERE writer_id = (SELECT id FROM gone)
        ), unmade AS (
            UPDATE snapshots SET state = 'deleted'
            WHERE id = (SELECT $16::text) AND state = 'creating' AND EXISTS (SELECT FROM sandbox)
        ), operation AS (
            UPDATE operations SET state = $6, result = $7, error = $8, completed_at = now()
            WHERE id = $5 AND EXISTS (SELECT FROM sandbox) RETURNING *
        )
        SELECT operation.* FROM operation, pg_notify('{ENDED_CHANNEL}', id || ' ' || sandbox_id)
        """,
        *(held.sandbox.id, held.sandbox.generation, final, failure),
        *(held.operation.id, OperationState.FAILED if error else OperationState.SUCCEEDED),
        None if error else {"state": final, "controller_response": outcome.response},
        error.to_json() if error else None,
        *(state is not None or is_homeless, outcome.snapshot_id),
        *(offer and offer.runtime, offer and offer.isolation, offer and offer.environment),
        *(is_activity, _review_within(held, error)),
        held.operation.snapshot_id if held.kind in SAVES else None,
        *_term_after(held, state, error),
        is_homeless,
    )
    return OperationRecord(**row) if row else None


def _term_after(
    held: OperationLease, state: State | None, error: SpaceError | None
) -> tuple[timedelta | None, dict[str, bool]]:
    """How long it has left, if that changes; and what else changes."""
    term, cause = held.sandbox.its_term, held.operation.arguments.get("cause")
    if not term or (error and state != State.FAILED):
        return None, {}
    is_suspension = held.kind == OperationKind.SUSPEND
    changes = {"runs_on": term.runs_on_after(held.from_state, cause)} if is_suspension else {}
    return term.left_after(held.kind, held.from_state, cause), changes


def _review_within(held: OperationLease, error: SpaceError | None) -> timedelta | None:
    """What is due depends on the state, so a review made meanwhile may have looked too far ahead."""
    if held.kind == OperationKind.CREATE:
        first = held.sandbox.idle.first
        return timedelta(seconds=first.after_s) if first else None
    return REVIEW_AGAIN_AFTER if error else timedelta()


async def neglected(connection: Connection) -> list[str]:
    """Sandboxes with work to do and no controller."""
    rows = await connection.fetch(
        f"""
        SELECT sandbox_id FROM operations JOIN sandboxes ON sandboxes.id = sandbox_id
        WHERE completed_at IS NULL AND coalesce(lease_expires_at < now(), true) AND {_CAN_BEGIN}
        GROUP BY sandbox_id ORDER BY min(position) LIMIT 5000
        """
    )
    return [row[0] for row in rows]
