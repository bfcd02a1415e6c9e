"""The control plane's parts. `space.control.bootstrap` puts them together."""

from dataclasses import dataclass
from typing import Protocol

from space.control.activity import ActivityTracker
from space.control.cluster.membership import Membership
from space.control.controllers.garbage import GarbageCollector
from space.control.db import egress_profiles, sandboxes
from space.control.db.database import Connection, Database
from space.control.egress.gateways import Gateways
from space.control.fleet import Fleet
from space.control.notifications import Notifications
from space.control.records.callers import Caller
from space.control.records.leases import OperationLease
from space.control.records.operations import OperationRecord
from space.control.records.sandboxes import SandboxRecord, StoredPolicy
from space.control.scheduler.interface import Scheduler
from space.control.services.build_steps import BuildStepRouter
from space.control.tenancy.audit_log import AuditLog
from space.model.egress.policy import Policy, PolicyLimits
from space.model.mirrors import Mirrors
from space.model.template import Manifest
from space.settings import Settings


class Driver(Protocol):
    def drive(self, sandbox_id: str, lease: OperationLease | None = None) -> None:
        """Runs the sandbox's queued operations in the background."""

    def dispatch(self, operation: OperationRecord) -> None: ...


@dataclass(frozen=True)
class ControlPlane:
    database: Database
    fleet: Fleet
    build_steps: BuildStepRouter
    reconciler: Driver
    gateways: Gateways
    notifications: Notifications
    activity: ActivityTracker
    membership: Membership | None
    """Only where it manages a cluster."""
    scheduler: Scheduler | None
    collector: GarbageCollector | None
    """A data plane alone has neither."""
    audit_log: AuditLog
    settings: Settings
    runtime_aliases: dict[str, str]
    policy_limits: PolicyLimits
    mirrors: Mirrors

    async def sandbox(self, caller: Caller, sandbox_id: str) -> SandboxRecord:
        async with self.database.connection() as connection:
            return await sandboxes.get(connection, caller, sandbox_id)

    async def reread(self, sandbox: SandboxRecord) -> SandboxRecord:
        return await self.sandbox(sandbox.owner, sandbox.id)

    async def current_policy_limits(self, connection: Connection) -> PolicyLimits:
        """Returns the policy limits with the stored egress profiles added."""
        return self.policy_limits.with_profiles(await egress_profiles.get_allow_lists(connection))

    async def admit(self, connection: Connection, policy: Policy) -> None:
        has_all = self.policy_limits.profiles.keys() >= set(policy.egress.profiles)
        (self.policy_limits if has_all else await self.current_policy_limits(connection)).admit(policy)

    async def policy_to_store(
        self, connection: Connection, requested: Policy | None, template: Manifest
    ) -> StoredPolicy | None:
        """A template's default policy is never refused: the gateway applies the operator's limits anyway."""
        if not requested:
            default = template.network_policy
            return StoredPolicy(Policy.model_validate(default).model_dump()) if default else None
        await self.admit(connection, requested)
        return StoredPolicy(requested.model_dump())
