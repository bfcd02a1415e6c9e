"""The control plane's parts. `space.control.assembly` puts them together."""

from dataclasses import dataclass
from typing import Any, Protocol

from space.control import sandboxes
from space.control.activity import Activity
from space.control.cluster.membership import Membership
from space.control.collector import Collector
from space.control.database import Connection, Database
from space.control.egress import profiles
from space.control.egress.gateways import Gateways
from space.control.fleet import Fleet
from space.control.leases import Claim
from space.control.news import News
from space.control.operations import Operation
from space.control.sandboxes import Sandbox
from space.control.substrates.interface import Substrate
from space.control.tenancy.trail import Trail
from space.control.tenants import Caller
from space.control.workbench import Workbench
from space.model.egress.policy import Bounds, Policy
from space.model.mirrors import Mirrors
from space.model.template import Manifest
from space.settings import Settings


class Driver(Protocol):
    def drive(self, sandbox_id: str, held: Claim | None = None) -> None:
        """Has the sandbox's operations worked through in the background."""

    def take_up(self, operation: Operation) -> None: ...


@dataclass(frozen=True)
class ControlPlane:
    database: Database
    fleet: Fleet
    workbench: Workbench
    reconciler: Driver
    gateways: Gateways
    news: News
    activity: Activity
    membership: Membership | None
    """Only where it manages a cluster."""
    substrate: Substrate | None
    collector: Collector | None
    """A data plane alone has neither."""
    trail: Trail
    settings: Settings
    runtime_aliases: dict[str, str]
    bounds: Bounds
    mirrors: Mirrors

    async def sandbox(self, caller: Caller, sandbox_id: str) -> Sandbox:
        async with self.database.connection() as connection:
            return await sandboxes.get(connection, caller, sandbox_id)

    async def reread(self, sandbox: Sandbox) -> Sandbox:
        return await self.sandbox(sandbox.owner, sandbox.id)

    async def current_bounds(self, connection: Connection) -> Bounds:
        """With the stored profiles."""
        return self.bounds.with_profiles(await profiles.stored(connection))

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
