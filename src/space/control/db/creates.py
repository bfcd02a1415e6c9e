"""Queries that store a new sandbox together with its first operation."""

from datetime import timedelta

from space.control.db import leases, sandbox_names, sql
from space.control.db.database import Connection, keyring_of
from space.control.db.filters import COMMIT_ASYNCHRONOUSLY
from space.control.db.operations import OPERATION, with_trace
from space.control.db.sandboxes import SANDBOX
from space.control.records.encryption import ENV
from space.control.records.leases import OperationLease, SandboxLocation
from space.control.records.operations import NewOperation, OperationRecord
from space.control.records.sandboxes import NewSandboxRecord
from space.model.idle import DEFAULT_IDLE_POLICY
from space.model.lifecycle import OperationState

_INSERT = f"""
    WITH sandbox AS (
        INSERT INTO sandboxes (
            id, organization_id, project_id, name, metadata,
            network_policy, idle_policy, ends_at, snapshot_id,
            term, e2b, node, helper_for,
            template, template_digest, runtime, isolation,
            environment, requested, vcpu, memory_mib,
            disk_mib, env, mounts, host_mounts,
            desired_state, state, generation, lease_expires_at, review_at
        ) VALUES (
            $id, $new.owner.organization_id, $new.owner.project_id, $new.name, $new.metadata,
            $new.network_policy, $new.idle_policy, $new.lifetime_ends_at, $new.snapshot_id,
            $new.deadline, $new.e2b, $node, $new.helper_for,
            $new.config.template, $new.config.template_digest, $new.config.runtime, $new.config.isolation,
            $new.config.environment, $new.config.requested, $new.config.vcpu, $new.config.memory_mib,
            $new.config.disk_mib, $env, $new.config.mounts, $new.config.host_mounts,
            'running', 'creating', 1, now() + $lease, least($new.lifetime_ends_at, now() + $idle_after)
        ) RETURNING {SANDBOX.columns}
    ), operation AS (
        INSERT INTO operations
            (id, organization_id, sandbox_id, kind, state, arguments, snapshot_id, batch_id, started_at)
        SELECT $create.id, organization_id, id, $create.kind, $state, $create.arguments,
            $create.snapshot_id, $create.batch_id, CASE WHEN $state = 'running' THEN now() END
        FROM sandbox RETURNING {OPERATION.columns}
    )
    SELECT sandbox.*, operation.*, CASE WHEN $defers_flush THEN {COMMIT_ASYNCHRONOUSLY} END
    FROM sandbox, operation
"""


async def insert(
    connection: Connection,
    sandbox_id: str,
    new: NewSandboxRecord,
    create: NewOperation,
    node: str | None,
    *,
    takes_lease: bool = False,
    defers_flush: bool = False,
) -> OperationLease:
    """The result is a valid lease only with `takes_lease`.

    With `defers_flush`, the transaction commits without waiting for the disk. Then nobody may be told of the
    sandbox until its create has finished, or `flush` has returned True.
    """
    env = new.config.env
    if env and not isinstance(env, str):
        env = ENV.encrypt(keyring_of(connection), new.owner.organization_id, env)
    first_stage = (new.idle_policy or DEFAULT_IDLE_POLICY).first
    create = with_trace(create, sandbox_id)
    with sandbox_names.refusing_duplicates(new.name):
        [row] = await sql.fetch_rows(
            connection,
            _INSERT,
            id=sandbox_id,
            new=new,
            env=env,
            node=node,
            lease=leases.LEASE if takes_lease else None,
            idle_after=first_stage and timedelta(seconds=first_stage.after_s),
            create=create,
            state=OperationState.RUNNING if takes_lease else OperationState.QUEUED,
            defers_flush=defers_flush,
        )
    operation = OPERATION.decode(row, len(SANDBOX.names))
    return OperationLease(operation, SANDBOX.decode(row), SandboxLocation(node, None))


async def flush(connection: Connection, create: OperationRecord) -> bool:
    """Makes a create durable. Returns False if a crash of the database has undone it.

    PostgreSQL writes its log in order, so any durable write takes all earlier commits to the disk.
    """
    query = "UPDATE operations SET state = state WHERE id = $create.id RETURNING true"
    return await sql.fetch_bool(connection, query, create=create)
