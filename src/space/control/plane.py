"""Lifecycle requests: each is checked, recorded as desired state and an operation, and set going."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Literal, Self

from space.control import idempotency, operations, sandboxes, templates
from space.control.database import Database
from space.control.egress.gateways import Gateways
from space.control.observer import Observer
from space.control.operations import Claim, Operation
from space.control.reconciler import Reconciler
from space.control.sandboxes import Metadata, Sandbox
from space.control.substrates.interface import Substrate
from space.control.tenants import Caller
from space.model.egress.policy import Bounds, Policy
from space.model.ids import Kind
from space.model.lifecycle import OperationKind, OperationState, State
from space.model.shape import shape_for
from space.model.template import Manifest
from space.settings import Settings
from space.tasks import Tasks


@dataclass(frozen=True)
class SandboxRequest:
    template: str
    runtime: str | None
    name: str | None
    resources: dict[str, int]
    """Those fields of a Shape that the caller gave."""
    env: dict[str, str] = field(repr=False)
    metadata: Metadata
    idle_timeout_s: int | None
    network_policy: Policy | None


@dataclass(frozen=True)
class Change:
    """None leaves a part as it is."""

    metadata: Metadata | None
    network_policy: Policy | Literal["the template's"] | None


@dataclass(frozen=True)
class ControlPlane:
    database: Database
    substrate: Substrate
    reconciler: Reconciler
    gateways: Gateways
    runtime_aliases: Mapping[str, str]
    bounds: Bounds

    @classmethod
    @asynccontextmanager
    async def running(
        cls, database: Database, substrate: Substrate, settings: Settings
    ) -> AsyncIterator[Self]:
        tasks = Tasks()
        gateways = Gateways(settings, database, substrate.listen, tasks)
        reconciler = Reconciler(database, substrate, gateways, tasks)
        observer = Observer(database, substrate, gateways, timedelta(days=settings.egress_log_days))
        try:
            tasks.start(substrate.run(), "substrate")
            tasks.start(reconciler.run(), "reconciler")
            tasks.start(observer.run(), "observer")
            tasks.start(gateways.run(), "gateways")
            yield cls(
                database, substrate, reconciler, gateways, settings.runtime_alias, settings.egress_bounds
            )
        finally:
            await tasks.aclose()

    async def create(self, caller: Caller, asked: SandboxRequest, key: idempotency.Key | None) -> Operation:
        operation_id = Kind.OPERATION.new()
        async with self.database.transaction() as connection:
            if first_id := await idempotency.earlier(connection, key, operation_id):
                return await operations.get(connection, caller.organization_id, first_id)
            offer = self.substrate.menu.choose(asked.runtime, self.runtime_aliases)
            digest, manifest = await templates.resolve(connection, asked.template)
            shape = shape_for(manifest, asked.resources)
            # Born claimed, so that the request that made it can drive it with no second commit.
            [row] = await connection.fetch(
                """
                INSERT INTO sandboxes (
                    id, organization_id, project_id, name, template, template_digest,
                    runtime, isolation, environment,
                    requested, vcpu, memory_mib, disk_mib, env, metadata, idle_timeout_s, network_policy,
                    desired_state, state, generation, lease_expires_at
                ) VALUES (
                    $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $18,
                    'running', 'creating', 1, now() + $17
                ) RETURNING *
                """,
                *(
                    Kind.SANDBOX.new(),
                    caller.organization_id,
                    caller.project_id,
                    asked.name,
                    asked.template,
                    digest,
                ),
                *(offer.runtime, offer.isolation, offer.environment),
                *(asked.resources, shape.vcpu, shape.memory_mib, shape.disk_mib),
                *(asked.env, asked.metadata, asked.idle_timeout_s, operations.LEASE),
                self._to_store(asked.network_policy, manifest),
            )
            sandbox = Sandbox(**row)
            operation = await operations.add(
                connection, operation_id, sandbox, OperationKind.CREATE, OperationState.RUNNING
            )
        self.reconciler.drive(sandbox.id, Claim(operation, sandbox))
        return operation

    async def update(
        self, caller: Caller, sandbox_id: str, change: Change, key: idempotency.Key | None
    ) -> Operation:
        operation_id = Kind.OPERATION.new()
        async with self.database.transaction() as connection:
            if first_id := await idempotency.earlier(connection, key, operation_id):
                return await operations.get(connection, caller.organization_id, first_id)
            sandbox = await sandboxes.get(connection, caller.organization_id, sandbox_id, lock=True)
            sandbox.require(State.CREATING, State.RUNNING)
            stored = sandbox.network_policy
            if asked := change.network_policy:
                manifest = await templates.manifest_of(connection, sandbox.template_digest)
                stored = self._to_store(asked if isinstance(asked, Policy) else None, manifest)
            await connection.execute(
                "UPDATE sandboxes SET metadata = coalesce($2, metadata), network_policy = $3 WHERE id = $1",
                *(sandbox_id, change.metadata, stored),
            )
            operation = await operations.add(
                connection, operation_id, sandbox, OperationKind.UPDATE, OperationState.QUEUED
            )
        self.reconciler.drive(sandbox_id)
        return operation

    async def delete(self, caller: Caller, sandbox_id: str, key: idempotency.Key | None) -> Operation:
        operation_id = Kind.OPERATION.new()
        async with self.database.transaction() as connection:
            if first_id := await idempotency.earlier(connection, key, operation_id):
                return await operations.get(connection, caller.organization_id, first_id)
            sandbox = await sandboxes.get(connection, caller.organization_id, sandbox_id, lock=True)
            await connection.execute(
                "UPDATE sandboxes SET desired_state = 'deleted' WHERE id = $1", sandbox_id
            )
            operation = await operations.add(
                connection, operation_id, sandbox, OperationKind.DELETE, OperationState.QUEUED
            )
        self.reconciler.drive(sandbox_id)
        return operation

    async def sandbox(self, caller: Caller, sandbox_id: str) -> Sandbox:
        async with self.database.connection() as connection:
            return await sandboxes.get(connection, caller.organization_id, sandbox_id)

    async def settled(self, sandbox: Sandbox, timeout_s: float) -> Sandbox:
        """The sandbox once it is no longer being created, or as it stands when the time is up."""
        if sandbox.state != State.CREATING:
            return sandbox
        async with self.database.connection() as connection:
            operation = await operations.next_of(connection, sandbox.id)
        if operation:
            await self.reconciler.wait(operation, timeout_s)
        return await self.sandbox(Caller(sandbox.organization_id, sandbox.project_id), sandbox.id)

    def _to_store(self, asked: Policy | None, template: Manifest) -> dict[str, Any] | None:
        """A template's default is not refused: the gateway holds it to the operator's bounds all the same."""
        if not asked:
            return template.network_policy and Policy.model_validate(template.network_policy).model_dump()
        self.bounds.admit(asked)
        return asked.model_dump()
