"""The control plane's parts. `space.control.bootstrap` puts them together."""

from dataclasses import dataclass
from typing import Any, Protocol

from space.control.activity import ActivityTracker
from space.control.cluster.membership import Membership
from space.control.controllers.garbage import GarbageCollector
from space.control.db import egress_profiles, sandboxes
from space.control.db.database import Connection, Database
from space.control.db.leases import OperationLease
from space.control.db.operations import OperationRecord
from space.control.db.sandboxes import SandboxRecord
from space.control.egress.gateways import Gateways
from space.control.fleet import Fleet
from space.control.notifications import Notifications
from space.control.scheduler.interface import Scheduler
from space.control.services.build_steps import BuildStepRouter
from space.control.tenancy.audit_log import AuditLog
from space.control.tenancy.callers import Caller
from space.model.egress.policy import Policy, PolicyLimits
from space.model.mirrors import Mirrors
from space.model.template import Manifest
from space.settings import Settings


class Driver(Protocol):
    def drive(self, sandbox_id: str, held: OperationLease | None = None) -> None:
        """Has the sandbox's operations worked through in the background."""

    def take_up(self, operation: OperationRecord) -> None: ...


@dataclass(frozen=True)
class ControlPlane:
    database: Database
    fleet: Fleet
    workbench: BuildStepRouter
    reconciler: Driver
    gateways: Gateways
    news: Notifications
    activity: ActivityTracker
    membership: Membership | None
    """Only where it manages a cluster."""
    substrate: Scheduler | None
    collector: GarbageCollector | None
    """A data plane alone has neither."""
    trail: AuditLog
    settings: Settings
    runtime_aliases: dict[str, str]
    bounds: PolicyLimits
    mirrors: Mirrors

    async def sandbox(self, caller: Caller, sandbox_id: str) -> SandboxRecord:
        async with self.database.connection() as connection:
            return await sandboxes.get(connection, caller, sandbox_id)

    async def reread(self, sandbox: SandboxRecord) -> SandboxRecord:
        return await self.sandbox(sandbox.owner, sandbox.id)

    async def current_bounds(self, connection: Connection) -> PolicyLimits:
        """With the stored profiles."""
        return self.bounds.with_profiles(await egress_profiles.stored(connection))

    async def admit(self, connection: Connection, policy: Policy) -> None:
        has_all = self.bounds.profiles.keys() >= set(policy.egress.profiles)
        (self.bounds if has_all else await self.current_bounds(connection)).admit(policy)

    async def policy_to_store(
        self, connection: Connection, asked: Policy | None, template: Manifest
    ) -> dict[str, Any] | None:
        """A template's default is not refused: the gateway holds it to the operator's bounds all the same."""
        if not asked:
            return template.network_policy and Policy.model_validate(template.network_policy).model_dump()
        await self.admit(connection, asked)
        return asked.model_dump()
